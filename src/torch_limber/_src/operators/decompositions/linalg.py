"""Linear algebra in terms of the factorisations. As on the CPU, a matrix that LAPACK would write is column-major."""

import torch

from ...record.dispatch import call, decomposes
from ...record.recorder import apply
from ...replay import standalone
from ...replay.calls import composite
from ...runtime import pending
from ...torch_internals import operators
from ...torch_internals.operators import Op
from ...torch_internals.symbolic import check
from ...xla.rules import linalg
from ..cpu_forms import laid_out

aten = torch.ops.aten
Tensor = torch.Tensor
_FAILURES = {
    "inv": "A diagonal element is zero, the inversion could not be completed because the input matrix is singular.",
    "cholesky": "The factorization could not be completed because the input is not positive-definite.",
    "lu_factor": "A pivot is zero, and using it on lu_solve would result in a division by zero.",
    "solve": "The solver failed because the input matrix is singular.",
    "lstsq": "The least squares solution could not be computed because the input matrix does not have full rank.",
}
_NOT_FINITE = "The algorithm failed to converge because the input matrix contained non-finite values."


def _column_major(x: Tensor) -> Tensor:
    rank = x.dim()
    return laid_out(x, [rank - 2, rank - 1, *reversed(range(rank - 2))])


def _check_matrices(name: str, a: Tensor, *others: Tensor, square: bool = True) -> None:
    check(a.dim() >= 2, RuntimeError, f"{name}: The input tensor A must have at least 2 dimensions.")
    if a.dtype.itemsize < 4 or not (a.is_floating_point() or a.is_complex()):
        raise RuntimeError(f"{name}: Expected a float, double or complex tensor as input. Got {a.dtype}")
    for other in others:
        check(other.dtype == a.dtype, RuntimeError, f"{name}: Expected one dtype, got {a.dtype} and {other.dtype}")
    if square:
        message = f"{name}: A must be batches of square matrices, but they are {a.shape[-2]} by {a.shape[-1]} matrices"
        check(a.shape[-2] == a.shape[-1], RuntimeError, message)


def _identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _raise_if(flags: Tensor, message: str, kind: type[Exception] = torch.linalg.LinAlgError) -> None:
    """Waits for the device and raises at the call, as PyTorch documents, so that `except` works and takes nothing back.

    A function for `to_jax` has no call to raise at, and gets a check like any other.
    """
    has_failed = flags.any()
    if standalone.current():
        return apply(linalg.ensure_success, has_failed, kind, message)
    pending.current().cut(f"{message.partition(':')[0]} waits to see whether it has failed")
    if has_failed:
        raise kind(message)


@decomposes(aten._linalg_check_errors.default)
def check_errors(info: Tensor, api_name: str, *, is_matrix: bool = True) -> None:
    reason = next((text for word, text in _FAILURES.items() if word in api_name), "The algorithm failed.")
    _raise_if(info, f"{api_name}: {reason}", RuntimeError if "lu_factor" in api_name else torch.linalg.LinAlgError)


@decomposes(aten._linalg_svd.default)
def svd(a: Tensor, *args: bool | str, **kwargs: bool | str | None) -> tuple[Tensor, ...]:
    _check_matrices("linalg.svd", a, square=False)
    _raise_if(a.isnan(), f"linalg.svd: {_NOT_FINITE}")
    return NotImplemented


@decomposes(aten._linalg_eigh.default)
def eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, ...]:
    """LAPACK reads one triangle, and has a formula for a side of 1 or 2, which cannot fail."""
    _check_matrices("linalg.eigh", a)
    if int(a.shape[-1]) > 2:
        _raise_if(~(a.tril() if UPLO.upper() == "L" else a.triu()).isfinite(), f"linalg.eigh: {_NOT_FINITE}")
    return NotImplemented


@decomposes(aten.linalg_eig.default, aten._linalg_eigvals.default)
def eig(a: Tensor) -> tuple[Tensor, ...]:
    if a.dtype == torch.float16:  # which gets as far as the CPU's kernel
        raise NotImplementedError("linalg.eig is not implemented for torch.float16")
    _check_matrices("linalg.eig", a)
    _raise_if(~a.isfinite(), "torch.linalg.eig: input tensor should not contain infs or NaNs.", RuntimeError)
    return NotImplemented


