"""The worker's side of `assert_matches_unsharded`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardcheck.meshes import MeshSpec

from ..calls.call import Call, arrays_in
from ..calls.comparison import LeafResult, Reason, Standing, compare
from ..calls.hints import hint
from ..calls.reference import Reference
from ..calls.session import Comparison
from ..calls.traced import TracedCall, as_results, on_host
from ..comparing.shards import bits_of
from ..comparing.tolerances import is_float, widen
from ..compat.dataflow import Dependence
from ..compat.jaxprs import donated_arguments, jaxpr_of, meshes_in, name_of, size_in_bytes, walk
from ..compat.logs import authors_error
from ..compat.sources import line_that_raised
from ..compat.spellings import reduced
from ..compat.unsharding import stays_sharded, takes_parts_of_a_sum
from ..errors import CouldNotTell, NotSharded, UsageError
from ..support.text import first_line
from ..verdicts.outcomes import outcome_of
from .made_up import arguments_of
from .memory import require_room


@dataclass(frozen=True)
class Prepared:
    mesh: MeshSpec
    has_manual_region: bool


def _fresh(array: Any) -> Any:
    return jax.device_put(jnp.copy(array), array.sharding) if isinstance(array, jax.Array) else array


class Step:
    """It has one layout, `None`: the one that its arguments have."""

    def __init__(self, call: Call):
        self.call = call

    @functools.cached_property
    def arguments(self) -> list[Any]:
        return arguments_of(self.call)

    @functools.cached_property
    def paths(self) -> list[str]:
        self.traced()
        return ["".join(keys) for keys in self.call.out_keys]

    @functools.cached_property
    def _staged(self) -> Any:
        try:
            with self.call.contexts.entered():
                return jax.jit(lambda *arrays: list(map(reduced, self.call.flat(*arrays)))).trace(*self.arguments)
        except CouldNotTell:
            raise
        except Exception as error:
            raise UsageError(self._why_not_traced(error)) from None

    def _why_not_traced(self, error: Exception) -> str:
        details = f"\n  {line_that_raised(error)}\n  {first_line(authors_error(error), 600)}"
        if self._traced_without_sharding():
            return f"jax refuses the step when it is sharded, and takes it unsharded:{details}"
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            details += "\nGive what is no array as a Python value, and move printing and saving out of the step."
        return f"the step cannot be traced, but must work under jax.jit with these arguments:{details}"

    def _traced_without_sharding(self) -> TracedCall | None:
        """With plain arguments and no mesh in context. None if the step brings its own sharding, or fails so."""
        values = list(map(on_host, self.arguments))
        try:
            jaxpr = jaxpr_of(jax.jit(lambda *arrays: self.call.flat(*arrays)).trace(*values))
        except Exception:
            return None
        return None if meshes_in(jaxpr) else TracedCall(jaxpr, values, None)

    @functools.cached_property
    def _traced(self) -> TracedCall:
        jaxpr, contexts = jaxpr_of(self._staged), self.call.contexts
        meshes = [getattr(getattr(value, "sharding", None), "mesh", None) for value in (*self.arguments, *jaxpr.consts)]
        if inside := meshes_in(jaxpr):
            meshes += [*inside, contexts.mesh, contexts.legacy_mesh]
        if not jaxpr.out_avals:
            raise UsageError("the step returns no array and changes none in place, so there is nothing to compare")
        concrete = [mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)]
        largest = max(concrete, key=lambda mesh: mesh.size, default=None)
        return TracedCall(jaxpr, self.arguments, largest, contexts.entered)

    def traced(self, layout: None = None) -> TracedCall:
        return self._traced

    @functools.cached_property
    def reference(self) -> Reference:
        try:
            return Reference.of(self.traced())
        except Exception as error:
            problem = authors_error(error)
        try:
            if plain := self._traced_without_sharding():
                return Reference.of(plain)
            self.run()
        except Exception as error:
            raise UsageError(f"the step fails, and not only when it is sharded: {authors_error(error)}") from None
        raise CouldNotTell(f"the step runs, but its sharding could not be taken out for a reference: {problem}")

    def require_mesh(self) -> Prepared:
        traced = self.traced()
        if traced.mesh is None or traced.mesh.size == 1:
            raise NotSharded(
                "nothing in this step is on a mesh of several devices, so there is nothing to compare: pass arguments "
                "placed with a NamedSharding, or shapes with one, or put a constraint in the step"
            )
        equations = [place[-1] for place in walk(traced.jaxpr)]
        sizes = [size_in_bytes(variable) for equation in equations for variable in equation.outvars]
        require_room(max(sizes, default=0), "its largest value")
        return Prepared(traced.mesh_spec, any(name_of(equation) == "shard_map" for equation in equations))

    def require_defined(self) -> None:
        values = self.reference.values
        floats = [value for value in values if is_float(value.dtype) and value.size] or values
        if not any(np.isfinite(widen(value)).any() for value in floats):
            raise UsageError(
                "on one device the step gives only NaN, infinity or nothing: pass data on which it is defined"
            )

    def prepare(self) -> Prepared:
        prepared = self.require_mesh()
        self.require_defined()
        return prepared

    def run(self) -> list[Any]:
        """As the user would, with the step's own jit if it has one."""
        donated = donated_arguments(self.traced().jaxpr)
        arguments = [_fresh(array) if at in donated else array for at, array in enumerate(self.arguments)]
        with self.call.contexts.entered():
            if self.call.has_own_jit:
                args, kwargs = self.call.with_arrays(arguments)
                results = [leaf for _, leaf in arrays_in("out", self.call.function(*args, **kwargs))]
            else:
                results = self._staged.lower().compile()(*arguments)
        return as_results(results)

    def compare(self, layout: None = None) -> Comparison:
        reference = self.reference
        try:
            results = self.run()
        except Exception as error:
            return Comparison(outcome_of(error))
        leaves = compare(results, reference, self.traced)
        jaxpr = self.traced().jaxpr
        unknown = Dependence(jaxpr, lambda place: reference.calls[0] is self.traced() and stays_sharded(place[-1]))
        from_parts = Dependence(jaxpr, lambda place: takes_parts_of_a_sum(place[-1]))
        for number, leaf in enumerate(leaves):
            proves_nothing = unknown.results[number] and leaf.standing is not Standing.WRONG
            if proves_nothing or (from_parts.results[number] and leaf.reason is Reason.VALUES):
                leaves[number] = LeafResult(Standing.UNCLEAR, Reason.UNKNOWN_CALL)
        return self.named(leaves, results, reference)

    def named(self, leaves: list[LeafResult], results: list[Any], reference: Reference) -> Comparison:
        """With each result's path, and a hint from the first that is wrong."""
        wrong = next((at for at, leaf in enumerate(leaves) if leaf.standing is Standing.WRONG), None)
        words = "" if wrong is None else hint(bits_of(results[wrong]), reference.values[wrong], self.traced().mesh_spec)
        return Comparison.of([replace(leaf, path=path) for leaf, path in zip(leaves, self.paths, strict=True)], words)
