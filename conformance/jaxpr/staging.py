"""Handles a traced `jax.jit` as the parameters of its primitive: the jaxpr, shardings, formats and donations."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Sharding

from ..compat.features import find
from ..compat.spellings import is_ref, is_unreduced, new_ref
from .reading import CONSTRAINTS, OLD_PMAP, constraint_sharding, meshes_in, name_of, opened, walk
from .tracebacks import attributed_to, traceback_here

Params = dict[str, Any]

_JIT = find("jax._src.pjit.jit_p", "jax._src.pjit.pjit_p")
_evaluate = find("jax._src.core.eval_jaxpr")
_KEY = re.compile(r"\[(?:'[^']*'|[^\]])*\]|\.?[^.\[]+")


def params_of(traced: Any) -> Params:
    """Return the parameters of what `jax.jit(...).trace` returns, with every primitive in its compiled form."""
    traced = getattr(traced, "lojax", traced)
    params = getattr(traced, "_params", None) or traced._lower_callable.keywords
    return {name: value for name, value in params.items() if name != "pgle_profiler"}


def as_compiled(value: Any, aval: Any) -> Any:
    """Convert an argument to the form of its `aval` in the compiled jaxpr.

    The two differ on newer releases, which stack the parts of an unreduced array.
    """
    if np.shape(value) == aval.shape or not is_unreduced(value):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=value.sharding.update(spec=aval.sharding.spec))
    (stacked,) = jax.typeof(value).lower_val(value)
    return stacked


def hoisted_constants(traced: Any) -> list[Any]:
    """Return the values that some releases pass before a jitted function's arguments, such as closed-over refs."""
    return list(getattr(traced, "_consts", ()))


