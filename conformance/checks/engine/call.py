"""Presents a user's function and its pytree arguments as a function from flat arrays to flat arrays."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ...compat.spellings import is_ref, new_ref, ref_contents
from ...jaxpr.reading import is_plain_jit
from ...support.text import warn
from ...workers.contexts import Contexts
from .paths import UPDATED, Keys


@dataclass(frozen=True)
class _ShapeOfRef:
    contents: Any


def _is_ref(leaf: Any) -> bool:
    return is_ref(leaf) or isinstance(leaf, _ShapeOfRef)


def _contents(leaf: Any) -> Any:
    if isinstance(leaf, _ShapeOfRef):
        return leaf.contents
    return ref_contents(leaf) if is_ref(leaf) else leaf


def is_array(leaf: Any) -> bool:
    return _is_ref(leaf) or isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def arrays_in(root: str, tree: Any, keep: Callable[[Any], bool] = is_array) -> list[tuple[Keys, Any]]:
    """Return each leaf of a pytree that `keep` accepts, with its path. The paths start with `root`."""
    return [((root, *map(str, path)), leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(tree) if keep(leaf)]


def _inputs(args: tuple, kwargs: dict[str, Any], keep: Callable[[Any], bool] = is_array) -> list[tuple[Keys, Any]]:
    return arrays_in("args", args, keep) + arrays_in("kwargs", kwargs, keep)


@dataclass
class Call:
    """A user's function with its arguments, and the jax contexts in which it was called.

    `out_keys` has the paths of the results, once `flat` has been traced.
    """

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    contexts: Contexts = field(default_factory=Contexts.current)
    out_keys: list[Keys] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"the step must be a function, got {self.function!r:.80}")

    @property
    def name(self) -> str:
        function = self.function
        while not hasattr(function, "__name__") and (hasattr(function, "func") or hasattr(function, "fun")):
            function = getattr(function, "func", None) or function.fun  # type: ignore[attr-defined]
        return getattr(function, "__name__", "the function")

    @property
    def inputs(self) -> list[tuple[Keys, Any]]:
        """The path and the value of each array argument. A ref is represented by the array that it holds."""
        return [(keys, _contents(leaf)) for keys, leaf in _inputs(self.args, self.kwargs)]

    @property
    def has_own_jit(self) -> bool:
        """Whether the step can be compiled as it is, with its own shardings, donations and static arguments."""
        return is_plain_jit(self.function) and not any(_is_ref(leaf) for _, leaf in _inputs(self.args, self.kwargs))

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """Return `args` and `kwargs` with these arrays in place of the `inputs`."""
        given = iter(arrays)

        def replaced(leaf: Any) -> Any:
            if _is_ref(leaf):
                return new_ref(next(given))
            return next(given) if is_array(leaf) else leaf

        return jax.tree.map(replaced, (self.args, self.kwargs))

    def without_values(self, shape_of: Callable[[Any], Any]) -> "Call":
        """Return this call with each array argument replaced by what `shape_of` returns for it."""

        def replaced(leaf: Any) -> Any:
            if _is_ref(leaf):
                return _ShapeOfRef(shape_of(_contents(leaf)))
            return shape_of(leaf) if is_array(leaf) else leaf

        args, kwargs = jax.tree.map(replaced, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def flat(self, *arrays: Any) -> list[Any]:
        """Call the function on flat arrays. Return its results, and then the arguments that it changed in place.

        Those arguments are refs, and the arrays of mutable objects such as NNX modules.
        """
        args, kwargs = self.with_arrays(arrays)
        # Once traced, refs look like arrays.
        refs = {keys for keys, leaf in _inputs(self.args, self.kwargs) if _is_ref(leaf)}
        traced_inputs = lambda: _inputs(args, kwargs, lambda leaf: is_array(leaf) or hasattr(leaf, "aval"))
        before = dict(traced_inputs())
        results = arrays_in("out", self.function(*args, **kwargs))
        for keys, leaf in traced_inputs():
            if keys in refs or leaf is not before.get(keys):
                results.append(((*keys, UPDATED), leaf[...] if keys in refs else leaf))
        self.out_keys = [keys for keys, _ in results]
        return [result for _, result in results]


def _suits_option(name: str, value: Any) -> bool:
    if name == "large":
        return isinstance(value, int | float | np.integer) and not isinstance(value, bool)
    if name == "target":
        return isinstance(value, str) and value.startswith(("cpu", "tpu"))
    return not isinstance(value, int | float) and not any(map(is_array, jax.tree.leaves(value)))


def call_and_options(step: Callable, args: tuple, kwargs: dict[str, Any], **options: Any) -> tuple[Call, Any]:
    """Separate a check's own `options` from the step's keywords, and return the call and the options' values.

    None stands for an option that was not given. A step may have a keyword with the name of an option. The value then
    goes to the step if the step requires it, or if it does not suit the option.
    """
    try:
        signature = inspect.signature(step)
        filled = signature.bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):  # The call itself will say what is wrong with it.
        signature, filled = inspect.signature(lambda **any_keyword: None), {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name, value in options.items():
        parameter = None if name in filled else signature.parameters.get(name)
        if value is None or not (parameter or takes_any):
            continue
        if (parameter and parameter.default is parameter.empty) or not _suits_option(name, value):
            kwargs, options[name] = {**kwargs, name: value}, None
        elif parameter:
            warn(f"{name}= was taken as shardcheck's option. To pass it to the step, use functools.partial.")
    return Call(step, args, kwargs), options.values()
