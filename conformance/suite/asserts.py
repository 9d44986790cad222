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
    """Assertions about sharded arrays and about jax's errors, for use in a case."""

    on: On
    refusals: list[str]
    answer = ""  # "works" or "refused", if the case allows jax either to work or to raise a clear error.

    def assertSharded(self, tree: Any, values: Any, specs: Any, mesh: Any = None, exact: bool = False) -> None:
        """Assert that each device holds the shard of `values` that `specs` gives it, on this case's mesh."""
        assert_sharded(tree, values, specs, mesh or self.on.mesh_spec, exact=exact)

    def assertValues(self, tree: Any, values: Any, exact: bool = False) -> None:
        """Assert that every shard has the correct dtype and values, wherever the compiler put it."""
        assert_values(tree, values, exactly if exact else ordinary_rounding, f"; mesh {self.on.sizes}")

    def assertPlaced(self, shardings: Sequence[Any], shape: Sequence[int], spec: Any) -> None:
        """Assert that `shardings` is not empty, and that each one splits an array of `shape` as `spec` does."""
        if not shardings:
            raise ShardingError("no sharding was reported, but the compiler should report one")
        for sharding in shardings:
            assert_placed(sharding, shape, self.on.mesh_spec, spec)

    def assertCollectives(self, compiled_text: str, *, some: bool) -> None:
        """Assert that the compiled program has a collective if `some` is true, and none otherwise."""
        assert_collectives(compiled_text, self.on.mesh_spec, some)

    @contextlib.contextmanager
    def assertRefused(self, kind: type[Exception] | str, *culprits: str) -> Iterator[None]:
        """Assert that the block raises `kind` (a class or its name), with a message that matches each regex."""
        with assert_refused(kind, *culprits, where=f"; mesh {self.on.sizes}") as caught:
            yield
        self.refusals.append(refusal_text(caught[0]))

    @contextlib.contextmanager
    def assertWorksOrRefused(self, pattern: str) -> Iterator[None]:
        """Assert that the block passes, or raises an error whose `Type: message` matches the regex `pattern`.

        The result records which of the two happened.
        """
        try:
            yield
        except Exception as error:
            if isinstance(error, SkipTest | AssertionError) or not is_refusal(error, pattern or "."):
                raise
            self.answer = "refused"
            self.refusals.append(refusal_text(error))
        else:
            self.answer = self.answer or "works"
