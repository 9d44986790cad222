"""Checks that optimizer state is laid out like the parameters that it belongs to."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ...errors import Inconclusive
from ...jaxpr.reading import is_key
from ...judging.errors import Misplaced
from ...judging.judge import blocks_of
from ...judging.shards import show_block


@dataclass(frozen=True)
class NamedArray:
    """A parameter or a leaf of the state. `keys` is its pytree path, or None for a Keras variable.

    The `name` of a Keras variable is its own `path`.
    """

    name: str
    keys: tuple[str, ...] | None
    shape: tuple[int, ...]
    sharding: Any


def _leaves(tree: Any) -> list[NamedArray]:
    is_variable = lambda node: hasattr(node, "path") and hasattr(node, "trainable")
    if hasattr(tree, "get_config"):  # A Keras model or optimizer.
        tree = getattr(tree, "trainable_variables", None) or tree.variables
    leaves = []
    for path, leaf in jax.tree_util.tree_flatten_with_path(tree, is_leaf=is_variable)[0]:
        if is_variable(leaf):
            leaves.append(NamedArray(leaf.path, None, tuple(leaf.shape), leaf.value.sharding))
        elif hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not is_key(leaf):
            # An NNX model has attributes where its optimizer's state has keys, so only the names count.
            keys = tuple(str(key).strip(".[]'") for key in path)
            leaves.append(NamedArray(jax.tree_util.keystr(path), keys, leaf.shape, getattr(leaf, "sharding", None)))
    return leaves


def _kinship(parameter: NamedArray, leaf: NamedArray) -> tuple[int, int] | None:
    """Score how well the names of a parameter and a state leaf agree: higher is closer, and None is unrelated."""
    if parameter.keys is None or leaf.keys is None:
        own, flattened = leaf.name.rpartition("/")[2], parameter.name.replace("/", "_")
        if own.startswith(flattened + "_"):
            return 1, len(flattened)
        return (0, 0) if own == parameter.name.rpartition("/")[2] else None
    length = len(parameter.keys)
    ends = [end for end in range(length, len(leaf.keys) + 1) if leaf.keys[end - length : end] == parameter.keys]
    return (ends[-1], length) if ends else None


def _dim_pairs(parameter: NamedArray, leaf: NamedArray) -> list[list[tuple[int, int]]]:
    """Return each way to match the leaf's dimensions to the parameter's, as (leaf, parameter) pairs."""
    rank, extra = len(parameter.shape), len(leaf.shape) - len(parameter.shape)
    if extra >= 0:  # A history of values has more dimensions in front.
        return [[(dim + extra, dim) for dim in range(rank)]] if leaf.shape[extra:] == parameter.shape else []
    choices = [
        kept
        for kept in itertools.combinations(range(rank), len(leaf.shape))
        if tuple(parameter.shape[dim] for dim in kept) == leaf.shape
    ]
    for field, place in (("v_row", -1), ("v_col", -2)):  # On a square, only optax's names tell its factors apart.
        if field in (leaf.keys or ()) and len(choices) > 1:
            choices = [kept for kept in choices if np.argsort(parameter.shape)[place] not in kept] or choices
    return [list(enumerate(kept)) for kept in choices]


def _is_left_on_one_device(parameter: NamedArray, leaf: NamedArray) -> bool:
    return len(leaf.sharding.device_set) == 1 < len(parameter.sharding.device_set)


def _differences(parameter: NamedArray, leaf: NamedArray) -> Iterator[str]:
    """For each way to match dimensions, yield how the leaf's sharding departs from the parameter's, or `""`."""
    for source in (parameter, leaf):
        if source.sharding is None:
            raise ValueError(f"{source.name or 'the parameter'} has no sharding: pass jax arrays, or shapes with one")
    held, source_blocks = blocks_of(leaf.sharding, leaf.shape), blocks_of(parameter.sharding, parameter.shape)
    for pairs in _dim_pairs(parameter, leaf):
        got = {device: tuple(block[dim] for dim, _ in pairs) for device, block in held.items()}
        due = {device: tuple(block[dim] for _, dim in pairs) for device, block in source_blocks.items()}
        wrong = next((device for device in sorted({*got, *due}) if got.get(device) != due.get(device)), None)
        if wrong is None:
            yield ""
            continue
        text = (
            f"{leaf.name}: device {wrong} holds {show_block(got.get(wrong))}, but should hold "
            f"{show_block(due.get(wrong))} to follow {parameter.name or 'the parameter'}"
        )
        yield f"{text} (it is all on one device)" if _is_left_on_one_device(parameter, leaf) else text


def _is_empty_state(state: Any) -> bool:
    """Return whether this is a state without arrays, like plain SGD's, which is made of empty named tuples."""
    if not isinstance(state, tuple):
        return False
    return all(map(_is_empty_state, state)) if state else hasattr(state, "_fields")


def assert_state_follows(params: Any, state: Any) -> None:
    """Assert that each array of an optimizer's state is sharded like the parameter that it belongs to.

    A factored accumulator must be sharded like the dimensions of the parameter that it keeps.

    Args:
        params: A pytree of parameters, an NNX or Keras model, or a list of Keras variables.
        state: The optax state, an NNX or Keras optimizer, or a list of the optimizer's variables. Arrays of one
            element, such as step counts, may be anywhere. Arrays that match no parameter by path and shape are ignored.

    Raises:
        AssertionError: Some arrays of the state are sharded differently. The message names each of them.
        Inconclusive: There is nothing to check, because `params` or `state` holds no array, or because no array of the
            state matches a parameter. The empty state of plain SGD passes.

    Example:
        >>> shardcheck.assert_state_follows(params, optax.adam(1e-3).init(params))
    """
    __tracebackhide__ = True
    parameters = _leaves(params)
    if not parameters:
        raise Inconclusive("params holds no array")
    if not getattr(state, "built", True):
        raise Inconclusive("the optimizer has no state yet: call optimizer.build(variables) first")
    leaves = _leaves(state)
    if not leaves and not _is_empty_state(state):
        raise Inconclusive(
            f"the state holds no array (it is a {type(state).__name__}): pass what optimizer.init(params) returns, "
            "as a pytree, or an NNX or Keras optimizer"
        )
    accumulators = [leaf for leaf in leaves if np.prod(leaf.shape) > 1]
    problems, unmatched, facts = [], [], {"state-moved"}
    for leaf in accumulators:
        related = [(rank, p) for p in parameters if (rank := _kinship(p, leaf)) is not None and _dim_pairs(p, leaf)]
        if not related:
            unmatched.append(leaf)
            continue
        closest = max(rank for rank, _ in related)
        owners = [parameter for rank, parameter in related if rank == closest]
        differences = [text for parameter in owners for text in _differences(parameter, leaf)]
        if all(differences):
            problems.append(differences[0])
            if any(_is_left_on_one_device(parameter, leaf) for parameter in owners):
                facts.add("one-device")
    if problems:
        heading = f"{len(problems)} state leaves do not follow their parameters:"
        raise Misplaced("\n  ".join([heading, *problems]), *sorted(facts))
    if unmatched and len(unmatched) == len(accumulators):
        raise Inconclusive(
            f"no state leaf could be matched to a parameter by path and shape (the first is {unmatched[0].name}): "
            "pass the same tree that the optimizer was initialised with"
        )
