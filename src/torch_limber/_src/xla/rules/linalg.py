"""Factorisations and solvers.

Most take padding on every axis: a matrix bordered with zeros, or with the identity, has the same factors in its corner.
Eigenvectors and singular vectors do not keep to their corner, so for those the matrix's axes are exact.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ...graph import Form
from ...layout.shapes import Shape, broadcast, require_same
from ...sizes import minimum, require, require_equal
from ..checks import ensure
from ..dtypes import cast, widened
from ..padded import Integer, Padded, refit
from ..rule import Array, aten, rule

_CUBIC = 32
_NOTHING = (0,)


def require_square(a: Form) -> None:
    rows, columns = a.sizes[-2:]
    require_equal(rows, columns, f"A must be batches of square matrices, but they are {rows} by {columns} matrices")


def _square_sizes(a: Form) -> Shape:
    require_square(a)
    return a.sizes


def _diagonal_sizes(a: Form) -> Shape:
    return (*a.sizes[:-2], minimum(*a.sizes[-2:]))


def _adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def _bordered(a: Padded) -> Array:
    """The identity in place of all padding, which keeps a matrix regular."""
    mask = a.mask()
    return a.array if mask is None else jnp.where(mask, a.array, cast(a.positions(-1) == a.positions(-2), a.dtype))


def _corner(a: Array, *lengths: int) -> Array:
    return refit(a, (*a.shape[: a.ndim - len(lengths)], *lengths))


def _first(flags: Array) -> Array:
    """LAPACK's `info`: the first position that is set, counted from 1, or 0."""
    return jnp.where(flags.any(-1), flags.argmax(-1) + 1, 0)


@rule(forms=lambda: [], weight=0)
def ensure_success(has_failed: Array, kind: type[Exception], message: str) -> None:
    ensure(~has_failed, kind, message)


