"""What users of a released version have written or stored keeps working."""

import lzma
import sys

import pytest
from helpers import DATA, ROOT, run

from shardcheck.suite.collect import collect


@pytest.mark.parametrize(("file", "full"), [("format1.ids.txt.xz", False), ("format1.ids-full.txt.xz", True)])
def test_every_released_id_is_still_run(file, full):
    released = set(lzma.decompress((DATA / file).read_bytes()).decode().split())
    collection = collect(full=full)
    assert released and not released - {variant.id for variant in (*collection.variants, *collection.spare)}


def test_a_program_for_the_first_release():
    done = run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", DATA / "released_program.py"], cwd=ROOT)
    assert done.returncode == 0 and "5 passed" in done.stdout, done.output
