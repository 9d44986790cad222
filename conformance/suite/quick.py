"""What `--quick` takes: a little of every family."""

import zlib
from collections.abc import Sequence

from ..support.shipped import CASES
from .variants import Variant

ONE_IN = 16


def _draw(variant: Variant) -> int:
    """The same in every run, and whatever else is selected."""
    return zlib.crc32(variant.id.encode())


def quick_sample(variants: Sequence[Variant]) -> list[Variant]:
    """All of the user's own cases are kept."""
    first_of_family = {variant.family: variant for variant in sorted(variants, key=_draw, reverse=True)}
    is_own = lambda variant: not variant.module.startswith(CASES)
    return [v for v in variants if _draw(v) % ONE_IN == 0 or v is first_of_family[v.family] or is_own(v)]