def _checked_on_request(op: Op) -> None:
    @decomposes(op)
    def factorise(a: Tensor, **kwargs: bool) -> tuple[Tensor, ...]:
        if not kwargs.pop("check_errors", False):
            return NotImplemented
        found = call(op, a, **kwargs)
        check_errors(found[-1], operators.base_name(op).replace("_", ".", 1))
        return found


_checked_on_request(aten.linalg_cholesky_ex.default)
_checked_on_request(aten.linalg_lu_factor_ex.default)


if hasattr(aten, "cholesky"):  # until torch 2.14

    @decomposes(aten.cholesky.default)
    def cholesky(a: Tensor, upper: bool = False) -> Tensor:
        return torch.linalg.cholesky_ex(a, upper=upper, check_errors=True).L


def _hermitian(vectors: Tensor, values: Tensor) -> Tensor:
    """The matrix with these eigenvectors and eigenvalues, exactly Hermitian."""
    product = (vectors * values.unsqueeze(-2)) @ vectors.mH
    return ((product + product.mH) / 2).contiguous()


def _require_wide_floats(name: str, a: Tensor) -> None:
    if a.dtype.itemsize < 4 or not (a.is_floating_point() or a.is_complex()):
        raise NotImplementedError(f"{name}: Expected a float, double or complex tensor as input. Got {a.dtype}")


if hasattr(aten, "linalg_polar"):  # only in newer releases

    @decomposes(aten.linalg_polar.default)
    def polar(a: Tensor) -> tuple[Tensor, Tensor]:
        _require_wide_floats("linalg.polar", a)
        _check_matrices("linalg.polar", a, square=False)
        check(a.shape[-2] >= a.shape[-1], RuntimeError, "linalg.polar: A must have at least as many rows as columns")
        u, values, vh = torch.linalg.svd(a, full_matrices=False)
        return (u @ vh).contiguous(), _hermitian(vh.mH, values)


if hasattr(aten, "linalg_matrix_sqrth"):

    @decomposes(aten.linalg_matrix_sqrth.default)
    def matrix_sqrth(a: Tensor) -> Tensor:
        _require_wide_floats("linalg.matrix_sqrth", a)
        _check_matrices("linalg.matrix_sqrth", a)
        values, vectors = torch.linalg.eigh(a)
        return _hermitian(vectors, values.clamp_min(0).sqrt())


