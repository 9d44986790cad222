"""Runs and checks a generated program. A generator gives a `Source`, which script.py can also write as a script."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest import SkipTest

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from shardcheck.meshes import MeshSpec
from shardcheck.meshes.placement import Spec

from ..compat.features import configured, skip_before
from ..compat.spellings import build_mesh, typed_mesh_context
from ..jaxpr.reading import result_specs
from ..judging.allowances import Allowance, exactly
from ..judging.errors import WrongValue
from ..judging.refusals import is_refusal
from ..judging.shards import assert_array, assert_array_values, assert_collectives
from ..workers.backends import LACKS_AN_OP, compiles_only
from . import stand_ins


@dataclass(frozen=True)
class Source:
    """A sharded program as text, with everything that says how it is checked.

    Attributes:
        text: Given `mesh` and the imports of stand_ins.py, it defines `args`, and `specs` for them.
        sharded, unsharded: Expressions for the program, and for the same with no sharding. Both return one array, or
            with `returns_list` a list of them.
        jit_options: Source for the keywords of `jax.jit`.
        want: The result by NumPy, which is trusted over that of one device.
        result_spec: Where each result must be. `"typed"` means where its type says, and None anywhere.
        result_specs: In place of that, a spec or None for each result.
        collectives: The collectives that the compiled program may have. `"votes"` allows those of a mapped loop.
        refusals, late_refusals: Patterns for the errors with which jax may reject it when tracing, and when compiling.
        only_traced: It is not compiled, and no values are compared.
        is_eager: It is called outside any jit.
    """

    mesh: MeshSpec
    text: str
    sharded: str = "sharded"
    unsharded: str = "unsharded"
    returns_list: bool = False
    jit_options: str = ""
    jax_options: dict[str, Any] = field(default_factory=dict)
    axis_kinds: tuple[str, ...] = ()
    first_release: str = "0"
    want: np.ndarray | None = None
    allowance: Allowance = exactly
    result_spec: Spec | Literal["typed"] | None = None
    result_specs: tuple[Spec | None, ...] = ()
    collectives: Literal["any", "votes", "none"] = "any"
    refusals: str = ""
    late_refusals: str = ""
    only_traced: bool = False
    is_eager: bool = False


class Refused(Exception):
    """jax rejected a program with a clear error, where that is allowed. That error is the `__cause__`."""


class FailsUnsharded(RuntimeError):
    """The program also fails on one device, so its failure says nothing about sharding.

    The text of the original error is left out, so that it cannot match the symptom of a known fault.
    """


@contextlib.contextmanager
def on_one_device() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FailsUnsharded(type(error).__name__) from error


def names_after(text: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    """Executes source with the imports of a script and these `names`, and returns the resulting globals."""
    names = {**vars(stand_ins), **(names or {})}
    exec(_compiled_text(text), names)
    return names


@functools.lru_cache(maxsize=1024)
def _compiled_text(text: str) -> Any:
    return compile(text, "<program>", "exec")


class Runner:
    """Takes a source through its stages on this process's devices: trace, lower, compile and verify.

    `names` are those that an earlier part of its script has defined.
    """

    def __init__(self, source: Source, names: dict[str, Any] | None = None):
        skip_before(source.first_release, "what this program uses")
        self.source, self.mesh = source, build_mesh(source.mesh, source.axis_kinds)
        self.names = names_after(source.text, {**(names or {}), "mesh": self.mesh})
        self.args = self.names["args"]
        self.shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.names["specs"])
        self.unsharded = jax.jit(self.evaluate(source.unsharded))

    def evaluate(self, expression: str) -> Any:
        return eval(expression, self.names)

    @contextlib.contextmanager
    def _sharded_stage(self, refusals: str) -> Iterator[None]:
        try:
            with typed_mesh_context(self.mesh) if self.source.axis_kinds else contextlib.nullcontext():
                yield
        except Exception as error:
            if is_refusal(error, refusals):
                raise Refused(f"{type(error).__name__}: {error}") from error
            raise

    def _shapes(self, shardings: Any) -> Any:
        shape = lambda array, sharding: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        return jax.tree.map(shape, self.args, shardings)

    def trace(self, function: Callable | None = None) -> Any:
        """Traces the sharded program, or else `function` in its place."""
        options = self.evaluate(f"dict({self.source.jit_options})")
        with self._sharded_stage(self.source.refusals):
            jitted = jax.jit(function or self.evaluate(self.source.sharded), **options)
            return jitted.trace(*self._shapes(self.shardings))

    def lower(self, traced: Any) -> Any:
        with self._sharded_stage(self.source.late_refusals):
            return traced.lower()

    def compile(self, traced: Any) -> Any:
        try:
            with self._sharded_stage(self.source.late_refusals):
                return traced.lower().compile()
        except Exception as error:
            if compiles_only() and not isinstance(error, Refused) and not self._compiles_unsharded():
                raise SkipTest(LACKS_AN_OP) from None
            raise

    def _compiles_unsharded(self) -> bool:
        whole = NamedSharding(self.source.mesh.build(), PartitionSpec())
        with contextlib.suppress(Exception):
            return bool(self.unsharded.lower(*self._shapes(jax.tree.map(lambda _: whole, self.args))).compile())
        return False

    def reference(self, args: Any) -> Any:
        with on_one_device():
            return jax.block_until_ready(self.unsharded(*args))

    def verify(self, traced: Any, compiled: Any, args: Any, want: Any) -> None:
        """Runs the compiled program on `args`, and checks values, placement and collectives, in that order.

        Without `want`, one device is the reference. Where programs are only compiled, values are left out.
        """
        source = self.source
        if compiles_only():
            shape = lambda info, sharding: jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding)
            got = want = jax.tree.map(shape, compiled.out_info, compiled.output_shardings)
        else:
            want = self.reference(args) if want is None else want
            with self._sharded_stage(refusals=""):
                got = compiled(*jax.device_put(args, self.shardings))
        self._judge(got, want, result_specs(traced) if source.result_spec == "typed" else source.result_specs)
        if source.collectives != "any":
            assert_collectives(compiled.as_text(), source.mesh, may_vote=source.collectives == "votes")

    def verify_eagerly(self, want: Any) -> None:
        with self._sharded_stage(self.source.refusals):
            got = self.evaluate(self.source.sharded)(*jax.device_put(self.args, self.shardings))
        self._judge(jax.block_until_ready(got), want, self.source.result_specs)

    def _judge(self, got: Any, want: Any, specs: Sequence[Any]) -> None:
        source = self.source
        results, wanted = (got, want) if source.returns_list else ([got], [want])
        if len(results) != len(wanted):
            raise WrongValue(f"there are {len(results)} results, but should be {len(wanted)}")
        specs = specs or [source.result_spec] * len(results)
        for number, (result, due, spec) in enumerate(zip(results, wanted, specs)):
            label = f"result {number}: " if source.returns_list else ""
            if spec is None:
                assert_array_values(result, due, source.allowance, label)
            else:
                assert_array(result, due, source.allowance, source.mesh, spec, label)

    def check(self, function: Callable | None = None) -> None:
        """Runs all the stages. Raises an `AssertionError` if the result is wrong, and may raise `Refused`."""
        traced = self.trace(function)
        self.verify(traced, self.compile(traced), self.args, self.source.want)


@contextlib.contextmanager
def loaded(source: Source) -> Iterator[Runner]:
    """Yields a runner for the source, with the source's jax options in force."""
    with configured(**source.jax_options):
        yield Runner(source)
