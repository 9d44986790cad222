"""Communication as a verdict."""

from shardcheck.meshes import MeshSpec

from ..hlo.collectives import read_collectives
from .shards import ShardingError


class WrongCommunication(ShardingError):
    """Devices exchange data where they need not, or do not where they must."""


def check_collectives(compiled_text: str, mesh: MeshSpec, *, some: bool) -> None:
    found = [collective.describe() for collective in read_collectives(compiled_text, mesh)]
    if bool(found) != some:
        has, due = ", ".join(found) or "no collective", "some" if some else "no collective"
        raise WrongCommunication(f"the compiled program has {has}, but should have {due}; mesh {mesh.sizes}")
