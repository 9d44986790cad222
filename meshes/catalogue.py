"""The default meshes, and meshes written as text."""

import math
import re

from .spec import USUAL_NAMES, MeshSpec, shuffled_ids

DEFAULT_DEVICES = 12
MAX_DEVICES = 256

_MESH = re.compile(r"(?P<axes>.*?[0-9])(?:(?P<shuffled>p)|@(?P<ids>[0-9]{1,9}(?:,[0-9]{1,9})*))?")
_NAMED_AXIS = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=([0-9]{1,9})")


def parse_mesh(text: str) -> MeshSpec:
    """Reads `x=2,y=3` or `2x3`. A final `p` shuffles the devices; a final `@3,0,1,2` lists them."""
    malformed = ValueError(f"mesh {text!r} is malformed: write NAME=SIZE for each axis, as in x=2,y=3")
    whole = _MESH.fullmatch(re.sub(r"\s*([,=])\s*", r"\1", text.strip()))
    if not whole:
        raise malformed
    if re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9}){0,3}", whole["axes"]):
        axes = list(zip(USUAL_NAMES, whole["axes"].split("x")))
    else:
        matches = [_NAMED_AXIS.fullmatch(part) for part in whole["axes"].split(",")]
        if not all(matches):
            raise malformed
        axes = [(match[1], match[2]) for match in matches if match]
    shape = tuple(int(size) for _, size in axes)
    ids = tuple(map(int, whole["ids"].split(","))) if whole["ids"] else ()
    needed = max(math.prod(shape), max(ids, default=0) + 1)
    if needed > MAX_DEVICES:
        raise ValueError(f"mesh {text!r} needs {needed} devices: use at most {MAX_DEVICES}")
    try:
        return MeshSpec(tuple(name for name, _ in axes), shape, shuffled_ids(needed) if whole["shuffled"] else ids)
    except ValueError as error:
        raise ValueError(f"mesh {text!r}: {error}") from None


def devices_needed(meshes: "list[MeshSpec] | tuple[MeshSpec, ...]") -> int:
    return max([DEFAULT_DEVICES, *(max(mesh.ids) + 1 for mesh in meshes)])


# Axes of size 2 hide permutations, so most meshes have an axis of size 3.
CATALOGUE = tuple(parse_mesh(name) for name in ("2", "3p", "1x4", "4x2", "3x2p", "3x4", "2x3x2", "2x2x3p"))