def _until_a_bad_minor(a: Array, has_failed: Array) -> tuple[Array, Array]:
    """What LAPACK leaves of a matrix that is not positive definite, and its `info`.

    XLA says only that a factorisation failed. Where it did is found by elimination, which runs only then.
    """
    columns = lax.broadcasted_iota(jnp.int64, a.shape, a.ndim - 1)

    def eliminate(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, factor, info = state
        column = rest[..., :, i, None]
        pivot = column[..., i, None, :].real
        is_finished = (pivot > 0) | (columns.mT == i)
        is_written = (columns == i) & (info == 0)[..., None, None] & is_finished
        factor = jnp.where(is_written, jnp.where(pivot > 0, column / jnp.sqrt(pivot), column), factor)
        info = jnp.where((info == 0) & ~(pivot[..., 0, 0] > 0), i + 1, info)
        return rest - column * _adjoint(column) / pivot, factor, info

    start = jnp.tril(a) + _adjoint(jnp.tril(a, -1)), a, jnp.zeros(a.shape[:-2], jnp.int64)
    _, factor, info = lax.fori_loop(0, cast(has_failed.any(), jnp.int64) * a.shape[-1], eliminate, start)
    return jnp.tril(factor), info


@rule(
    aten.linalg_cholesky_ex.default,
    sizes=lambda a: [_square_sizes(a), a.sizes[:-2]],
    unused=["check_errors"],
    weight=_CUBIC,
)
def cholesky(a: Padded, upper: bool) -> tuple[Array, Array]:
    matrix = _adjoint(_bordered(a)) if upper else _bordered(a)
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    has_failed = jnp.isnan(factor).any((-2, -1))
    begun, minor = _until_a_bad_minor(matrix, has_failed)
    factor = jnp.where(has_failed[..., None, None], begun, factor)
    info = jnp.where(has_failed, jnp.where(minor > 0, minor, a.sizes[-1]), 0)
    return _adjoint(factor) if upper else factor, info


@rule(
    aten.linalg_lu_factor_ex.default,
    sizes=lambda a: [a.sizes, _diagonal_sizes(a), a.sizes[:-2]],
    unused=["pivot", "check_errors"],
    weight=_CUBIC,
)
def lu_factor(a: Padded) -> tuple[Array, Array, Array]:
    factors, pivots, _ = lax.linalg.lu(a.filled(0))
    zeros = a.where_real(factors == 0, False, along=(-2, -1))
    return factors, pivots + 1, _first(jnp.diagonal(zeros, 0, -2, -1))


def _permutation(pivots: Padded, rows: Integer, capacity: int) -> Array:
    """Row `i` of the factorised matrix is row `permutation[i]` of the original."""
    fits = (pivots.array >= 1) & (pivots.array <= rows)
    ensure(fits, RuntimeError, "pivots must be between 1 and the number of rows, as lu_factor gives them", over=pivots)
    swaps = jnp.where(pivots.where_real(fits, False), pivots.array - 1, cast(pivots.positions(-1), pivots.dtype))
    return lax.linalg.lu_pivots_to_permutation(swaps[..., :capacity], capacity)


def _unpacked_sizes(lu: Form, pivots: Form, unpack_data: bool, unpack_pivots: bool) -> list[Shape]:
    *batch, rows, columns = lu.sizes
    if unpack_pivots:
        require_same(pivots.sizes, _diagonal_sizes(lu), f"lu_unpack: pivots {pivots} do not belong to factors {lu}")
    inner = minimum(rows, columns)
    factors = [(*batch, rows, inner), (*batch, inner, columns)] if unpack_data else [_NOTHING] * 2
    return [(*batch, rows, rows) if unpack_pivots else _NOTHING, *factors]


@rule(aten.lu_unpack.default, sizes=_unpacked_sizes, sample=1)
def lu_unpack(lu: Padded, pivots: Padded, unpack_data: bool, unpack_pivots: bool) -> Sequence[ArrayLike]:
    rows, columns = lu.positions(-2), lu.positions(-1)
    order = _permutation(pivots, lu.sizes[-2], lu.capacities[-2])[..., None, :] == rows if unpack_pivots else 0
    lower = jnp.where(rows > columns, lu.array, cast(rows == columns, lu.dtype))
    return [order, lower, jnp.triu(lu.array)] if unpack_data else [order, 0, 0]


def _solution_sizes(a: Form, b: Form, left: bool) -> Shape:
    require_square(a)
    message = f"Incompatible shapes of A and B for the equation {'AX' if left else 'XA'} = B ({a} and {b})"
    require_equal(a.sizes[-1], b.sizes[-2 if left else -1], message)
    return (*broadcast(a.sizes[:-2], b.sizes[:-2]), *b.sizes[-2:])


def _one_batch(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return [jnp.broadcast_to(matrix, (*batch, *matrix.shape[-2:])) for matrix in matrices]


def _substitute(a: Array, b: Array, lower: bool, unit: bool, left: bool = True) -> Array:
    return lax.linalg.triangular_solve(*_one_batch(a, b), left_side=left, lower=lower, unit_diagonal=unit)


@rule(aten.linalg_solve_triangular.default, sizes=_solution_sizes, sample=1, weight=_CUBIC)
def solve_triangular(a: Padded, b: Padded, upper: bool, left: bool, unitriangular: bool) -> Array:
    return _substitute(_bordered(a), b.filled(0), not upper, unitriangular, left)


def _lu_solution_sizes(a: Form, pivots: Form, b: Form, left: bool) -> Shape:
    sizes = _solution_sizes(a, b, left)
    require_same(pivots.sizes, a.sizes[:-1], f"linalg.lu_solve: pivots {pivots} do not belong to factors {a}")
    return sizes


@rule(aten.linalg_lu_solve.default, sizes=_lu_solution_sizes, sample=1, weight=_CUBIC)
def lu_solve(a: Padded, pivots: Padded, b: Padded, left: bool, adjoint: bool) -> Array:
    order = _permutation(pivots, a.sizes[-1], a.capacities[-1])[..., None]
    lu, order, x = _one_batch(_bordered(a), order, b.filled(0) if left else _adjoint(b.filled(0)))
    if adjoint == left:
        x = _substitute(_adjoint(lu), _substitute(_adjoint(lu), x, lower=True, unit=False), lower=False, unit=True)
        x = jnp.take_along_axis(x, jnp.argsort(order, -2), -2)
    else:
        x = _substitute(lu, jnp.take_along_axis(x, order, -2), lower=True, unit=True)
        x = _substitute(lu, x, lower=False, unit=False)
    return x if left else _adjoint(x)


@rule(aten.geqrf.default, sizes=lambda a: [a.sizes, _diagonal_sizes(a)], weight=_CUBIC)
def geqrf(a: Padded) -> tuple[Array, Array]:
    reflectors, tau = jnp.linalg.qr(a.filled(0), mode="raw")
    return reflectors.mT, tau


def _qr_sizes(a: Form, mode: str) -> list[Shape]:
    *batch, rows, columns = a.sizes
    inner = rows if mode == "complete" else minimum(rows, columns)
    return [_NOTHING if mode == "r" else (*batch, rows, inner), (*batch, inner, columns)]


@rule(aten.linalg_qr.default, sizes=_qr_sizes, weight=_CUBIC)
def qr(a: Padded, mode: str) -> tuple[ArrayLike, Array]:
    q, r = lax.linalg.qr(a.filled(0), full_matrices=mode == "complete")
    return 0 if mode == "r" else q, r


def _reflections(a: Padded, tau: Padded, columns: int) -> Array:
    """The first columns of the product of the reflectors in `a`."""
    taus = tau.filled(0)[..., :columns]
    return lax.linalg.householder_product(_corner(a.filled(0), a.capacities[-2], columns), taus)


def _reflector_sizes(a: Form, tau: Form) -> Shape:
    require(a.sizes[-2] >= a.sizes[-1], f"householder_product: {a} must have no more columns than rows")
    require(a.sizes[-1] >= tau.sizes[-1], f"householder_product: {tau} must be no longer than {a} is wide")
    require_same(a.sizes[:-2], tau.sizes[:-1], f"{a} and {tau} must have the same batch dimensions")
    return a.sizes


@rule(aten.linalg_householder_product.default, sizes=_reflector_sizes, weight=_CUBIC)
def householder_product(a: Padded, tau: Padded) -> Array:
    return _reflections(a, tau, min(a.capacities[-2:]))


def _reflected_sizes(a: Form, tau: Form, other: Form, left: bool) -> Shape:
    require_equal(other.sizes[-2 if left else -1], a.sizes[-2], f"ormqr: {other} does not fit the reflectors {a}")
    require_same(tau.sizes, _diagonal_sizes(a), f"ormqr: {tau} does not fit the reflectors {a}")
    require_same(a.sizes[:-2], other.sizes[:-2], f"ormqr: {a} and {other} must have the same batch dimensions")
    return other.sizes


@rule(aten.ormqr.default, sizes=_reflected_sizes, weight=_CUBIC)
def ormqr(a: Padded, tau: Padded, other: Padded, left: bool, transpose: bool) -> Array:
    q = _reflections(a, tau, a.capacities[-2])
    q = _adjoint(q) if transpose else q
    return q @ other.filled(0) if left else other.filled(0) @ q


def _exact_matrix() -> dict[str, Sequence[int]]:
    return {"a": (-2, -1)}


def _eigen_sizes(a: Form, compute_v: bool = True) -> list[Shape]:
    return [_square_sizes(a)[:-1], a.sizes if compute_v else _NOTHING]


@rule(aten._linalg_eigh.default, sizes=_eigen_sizes, exact=_exact_matrix, weight=4 * _CUBIC)
def eigh(a: Padded, UPLO: str, compute_v: bool) -> tuple[Array, ArrayLike]:
    vectors, values = lax.linalg.eigh(a.filled(0), lower=UPLO.upper() == "L", symmetrize_input=False)
    return values, vectors if compute_v else 0


def _eig(a: Padded, with_vectors: bool) -> list[Array]:
    matrix = jnp.where(jnp.isfinite(a.array), a.filled(0), 0)  # LAPACK may never return from an infinity
    return lax.linalg.eig(matrix, compute_left_eigenvectors=False, compute_right_eigenvectors=with_vectors)


@rule(aten.linalg_eig.default, sizes=_eigen_sizes, exact=_exact_matrix, weight=4 * _CUBIC)
def eig(a: Padded) -> list[Array]:
    return _eig(a, with_vectors=True)


@rule(aten._linalg_eigvals.default, sizes=lambda a: _eigen_sizes(a)[0], exact=_exact_matrix, weight=4 * _CUBIC)
def eigvals(a: Padded) -> list[Array]:
    return _eig(a, with_vectors=False)


def _svd_sizes(a: Form, full_matrices: bool, compute_uv: bool) -> list[Shape]:
    *batch, rows, columns = a.sizes
    left, right = (rows, columns) if full_matrices else [minimum(rows, columns)] * 2
    u, vh = ((*batch, rows, left), (*batch, right, columns)) if compute_uv else [_NOTHING] * 2
    return [u, _diagonal_sizes(a), vh]


@rule(
    aten._linalg_svd.default,
    sizes=_svd_sizes,
    exact=_exact_matrix,
    unused=["driver"],
    weight=4 * _CUBIC,
)
def svd(a: Padded, full_matrices: bool, compute_uv: bool) -> Sequence[ArrayLike]:
    matrix = a.filled(0)
    is_finite = jnp.isfinite(matrix).all((-2, -1), keepdims=True)  # LAPACK may never return from an infinity
    found: Any = lax.linalg.svd(jnp.where(is_finite, matrix, 0), full_matrices=full_matrices, compute_uv=compute_uv)
    u, values, vh = (jnp.where(is_finite, found[0], jnp.nan), *found[1:]) if compute_uv else (0, found, 0)
    return u, jnp.where(is_finite[..., 0], values, jnp.nan), vh


@rule(aten.linalg_matrix_exp.default, sizes=_square_sizes, weight=4 * _CUBIC)
def matrix_exp(a: Padded) -> Array:
    """Halves each matrix until Taylor's series is exact to rounding, and squares the sum as often."""
    matrix = a.astype(widened(a.dtype)).filled(0)
    norm = abs(matrix).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = jnp.where(jnp.isfinite(norm), jnp.ceil(jnp.log2(jnp.maximum(norm, 1))), 0)
    small, identity = matrix * jnp.exp2(-halvings), jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    terms = 18 if norm.dtype == jnp.float64 else 11
    start = jnp.broadcast_to(identity, matrix.shape)
    series = lax.fori_loop(0, terms, lambda i, total: identity + small @ total / cast(terms - i, norm.dtype), start)
    most = cast(halvings.max(), jnp.int64)
    return lax.fori_loop(0, most, lambda i, power: jnp.where(i < halvings, power @ power, power), series)
