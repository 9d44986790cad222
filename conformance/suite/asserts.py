"""The assertions that a `Suite` adds to absl's."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import SkipTest

from ..judging.communication import check_collectives
from ..judging.shards import ShardingError, assert_sharded, blocks_of, check_blocks, check_values, paired_leaves
from .on import On


def refusal_text(error: BaseException) -> str:
    """Without the addresses and paths that differ from run to run."""
    return re.sub(r"0x[0-9a-f]+|(/[\w.+-]+){2,}(:\d+)*", "_", f"{type(error).__name__}: {error}")[:400]


def _is_a(error: BaseException, kind: type[Exception] | str) -> bool:
    return getattr(kind, "__name__", kind) in [base.__name__ for base in type(error).__mro__]


class Asserts:
    """The assertions that a `Suite` adds to absl's."""

    on: On
    refusals: list[str]
    answer = ""  # What jax did where it may either work or refuse.
    reached_a_check = False

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("assert"):
            self.reached_a_check = True
        return super().__getattribute__(name)

    def assertSharded(self, tree: Any, values: Any, specs: Any, mesh: Any = None, exact: bool = False) -> None:
        """Every shard has the position, dtype and values that `specs` gives it on this case's mesh."""
        assert_sharded(tree, values, specs, mesh or self.on.mesh_spec, exact=exact)

    def assertValues(self, tree: Any, values: Any) -> None:
        """Every shard is right, wherever the compiler chose to put it."""
        for label, array, want in paired_leaves(tree, values):
            check_values(array, want, label=label, where=f"; mesh {self.on.sizes}")

    def assertPlaced(self, shardings: Sequence[Any], shape: Sequence[int], spec: Any) -> None:
        """There is at least one sharding, and each lays `shape` out as `spec`."""
        if not shardings:
            raise ShardingError("no sharding was reported, but the compiler should report one")
        for sharding in shardings:
            check_blocks(blocks_of(sharding, shape), shape, self.on.mesh_spec, spec)

    def assertCollectives(self, compiled_text: str, *, some: bool) -> None:
        """The compiled program has some collective, or none."""
        check_collectives(compiled_text, self.on.mesh_spec, some=some)

    @contextlib.contextmanager
    def assertRefused(self, kind: type[Exception] | str, *culprits: str) -> Iterator[None]:
        """The block raises `kind` (a class or a class name), and the message matches each pattern in `culprits`."""
        name = getattr(kind, "__name__", kind)
        try:
            yield
        except SkipTest:
            raise
        except Exception as error:
            if not _is_a(error, kind):
                raise ShardingError(f"the error should be a {name}, but is {type(error).__name__}: {error}") from error
            for culprit in culprits:
                if not re.search(culprit, str(error), re.DOTALL):
                    raise ShardingError(f"the {name} should name {culprit!r}, but says: {error}") from error
            self.refusals.append(refusal_text(error))
        else:
            raise ShardingError(f"nothing was raised, but a {name} should be; mesh {self.on.sizes}")

    @contextlib.contextmanager
    def assertWorksOrRefused(self, pattern: str) -> Iterator[None]:
        """The block passes, or jax raises an error whose `Type: message` matches. The result records which."""
        try:
            yield
        except (SkipTest, AssertionError):
            raise
        except Exception as error:
            if not re.search(pattern, f"{type(error).__name__}: {error}", re.DOTALL):
                raise
            self.answer = "refused"
            self.refusals.append(refusal_text(error))
        else:
            self.answer = self.answer or "works"
