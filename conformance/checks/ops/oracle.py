"""Computes what the op should return, by running its reference on one device with several kinds of data."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...compat.spellings import typed_like
from ...errors import Inconclusive, UsageError
from ...faults.outcomes import describe_error
from ...judging.measures import is_float, widen
from ..engine.layouts import one_device
from ..engine.reference import Reference, Untraced
from ..engine.traced import TracedCall
from . import datasets
from .inlining import unpartitioned
from .op import UsersOp

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Example:
    """The inputs and the expected results for one kind of data."""

    kind: str
    reference: Reference

    @property
    def inputs(self) -> Sequence[np.ndarray]:
        return self.reference.arguments

    @property
    def wanted(self) -> Arrays:
        return self.reference.values


def pull_back(function: Callable, count: int) -> Callable:
    """Return the vector-Jacobian product of a flat function, as another flat function.

    It takes the `count` arguments and then a cotangent for each float result, and returns a gradient for each float
    argument.
    """

    def gradients(*arrays: Any) -> list[Any]:
        inputs, cotangents = arrays[:count], list(arrays[count:])
        floats = [number for number, value in enumerate(inputs) if is_float(value.dtype)]

        def of_floats(*values: Any) -> list[Any]:
            given = dict(zip(floats, values))
            results = function(*(given.get(number, value) for number, value in enumerate(inputs)))
            return [result for result in results if is_float(result.dtype)]

        results, pull = jax.vjp(of_floats, *(inputs[number] for number in floats))
        return list(pull([typed_like(cotangent, result) for cotangent, result in zip(cotangents, results)]))

    return gradients


class Oracle:
    """Provides examples with the expected values, gradients and batched results of an op."""

    def __init__(
        self, op: UsersOp, names: tuple[str, ...], seed: int, tolerance: float | None, bounds: Sequence[int] = ()
    ):
        """Run the reference once. `bounds` are the integer bounds of an earlier oracle for another layout, if any."""
        self.op, self.seed, self.tolerance = op, seed, tolerance
        self.mesh = op.kinds.build(one_device(names))
        self.reference = op.flat(op.reference or op.fn)
        self.shapes = op.shapes
        self.names = names
        self.traceable = op.traced(self.reference, names, self.shapes) is not None
        self.forward = self._on_one_device(self.reference, self.traceable)
        self.bounds = bounds or datasets.integer_bounds(op.arguments, self.forward)
        op_traces = op.traced(op.flat(op.fn), names, self.shapes) is not None
        self._find_results(op_traces, same_shapes=not bounds)

    def _on_one_device(self, function: Callable, jit: bool = True) -> Callable[[Sequence[np.ndarray]], Arrays]:
        compiled = jax.jit(function) if jit else function  # A reference may be plain NumPy.

        def evaluate(inputs: Sequence[np.ndarray]) -> Arrays:
            with self.op.entered(self.mesh), np.errstate(all="ignore"):
                return [np.asarray(result) for result in compiled(*inputs)]

        return evaluate

    def _find_results(self, op_traces: bool, same_shapes: bool) -> None:
        """Set the expected shapes, dtypes and names of the results, and check the op's shapes if `same_shapes`."""
        op, wanted = self.op, self.forward(self._dataset("positive"))
        self.results: list[Any] = [
            jax.ShapeDtypeStruct(w.shape, jax.dtypes.canonicalize_dtype(w.dtype)) for w in wanted
        ]
        self.result_names = [f"result {number}" for number in range(len(wanted))]
        if not wanted:
            raise Inconclusive("the op returns no array, so there is nothing to check")
        if op_traces:
            with op.entered(self.mesh):
                tree = jax.eval_shape(lambda *arrays: op.apply(op.fn, arrays), *self.shapes)
            paths, own = zip(*jax.tree_util.tree_leaves_with_path(tree))
            if same_shapes and [result.shape for result in own] != [result.shape for result in wanted]:
                raise UsageError(
                    f"the op's results have shapes {[result.shape for result in own]}, but the reference's have "
                    f"{[result.shape for result in wanted]}: pass a reference that computes the same thing"
                )
            self.result_names = [f"result{jax.tree_util.keystr(path)}" for path in paths]
            # A reference may be more precise than the op. Any other difference of dtype is a finding.
            finer = lambda a, b: is_float(a) and is_float(b) and jnp.promote_types(a, b) == b
            self.results = [
                jax.ShapeDtypeStruct(w.shape, o.dtype) if finer(o.dtype, w.dtype) else w
                for o, w in zip(own, self.results)
            ]

    def _dataset(self, kind: str, offset: int = 0) -> Arrays:
        return datasets.make_dataset(self.op.arguments, kind, self.bounds, self.seed + offset)

    def _calls(
        self, transform: Callable[[Callable], Callable], inputs: Arrays, evaluate: Callable
    ) -> list[TracedCall | Untraced]:
        """Return the calls whose rounding errors set the tolerance: the reference and the op, under `transform`.

        `evaluate` stands in for a reference that cannot be traced.
        """
        shapes = [jax.ShapeDtypeStruct(values.shape, values.dtype) for values in inputs]
        functions = [self.reference, self.op.flat(self.op.fn)] if self.op.reference else [self.reference]
        traced = [self.op.traced(transform(function), self.names, shapes) for function in functions]
        usable = [call if call and call.can_be_unsharded() else None for call in traced]
        return [usable[0] or Untraced(evaluate), *filter(None, usable[1:])]

    def _example(
        self, kind: str, calls: Sequence[Any], inputs: Arrays, wanted: Arrays, dtypes: Sequence[Any]
    ) -> Example:
        wanted = [want.astype(dtype) for want, dtype in zip(wanted, dtypes)]
        return Example(kind, Reference(calls, inputs, wanted, self.tolerance))

    def _usable(self, make: Callable[[str], Example], kinds: Sequence[str] = ()) -> list[Example]:
        """Make an example for each kind of data, and drop those on which the reference overflows or is undefined."""
        examples = [make(kind) for kind in datasets.kinds_for(self.op.arguments) if not kinds or kind in kinds]
        finite = lambda example: np.concatenate([np.isfinite(widen(want)).ravel() for want in example.wanted])
        usable = [e for e in examples if finite(e).all()] or [e for e in examples[:2] if finite(e).any()]
        if not usable:
            raise Inconclusive("the reference gives only NaN or infinity: pass arrays on which it is defined")
        return usable

    @functools.cached_property
    def plain(self) -> Callable:
        """The function whose collectives the op's are compared with, which the compiler partitions by itself."""
        if self.op.reference and self.traceable:
            return self.reference
        function = unpartitioned(self.op.flat(self.op.fn))
        with self.op.entered(self.mesh):
            jax.eval_shape(function, *self.shapes)
        return function

    @functools.cached_property
    def values(self) -> list[Example]:
        dtypes = [result.dtype for result in self.results]
        calls = self._calls(lambda function: function, self._dataset("positive"), self.forward)

        def make(kind: str) -> Example:
            inputs = self._dataset(kind)
            return self._example(kind, calls, inputs, self.forward(inputs), dtypes)

        return self._usable(make)

    @functools.cached_property
    def gradients(self) -> list[Example]:
        rng, count = np.random.default_rng(abs(self.seed)), len(self.shapes)
        cotangents = [datasets.random_floats(rng, r.shape, r.dtype) for r in self.results if is_float(r.dtype)]
        dtypes = [shape.dtype for shape in self.shapes if is_float(shape.dtype)]
        if not cotangents or not dtypes:
            raise UsageError("grad=True needs a floating-point argument and a floating-point result")
        function = self.reference if self.traceable else self.op.flat(self.op.fn)
        evaluate = self._on_one_device(pull_back(function, count))
        calls = self._calls(lambda of: pull_back(of, count), self._dataset("positive") + cotangents, evaluate)

        def make(kind: str) -> Example:
            inputs = self._dataset(kind) + cotangents
            return self._example(kind, calls, inputs, evaluate(inputs), dtypes)

        try:
            return self._usable(make, datasets.SMOOTH_KINDS)
        except (NotImplementedError, TypeError) as error:
            raise UsageError(
                f"the op has no gradient on one device ({describe_error(error)}): give it a jax.custom_vjp rule, "
                "or drop grad=True"
            ) from None

    @functools.cache  # noqa: B019 (a worker has one oracle)
    def batch(self, size: int, batched: tuple[bool, ...]) -> Example:
        """Return an example for the op under `vmap`, where `batched` says which arguments have the batch dimension.

        The reference is run on one row at a time and its results are stacked, so that no vmap rule is trusted.
        """
        first = self.values[0]
        rows = []
        for number in range(size):
            fresh = self._dataset(first.kind, number)
            for at, argument in enumerate(self.op.arguments):
                if argument.values is not None and argument.shape:  # Equal examples would hide a rule that mixes them.
                    fresh[at] = np.roll(argument.values, number, 0)
            rows.append(fresh)
        inputs = [np.stack(each) if varies else same for each, same, varies in zip(zip(*rows), first.inputs, batched)]

        def in_a_loop(function: Callable, stack: Callable = jnp.stack) -> Callable:
            row = lambda arrays, number: [array[number] if varies else array for array, varies in zip(arrays, batched)]
            return lambda *arrays: list(map(stack, zip(*(function(*row(arrays, number)) for number in range(size)))))

        looped = in_a_loop(lambda *arrays: self.forward(arrays), np.stack)
        calls = self._calls(in_a_loop, inputs, lambda arrays: looped(*arrays))
        return self._example(first.kind, calls, inputs, looped(*inputs), [result.dtype for result in self.results])

    def doubt_about_data(self) -> str:
        """Raise `Inconclusive` if the data could reveal no mistake, and return a warning if they would hide many."""
        inputs = [values for example in self.values for values in example.inputs]
        wanted = [values for example in self.values for values in example.wanted]
        if not any(values.size for values in wanted) or not any(values.size for values in inputs):
            raise Inconclusive(
                "the op's arguments or results are empty, so a wrong op would pass: use shapes without a 0"
            )
        advice = "pass varied values, or a jax.ShapeDtypeStruct to get random data"
        if not any(values.any() for values in (*inputs, *wanted)):
            raise Inconclusive(f"the arguments and results are all zeros, so a wrong op would pass: {advice}")
        is_constant = lambda values: not values.size or (values == values.flat[0]).all()
        if all(map(is_constant, inputs)) and any(values.size > 1 for values in inputs):
            return f"each argument is constant, so shards in the wrong order would pass: {advice}"
        if not any(values.any() for values in wanted):
            return "the results are all zeros on this data, so a missing sum would pass: pass other data"
        return ""

    def slope_disagreement(self) -> str:
        """Compare the op's gradient with finite differences, and describe a mismatch or return an empty string.

        Without a reference, a backward rule that is wrong on every layout would otherwise agree with itself.
        """
        example, count = self.gradients[0], len(self.shapes)
        inputs, cotangents = example.inputs[:count], example.inputs[count:]
        if any(dtype not in (np.float32, np.float64) for dtype in example.reference.floats):
            return ""
        floats = [number for number in range(count) if is_float(inputs[number].dtype)]
        rng = np.random.default_rng(0)
        for number, gradient in zip(floats, example.wanted):

            def slope(direction: np.ndarray, step: float, number: int = number) -> float:
                moved = lambda by: [
                    *inputs[:number],
                    (inputs[number] + by * direction).astype(inputs[number].dtype),
                    *inputs[number + 1 : count],
                ]
                ahead, behind = ([r for r in self.forward(moved(by)) if is_float(r.dtype)] for by in (step, -step))
                return sum(float(np.sum((widen(a) - widen(b)) * c)) for a, b, c in zip(ahead, behind, cotangents)) / (
                    2 * step
                )

            directions = [rng.standard_normal(gradient.shape) * (np.abs(inputs[number]).mean() or 1) for _ in range(4)]
            coarse, fine = (np.array([slope(d, step) for d in directions]) for step in (4e-3, 1e-3))
            claimed, size = np.array([np.sum(gradient * d) for d in directions]), np.linalg.norm(fine)
            if np.linalg.norm(coarse - fine) < 0.005 * size and np.linalg.norm(claimed - fine) > 0.1 * size:
                return (
                    f"the gradient for {self.op.arguments[number].name} gives slopes {claimed.round(3).tolist()} "
                    f"along four directions, but finite differences give {fine.round(3).tolist()}. "
                    "If the rule departs from the derivative on purpose, pass a reference with the same rule."
                )
        return ""