@decomposes(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    halfway = torch.linalg.solve_triangular(lower, b, upper=False)
    return _column_major(torch.linalg.solve_triangular(lower.mH, halfway, upper=True))


@decomposes(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _check_matrices("cholesky_inverse", factor)
    check_errors(factor.diagonal(0, -2, -1) == 0, "cholesky_inverse")
    return cholesky_solve(_identity_like(factor), factor, upper)


@decomposes(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return _column_major(x), _column_major(a.expand(*x.shape[:-2], -1, -1))


@decomposes(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    return torch.lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2])


def _is_vector(b: Tensor, a: Tensor) -> bool:
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


@decomposes(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, **options: bool) -> tuple[Tensor, ...]:
    _check_matrices("linalg.solve", a, b)
    is_vector = _is_vector(b, a)
    check(left or not is_vector, RuntimeError, "linalg.solve: B cannot be a vector when left=False")
    factors, pivots, info = torch.linalg.lu_factor_ex(a)
    x = torch.linalg.lu_solve(factors, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    if options.get("check_errors"):
        check_errors(info, "torch.linalg.solve_ex")
    return x.squeeze(-1) if is_vector else x, factors, pivots, info


@decomposes(aten.linalg_inv_ex.default)
def inv(a: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
    _check_matrices("linalg.inv", a)
    factors, pivots, info = torch.linalg.lu_factor_ex(a)
    if options.get("check_errors"):
        check_errors(info, "linalg.inv_ex")
    return torch.linalg.lu_solve(factors, pivots, _identity_like(a)), info


def _for_determinant(name: str, a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sign of the permutation, the diagonal, and the factors that PyTorch's derivative expects."""
    _check_matrices(name, a)
    factors, pivots, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    swaps = (pivots != torch.arange(1, pivots.shape[-1] + 1, device=a.device)).sum(-1)
    return 1 - swaps % 2 * 2, factors.diagonal(0, -2, -1), factors, pivots


@decomposes(aten._linalg_det.default)
def det(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, factors, pivots = _for_determinant("linalg.det", a)
    return diagonal.prod(-1) * sign, factors, pivots


@decomposes(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, factors, pivots = _for_determinant("linalg.slogdet", a)
    return diagonal.sgn().prod(-1) * sign, diagonal.abs().log().sum(-1), factors, pivots


@composite(*filter(operators.is_mutable, operators.overloads(aten.linalg_matrix_rank)))
def matrix_rank_into(*args: Tensor | float, out: Tensor, **kwargs: Tensor | float | None) -> Tensor:
    """For a tensor subclass, PyTorch's own forgets to write to `out`."""
    return torch.add(aten.linalg_matrix_rank(*args, **kwargs), 0, out=out)


def _fitted_by_qr(a: Tensor, b: Tensor, is_tall: bool) -> Tensor:
    """The driver `gels`, which no scaling of the columns disturbs. It needs full rank, or a matrix of zeros."""
    q, r = torch.linalg.qr(a if is_tall else a.mH)
    is_zero = ~a.flatten(-2).any(-1)[..., None, None]
    r = torch.where(is_zero, _identity_like(r), r)
    check_errors(r.diagonal(0, -2, -1) == 0, "torch.linalg.lstsq")
    if is_tall:
        return torch.where(is_zero, 0, torch.linalg.solve_triangular(r, q.mH @ b, upper=True))
    return torch.where(is_zero, 0, q @ torch.linalg.solve_triangular(r.mH, b, upper=False))


@decomposes(aten.linalg_lstsq.default)
def lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> tuple[Tensor, ...]:
    """The drivers that find the rank all give one solution, here by singular values. They differ in what else."""
    _check_matrices("torch.linalg.lstsq", a, b, square=False)
    driver = (driver or "gelsy").lower()
    check(driver in ("gels", "gelsy", "gelsd", "gelss"), RuntimeError, f"torch.linalg.lstsq: unknown driver {driver}")
    check(a.dim() - b.dim() in (0, 1), RuntimeError, "torch.linalg.lstsq: B must have A's dimensions, or one fewer")
    is_vector = _is_vector(b, a)
    b = b.unsqueeze(-1) if is_vector else b
    *_, rows, columns = map(int, (*b.shape, *a.shape))  # PyTorch's derivative takes plain sizes only
    check(b.shape[-2] == rows, RuntimeError, "torch.linalg.lstsq: input.size(-2) should match other.size(-2)")

    nothing = a.real.new_empty(0)
    if driver == "gels":
        x, rank, values = _fitted_by_qr(a, b, rows >= columns), nothing.long(), nothing
    else:
        u, values, vh = torch.linalg.svd(a, full_matrices=False)
        epsilon = torch.finfo(a.dtype).eps
        rcond = epsilon * max(rows, columns) if rcond is None else rcond
        kept = values > (epsilon if rcond < 0 else rcond) * values[..., :1]
        x = vh.mH @ (torch.where(kept, values.reciprocal(), 0).unsqueeze(-1) * (u.mH @ b))
        rank = kept.sum(-1).expand(x.shape[:-2]).contiguous()

    has_residuals = rows > columns and driver != "gelsy" and (driver == "gels" or bool((rank == columns).all()))
    residuals = (a @ x - b).abs().square().sum(-2) if has_residuals else nothing.clone()
    # LAPACK writes the solution over B, which leaves it B's rows as a gap.
    x = _column_major(torch.constant_pad_nd(x, (0, 0, 0, max(rows - columns, 0)))).narrow(-2, 0, columns)
    return (
        x.squeeze(-1) if is_vector else x,
        residuals,
        rank,
        values.expand(*rank.shape, -1).contiguous() if driver in ("gelsd", "gelss") else nothing,
    )
