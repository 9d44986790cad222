"""Inspects a module after the partitioner has run, and stops the compilation there if no more is needed."""

import functools
import re
from collections.abc import Callable
from typing import Any

from ..compat.features import find

_STOP = "shardcheck ends this compile before code generation"
_INSTRUCTION = re.compile(r' = (?:\(.*?\)|\S+) ([\w-]+)\(.*op_name="[^"]*?([\w-]+)"')
# The function that decides on the compile in progress. jax's callback stays registered, and asks it.
_deciders: list[Callable[[str], bool]] = []


@functools.cache
def can_stop_early() -> bool:
    """Register the hook that `compile_if` needs, and return whether this jax release has it."""
    register = find("jax.extend.xla.register_hlo_module_transformation")
    module_type = find("jaxlib._hlo.HloModule", "jaxlib._jax.HloModule")
    if register is None or module_type is None:
        return False

    def look(serialized: bytes) -> None:
        if _deciders and not _deciders.pop()(module_type.from_serialized_hlo_module_proto(serialized).to_string()):
            raise RuntimeError(_STOP)

    register(look, name="shardcheck", platforms="cpu")
    return True


def compile_if(wanted: Callable[[str], bool], compile_now: Callable[[], Any]) -> Any:
    """Call `compile_now`, but stop and return None if `wanted` rejects the text of the partitioned module.

    `can_stop_early()` must have returned True.
    """
    _deciders[:] = [wanted]
    try:
        return compile_now()
    except Exception as error:
        if _STOP in str(error):
            return None
        raise
    finally:
        _deciders.clear()


def opcodes_by_primitive(text: str) -> dict[str, frozenset[str]]:
    """Map each jax primitive to the HLO opcodes that the partitioner has turned it into."""
    found: dict[str, set[str]] = {}
    for opcode, primitive in _INSTRUCTION.findall(text):
        found.setdefault(primitive, set()).add(opcode)
    return {primitive: frozenset(opcodes) for primitive, opcodes in found.items()}
