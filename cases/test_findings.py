"""Programs that `shardcheck fuzz` found and shrank are correct when sharded.

known/programs.jsonl has one program on each line.
"""

import json
from pathlib import Path

from absl.testing import absltest

from shardcheck.generators.programs.model import Program
from shardcheck.suite import Suite, program_case

RECORDS = [
    json.loads(line) for line in Path(__file__).with_name("known").joinpath("programs.jsonl").read_text().splitlines()
]
PROGRAMS = {record["name"]: Program.from_json(record["program"]) for record in RECORDS}


def programs_on(mesh, full):
    return {name: program for name, program in PROGRAMS.items() if program.mesh == mesh}


class Findings(Suite):
    @program_case(meshes=sorted({program.mesh.name for program in PROGRAMS.values()}), each=programs_on)
    def test_program(self, mesh, program):
        """A program that once failed when sharded gives the same result as on one device."""
        return program


if __name__ == "__main__":
    absltest.main()
