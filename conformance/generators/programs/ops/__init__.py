"""The table of ops that the cases and the fuzzer share. Adding an op is one entry in the file for its kind."""

from . import (
    body,
    collectives,
    contractions,
    control,
    elementwise,
    indexing,
    linalg,
    reductions,
    shapes,
    signals,
    windows,
)
from .op import Op

_KINDS = (elementwise, shapes, indexing, reductions, control, contractions, windows, signals, linalg, collectives, body)
OPS: dict[str, Op] = {op.name: op for kind in _KINDS for op in kind.OPS}
