"""Products of a sparse matrix and a dense one, and a product of dense ones at a sparse matrix's indices."""

import torch
from torch import Tensor

from ...record.recorder import apply
from ...torch_internals import sparse
from ...torch_internals.symbolic import check
from ...xla.rules import entries as rules
from .entries import Entries, read_at, with_values
from .table import for_sparse

aten = torch.ops.aten


def _require_factors(a: Tensor, b: Tensor) -> None:
    message = f"mat1 and mat2 shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})"
    check(a.dim() == b.dim() == 2, RuntimeError, message)
    check(a.shape[1] == b.shape[0], RuntimeError, message)
    check(
        a.dtype == b.dtype, RuntimeError, f"expected both matrices to have one dtype, but got {a.dtype} and {b.dtype}"
    )


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


@for_sparse(aten.mm.default)
def _mm(a: Tensor, b: Tensor) -> Tensor:
    _require_factors(a, b)
    if sparse.is_sparse(a) == sparse.is_sparse(b):
        return NotImplemented
    entries, dense, inner = (Entries.of(a), b, 1) if sparse.is_sparse(a) else (Entries.of(b), a.T, 0)
    check(entries.rank == 2, RuntimeError, "a product needs a matrix whose dimensions are both sparse")
    product = apply(rules.entries_times, entries.indices, entries.values, dense, entries.sizes[1 - inner], inner)
    return product if sparse.is_sparse(a) else product.T.contiguous()


@for_sparse(aten.mv.default)
def _mv(a: Tensor, b: Tensor) -> Tensor:
    return NotImplemented if sparse.is_sparse(b) else _mm(a, b[:, None])[:, 0]


def _plus_scaled(x: Tensor, product: Tensor, beta: complex, alpha: complex) -> Tensor:
    """A beta of 0 hides even a NaN."""
    x, product = x.expand(product.shape), product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(x, alpha=beta)


@for_sparse(aten.addmm.default, aten.addmv.default)
def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: complex = 1, alpha: complex = 1) -> Tensor:
    if sparse.is_sparse(x) or sparse.is_sparse(a) == sparse.is_sparse(b):
        return NotImplemented
    return _plus_scaled(x, _mv(a, b) if b.dim() == 1 else _mm(a, b), beta, alpha)


@for_sparse(aten.sparse_sampled_addmm.default)
def _sampled_addmm(x: Tensor, a: Tensor, b: Tensor, beta: complex = 1, alpha: complex = 1) -> Tensor:
    if x.layout != sparse.CSR or sparse.is_among([a, b]) or a.dim() > 2:
        return NotImplemented
    _require_factors(a, b)
    check(x.shape == (a.shape[0], b.shape[1]) and x.dtype == a.dtype, RuntimeError, "the input must match the product")
    indices, values, _, _ = Entries.of(x)
    product = (_wide(read_at(a, indices[:1])) * read_at(b.T, indices[1:])).sum(1).to(x.dtype)
    return with_values(x, _plus_scaled(values, product, beta, alpha))
