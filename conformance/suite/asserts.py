"""The assertions that a `Suite` adds to absl's."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import SkipTest

from ..judging.allowances import exactly, ordinary_rounding
from ..judging.errors import ShardingError
from ..judging.refusals import assert_refused, is_refusal, refusal_text
from ..judging.shards import assert_collectives, assert_placed, assert_sharded, assert_values
from .on import On


class Asserts:
    """The assertions that a `Suite` adds to absl's."""

    on: On
    refusals: list[str]
    answer = ""  # What jax did where it may either work or refuse.

    def assertSharded(self, tree: Any, values: Any, specs: Any, mesh: Any = None, exact: bool = False) -> None:
        """Every shard has the position, dtype and values that `specs` gives it on this case's mesh."""
        assert_sharded(tree, values, specs, mesh or self.on.mesh_spec, exact=exact)

    def assertValues(self, tree: Any, values: Any, exact: bool = False) -> None:
        """Every shard is right, wherever the compiler chose to put it."""
        assert_values(tree, values, exactly if exact else ordinary_rounding, f"; mesh {self.on.sizes}")

    def assertPlaced(self, shardings: Sequence[Any], shape: Sequence[int], spec: Any) -> None:
        """There is at least one sharding, and each lays `shape` out as `spec`."""
        if not shardings:
            raise ShardingError("no sharding was reported, but the compiler should report one")
        for sharding in shardings:
            assert_placed(sharding, shape, self.on.mesh_spec, spec)

    def assertCollectives(self, compiled_text: str, *, some: bool) -> None:
        """The compiled program has some collective, or none."""
        assert_collectives(compiled_text, self.on.mesh_spec, some)

    @contextlib.contextmanager
    def assertRefused(self, kind: type[Exception] | str, *culprits: str) -> Iterator[None]:
        """The block raises `kind` (a class or a class name), and the message matches each pattern in `culprits`."""
        with assert_refused(kind, *culprits, where=f"; mesh {self.on.sizes}") as caught:
            yield
        self.refusals.append(refusal_text(caught[0]))

    @contextlib.contextmanager
    def assertWorksOrRefused(self, pattern: str) -> Iterator[None]:
        """The block passes, or jax raises an error whose `Type: message` matches. The result records which."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SkipTest | AssertionError) or not is_refusal(error, pattern or "."):
                raise
            self.answer = "refused"
            self.refusals.append(refusal_text(error))
        else:
            self.answer = self.answer or "works"