def without_static_arguments(jitted: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return `args` and `kwargs` without the static arguments of a jitted function.

    A static positional argument becomes None, so that the others keep their pytree paths.
    """
    state = jitted.__getstate__()
    positions = {number % len(args) for number in state["static_argnums"] if -len(args) <= number < len(args)}
    return (
        [None if position in positions else value for position, value in enumerate(args)],
        {name: value for name, value in kwargs.items() if name not in state["static_argnames"]},
    )


def call_jit(params: Params, arguments: Sequence[Any]) -> list[Any]:
    """Run a jit from its parameters, exactly as a call of the jitted function would."""
    return list(_JIT.bind(*arguments, **params))


def call_inside_trace(params: Params, arguments: Sequence[Any]) -> list[Any]:
    """Add a jit to the current trace as one equation, without the options that only an outermost jit may have."""
    inner = {**params, "in_layouts": (None,) * len(arguments), "out_layouts": (None,) * len(params["out_layouts"])}
    inner["inline"] = getattr(type(params["inline"]), "AUTO", False)
    if "compiler_options_kvs" in params:
        inner["compiler_options_kvs"] = ()
    return call_jit(inner, arguments)


def donated_positions(params: Params) -> list[int]:
    return [position for position, is_donated in enumerate(params["donated_invars"]) if is_donated]


def as_jitted(params: Params) -> Any:
    """Return a jitted function of flat arguments that lowers as the original did."""
    make_format = find("jax.experimental.layout.Format", "jax.experimental.layout.Layout")

    def homes(side: str) -> list[Any]:
        shardings = [home if isinstance(home, Sharding) else None for home in params[f"{side}_shardings"]]
        layouts = params[f"{side}_layouts"]
        return [home if layout is None else make_format(layout, home) for home, layout in zip(shardings, layouts)]

    options = {
        "out_shardings": homes("out"),
        "donate_argnums": donated_positions(params),
        "keep_unused": params["keep_unused"],
    }
    if any(home is not None for home in homes("in")):
        options["in_shardings"] = homes("in")
    if params.get("compiler_options_kvs"):
        options["compiler_options"] = dict(params["compiler_options_kvs"])
    return jax.jit(lambda *arguments: list(jaxpr_as_fun(params["jaxpr"])(*arguments)), **options)


def as_one_call(arguments: Sequence[Any], steps: Sequence[tuple[Params, Any, Any]], results: Sequence[Any]) -> Params:
    """Return the parameters of one jit that does the work of several that ran in turn.

    Each of the `steps` has the parameters, the arguments and the results of one jit. They are connected by the identity
    of the arrays that they share.
    """

    def all_steps(*traced: Any) -> list[Any]:
        known = dict(zip(map(id, arguments), traced))
        for params, operands, made in steps:
            with attributed_to(caller):
                known.update(zip(map(id, made), call_inside_trace(params, [known.get(id(x), x) for x in operands])))
        return [known.get(id(result), result) for result in results]

    caller = traceback_here()
    return params_of(jax.jit(all_steps).trace(*arguments))


def refs_of(params: Params, arguments: Sequence[Any]) -> list[Any]:
    """Return the refs that a call takes as arguments, and then those that it closes over."""
    return [value for value in (*arguments, *params["jaxpr"].consts) if is_ref(value)]


def without_refs(params: Params, arguments: Sequence[Any]) -> Callable[..., list[Any]]:
    """Turn a call that uses refs into a pure function of arrays.

    The function takes the call's arguments, and then the contents of the refs that the call closes over. It returns the
    call's results, and then the new contents of `refs_of`.
    """
    jaxpr = params["jaxpr"]

    def pure(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        operands = [new_ref(next(given)) if is_ref(argument) else next(given) for argument in arguments]
        refs = [operand for operand, argument in zip(operands, arguments) if is_ref(argument)]
        constants = list(jaxpr.consts)
        for position, constant in enumerate(jaxpr.consts):
            if is_ref(constant):
                constants[position] = new_ref(next(given))
                refs.append(constants[position])
        return [*_evaluate(opened(jaxpr), constants, *operands), *(ref[...] for ref in refs)]

    return pure


def shardings_of(params: Params) -> list[Any]:
    """Return the shardings that a jit was given, and those of the arrays that it closes over."""
    constants = [getattr(constant, "sharding", None) for constant in params["jaxpr"].consts]
    given = [*params["in_shardings"], *params["out_shardings"], *constants]
    return [sharding for sharding in given if isinstance(sharding, Sharding)]


def names_several_devices(params: Params) -> bool:
    """Return whether a jit's shardings, the arrays that it closes over or its body involve several devices."""
    equations = [place[-1] for place in walk(params["jaxpr"])]
    constraints = [constraint_sharding(equation) for equation in equations if name_of(equation) in CONSTRAINTS]
    if any(device_count_of(sharding) > 1 for sharding in (*shardings_of(params), *constraints)):
        return True
    if any(name_of(equation) == OLD_PMAP and equation.params["axis_size"] > 1 for equation in equations):
        return True
    return any(mesh.size > 1 for mesh in meshes_in(params["jaxpr"]))


def device_count_of(sharding: Any) -> int:
    """Return a sharding's number of devices, even if its mesh is abstract and cannot list them."""
    return sharding.mesh.size if hasattr(sharding, "mesh") else len(sharding.device_set)


def debug_info_of(params: Params) -> Any:
    return opened(params["jaxpr"]).debug_info


def argument_names(params: Params) -> list[tuple[str, ...]]:
    """Return the path of each flat argument in parts, such as `("params", "['w']")`.

    If a transform has lost the names, the arguments are named by position.
    """
    count = len(params["in_shardings"])
    names = getattr(debug_info_of(params), "arg_names", None) or ()
    if len(names) != count or not all(names):
        return [("args", f"[{position}]") for position in range(count)]
    return [tuple(_KEY.findall(name)) for name in names]


def result_names(params: Params) -> list[tuple[str, ...]]:
    """Return the path of each flat result in parts, as `argument_names` does. Each path starts with `out`."""
    count = len(params["out_shardings"])
    paths = getattr(debug_info_of(params), "result_paths", None)
    if not isinstance(paths, tuple) or len(set(paths)) != count:
        paths = [f"[{position}]" for position in range(count)]
    return [("out", *_KEY.findall((path or "").removeprefix("result"))) for path in paths]
