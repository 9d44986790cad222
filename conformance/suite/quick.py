"""The sample that `--quick` runs."""

import zlib
from collections.abc import Sequence

from ..support.shipped import CASES
from .variants import Variant

ONE_IN = 16


def _draw(variant: Variant) -> int:
    """Return a hash of the id, which is the same in every run whatever else is selected."""
    return zlib.crc32(variant.id.encode())


def quick_sample(variants: Sequence[Variant]) -> list[Variant]:
    """Return one built-in variant in `ONE_IN`, at least one of each family, and all of the user's variants."""
    first_of_family = {variant.family: variant for variant in sorted(variants, key=_draw, reverse=True)}
    is_own = lambda variant: not variant.module.startswith(CASES)
    return [v for v in variants if _draw(v) % ONE_IN == 0 or v is first_of_family[v.family] or is_own(v)]
