"""Products of matrices and tensors, ragged ones and attention among them."""

import itertools
import math

import numpy as np

from ..model import Index
from .draw import Draw, Params, two_alike
from .op import Array, Op, require


def _right_matrix(d: Draw) -> Params:
    d.operands.append((d.shape[-1], d.size()))
    return {}


def _formula(d: Draw) -> Params:
    left = "ijkl"[: d.rank]
    sizes = {**dict(zip(left, d.shape)), "m": d.size()}
    shared = d.shuffled(left)[: d.integer(1, min(d.rank, 3))]
    right = d.shuffled([*shared, "m"] if d.chance(80) else shared)
    summed = [letter for letter in shared if d.chance(65)]
    kept = [letter for letter in sizes if letter in (*left, *right) and letter not in summed]
    d.operands.append(tuple(sizes[letter] for letter in right))
    return {"formula": f"{left},{''.join(right)}->{''.join(d.shuffled(kept) if d.chance(50) else kept)}"}


def _chain(d: Draw) -> Params:
    inner = d.size()
    d.operands += [(d.shape[-1], inner), (inner, d.size())]
    return {}


def _groups(d: Draw) -> Params:
    rows, count = d.shape[0], d.integer(1, 4)
    edges = [0, *sorted(d.integer(0, rows) for _ in range(count - 1)), rows]
    d.operands.append((count, d.shape[1], d.size()))
    return {"sizes": Index(tuple(b - a for a, b in itertools.pairwise(edges)), traced=True)}


def _ragged_dot(a: Array, b: Array, sizes: Array) -> Array:
    require(sizes.sum() == len(a) and len(sizes) == len(b))
    return np.einsum("ik,ikj->ij", a, np.repeat(b, sizes, 0))


def _attention(a: Array, b: Array, c: Array, causal: bool) -> Array:
    logits = np.einsum("...tnh,...snh->...nts", a / 97, b / 97) / math.sqrt(a.shape[-1])
    weights = np.tril(np.exp(logits)) if causal else np.exp(logits)
    return np.einsum("...nts,...snh->...tnh", weights / weights.sum(-1, keepdims=True), c)


# fmt: off
OPS = (
    Op("matmul", "{a} @ {b}", _right_matrix, traits="sums", weight=3, kind="einsum"),
    Op("einsum", "jnp.einsum({formula}, {a}, {b})", _formula, traits="sums casts", weight=8),
    Op("matmul_chain", "jnp.einsum('...i,ij,jk->...k', {a}, {b} % 3, {c} % 3)", _chain, traits="sums casts",
       kind="einsum"),
    Op("ragged_dot", "lax.ragged_dot({a}, {b}, {sizes})", _groups, _ragged_dot, "sums floats unbatched", (2,),
       since="0.4.31", derivative_since="0.5.0"),
    Op("attention", "jax.nn.dot_product_attention({a} / 97, {b} / 97, {c}, is_causal={causal})",
       lambda d: {**two_alike(d), "causal": d.chance(50)}, _attention, "sums floats inexact small", (3, 4),
       since="0.4.34"),
)
# fmt: on
