"""`shardcheck releases` with cached environments against the same runs started by hand. Arguments go to `run`."""

import subprocess
import sys
import tempfile
import time

from measuring import shardcheck

from shardcheck.releases.environments import child_variables, environment_for
from shardcheck.releases.naming import parse_release

VERSIONS = ("0.10.2", "0.12.1")
options = sys.argv[1:] or ["-k", "gradients/ or vmap/"]
with tempfile.TemporaryDirectory() as folder, child_variables() as variables:
    shardcheck("releases", *VERSIONS, "--out", folder, "--", "-k", "rank/scalar")
    started = time.monotonic()
    for version in VERSIONS:
        command = [str(environment_for(parse_release(version))), "-m", "shardcheck", "run", *options]
        subprocess.run([*command, "--json", f"{folder}/by-hand.json"], env=variables, capture_output=True, check=True)
    by_hand = time.monotonic() - started
    ours = shardcheck("releases", *VERSIONS, "--out", folder, "--html", f"{folder}/page.html", "--", *options).wall
print(f"by hand {by_hand:.1f} s, releases {ours:.1f} s: {ours / by_hand:.2f}x")
