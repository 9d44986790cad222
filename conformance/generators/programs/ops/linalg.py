"""Factorisations and solvers. Operands are made well conditioned, and results large enough to show an error."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..model import Shape
from .draw import alike, nothing
from .op import MATRICES, Array, Op


def _square(shape: Shape) -> Shape:
    size = min(max(shape[-1], 2), 6)
    return (*shape[:-2], size, size)


def _op(
    name: str, source: str, reference: str = "", draw: Callable = nothing, traits: str = "", ranks: tuple = MATRICES,
    **options: Any,
) -> Op:  # fmt: skip
    """In the texts, `M` is a positive definite matrix with distinct eigenvalues, made from the first operand."""
    expand = lambda text: f"(lambda M: 100 * {text})({_DEFINITE})"
    return Op(
        name, expand(source), draw, None, f"sums floats inexact small {traits}", ranks, 1,
        plain=expand(reference or source), shaped=_square, **options,
    )  # fmt: skip


def _solver(name: str, traits: str = "") -> Op:
    source = f"jax.scipy.sparse.linalg.{name}(lambda v: v * (2 + {{b}} / 97), {{a}}, tol=1e-7, maxiter=20)[0]"
    traits = f"sums floats inexact small gathers {traits}"
    return Op(name, source, alike, lambda a, b: a / (2 + b / 97), traits, (1, 2), weight=1, kind="solver")


def _permutation(a: Array) -> Array:
    """Swaps each position in turn with the one that its pivot names."""
    length = a.shape[-1]
    result = np.broadcast_to(np.arange(length), a.shape).copy()
    for *row, position in np.ndindex(*a.shape):
        pair = [position, int(a[(*row, position)]) % length]
        result[(*row, pair)] = result[(*row, pair[::-1])]
    return result


_PIVOTS = "lax.linalg.lu_pivots_to_permutation({a}.astype('int32') % {a}.shape[-1], {a}.shape[-1])"
_SCALES = "{b}[..., 0] / 97"
_DEFINITE = "({a} + jnp.swapaxes({a}, -1, -2)) / 400 + np.diag(np.arange(3, 3 + {a}.shape[-1], dtype={dtype}))"
_THREE_DIAGONALS = "jnp.triu(jnp.tril(M, 1), -1)"
_TRIDIAGONAL_SOLVE = (
    "lax.linalg.tridiagonal_solve(*(jnp.diagonal(jnp.roll(" + _THREE_DIAGONALS + ", k, -1), 0, -2, -1)"
    " * (np.arange(M.shape[-1]) != end) for k, end in ((1, 0), (0, -1), (-1, M.shape[-1] - 1))), {b})"
)
_ROOT = "lax.custom_root(lambda v: 2 * v - {a} - {b}, {a} + {b}, lambda f, v: v / 2, lambda g, y: y / 2)"


# fmt: off
OPS = (
    _op("inverse", "jnp.linalg.inv(M)"),
    _op("solve", "jnp.linalg.solve(M, {b})", draw=alike),
    _op("determinant", "jnp.linalg.slogdet(M)[1]"),
    _op("cholesky", "jnp.linalg.cholesky(M)"),
    _op("triangular_solve", "lax.linalg.triangular_solve(M, {b}, left_side=True, lower=True)",
        "jnp.linalg.solve(jnp.tril(M), {b})", alike),
    _op("tridiagonal_solve", _TRIDIAGONAL_SOLVE, f"jnp.linalg.solve({_THREE_DIAGONALS}, {{b}})", alike, "flat",
        since="0.5.0"),
    _op("qr", "abs(jnp.linalg.qr(M)[{part}])", draw=lambda d: {"part": d.integer(0, 1)}, traits="flat"),
    _op("svd", "jnp.linalg.svd(M, compute_uv=False)"),
    _op("eigh", "jnp.linalg.eigh(M)[0]"),
    _op("eig", "jnp.sort(jnp.linalg.eig(M)[0].real)", traits="flat"),
    _op("lu", "lax.linalg.lu(M)[0]", "M", traits="opaque"),
    _op("hessenberg", "abs(jnp.triu(lax.linalg.hessenberg(M)[0]))", "M", traits="opaque flat"),
    _op("tridiagonal", "lax.linalg.tridiagonal(M)[1]", "M[..., 0]", traits="opaque flat"),
    _op("schur", "jnp.sort(jnp.diagonal(lax.linalg.schur(M)[0], 0, -2, -1))", "jnp.linalg.eigh(M)[0]", traits="flat"),
    _op("householder_product", f"lax.linalg.householder_product(M / 8, {_SCALES})", "M", alike, "opaque flat"),
    _op("ormqr", f"lax.linalg.ormqr(M / 8, {_SCALES}, M, left={{left}})", "M",
        lambda d: {**alike(d), "left": d.chance(50)}, "opaque flat", since="0.10.0"),
    _op("symmetric_product", "lax.linalg.symmetric_product({b}, M, alpha=0.01, beta=2.0, symmetrize_output=True)",
        "(0.01 * {b} @ jnp.swapaxes({b}, -1, -2) + 2 * M)", alike, "flat", since="0.5.1"),
    _op("cholesky_update", "abs(lax.linalg.cholesky_update(jnp.triu(M), {b}[0] / 50))",
        "abs(jnp.linalg.cholesky(jnp.triu(M).T @ jnp.triu(M) + jnp.outer({b}[0], {b}[0]) / 2500).T)", alike,
        "flat unbatched gathers", (2,), since="0.5.1"),
    Op("pivots", _PIVOTS, nothing, _permutation, "casts flat small", (1, 2, 3), weight=1),
    _solver("cg"),
    _solver("bicgstab"),
    Op("root", _ROOT, alike, lambda a, b: (a + b) / 2, "sums floats inexact", weight=1),
)
# fmt: on
