"""Making sparse tensors, moving them, and changing their layout or the order of their axes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layout.shapes import wrap_dim
from ...record.dispatch import handles
from ...record.naming import is_ours
from ...torch_internals import sparse
from ...torch_internals.sparse import COO, CSC, CSR
from ...torch_internals.symbolic import check as require
from .entries import Entries, check, read_at, require_supported, with_values
from .table import assign, for_sparse

aten = torch.ops.aten
_FROM_PARTS = aten._sparse_coo_tensor_with_dims_and_tensors.default


@handles(_FROM_PARTS)
def _from_parts(
    sparse_dim: int, dense_dim: int, sizes: Sequence[int], indices: Tensor, values: Tensor, **options: Any
) -> Tensor:
    sizes = list(map(int, sizes))
    made = sparse.as_on_the_cpu(_FROM_PARTS, sparse_dim, dense_dim, sizes, indices, values, **options)
    if is_ours(made.device):
        check(indices, sizes)
    return made


@handles(aten._validate_compressed_sparse_indices.default)
def _validate(is_crow: bool, starts: Tensor, minor: Tensor, *sizes: int) -> None:
    """PyTorch calls this only when it is asked to check invariants, and then waits on CUDA too."""
    aten._validate_compressed_sparse_indices(is_crow, starts.cpu(), minor.cpu(), *sizes)


@for_sparse(aten._to_copy.default)
def _to_copy(
    x: Tensor,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    require(layout in (None, x.layout), RuntimeError, "to(options) doesn't support converting to a different layout")
    *structure, values = sparse.parts(x)
    values = values.to(device or x.device, dtype or x.dtype, copy=True)
    if values.device == x.device:
        return with_values(x, values)
    structure = [part.to(values.device, memory_format=torch.contiguous_format) for part in structure]
    if x.layout == COO and is_ours(values.device):
        check(structure[0], x.shape)
    return sparse.from_parts([*structure, values], x.shape, x.layout, x.layout == COO and x.is_coalesced())


@for_sparse(aten.clone.default)
def _clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    return _to_copy(x)


@for_sparse(aten.copy_.default, aten.copy_sparse_to_sparse_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    message = f"copy_() between {source.layout} and {target.layout} tensors is not implemented"
    require(target.layout == source.layout, RuntimeError, message)
    return assign(target, _to_copy(source, target.dtype, device=target.device))


@for_sparse(aten.zero_.default)
def _zero(x: Tensor) -> Tensor:
    indices, values, sizes, _ = Entries.of(x)
    return assign(x, Entries(indices[:, :0].clone(), values[:0].clone(), sizes, True).like(x))


@for_sparse(aten._to_dense.default)
def _to_dense(x: Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> Tensor:
    require(dtype is None, RuntimeError, "dtype argument is not supported by sparse_to_dense")
    return Entries.of(x).dense()


@for_sparse(aten._coalesce.default)
def _coalesce(x: Tensor) -> Tensor:
    return Entries.of(x).coalesced().tensor()


def _converted(x: Tensor, layout: torch.layout, rank: int) -> Tensor:
    """Of a dense tensor, those slices are kept that are not all zeros."""
    if sparse.is_sparse(x):
        entries = Entries.of(x)
        require(rank == entries.rank, RuntimeError, "conversion cannot change the number of sparse dimensions")
        index_dtype = torch.int64 if COO in (x.layout, layout) else sparse.parts(x)[0].dtype
        return entries._replace(values=entries.values.clone()).tensor(layout, index_dtype)
    require(min(x.dim(), 1) <= rank <= x.dim(), RuntimeError, f"{rank} of {x.dim()} dimensions cannot be sparse")
    is_kept = (x != 0).flatten(rank).any(-1) if rank < x.dim() else x != 0
    indices = is_kept.nonzero().T.contiguous()
    return Entries(indices, read_at(x, indices), tuple(map(int, x.shape)), True).tensor(layout)


@handles(aten._to_sparse.sparse_dim)
@for_sparse(aten._to_sparse.sparse_dim)
def _to_coo(x: Tensor, sparse_dim: int) -> Tensor:
    return _converted(x, COO, sparse_dim)


@handles(aten._to_sparse.default)
@for_sparse(aten._to_sparse.default)
def _to_sparse(
    x: Tensor, dense_dim: int | None = None, layout: torch.layout | None = None, blocksize: object = None
) -> Tensor:
    if blocksize is not None:
        raise NotImplementedError("limber has no blocked sparse tensors: use COO or CSR")
    require(dense_dim is None or not sparse.is_sparse(x), RuntimeError, "dense_dim is only for a dense tensor")
    rank = x.dim() - (x.dense_dim() if sparse.is_sparse(x) else dense_dim or 0)
    require(layout in (None, COO) or rank >= 2, RuntimeError, f"{layout} needs two sparse dimensions")
    return _converted(x, layout or COO, rank)


for _op, _layout in {aten._to_sparse_csr.default: CSR, aten._to_sparse_csc.default: CSC}.items():
    handles(_op)(for_sparse(_op)(functools.partial(_to_sparse, layout=_layout)))


@handles(aten._to_sparse_bsr.default, aten._to_sparse_bsc.default)
def _to_blocks(x: Tensor, blocksize: Sequence[int], dense_dim: int | None = None) -> Tensor:
    return _to_sparse(x, blocksize=blocksize)


@for_sparse(aten.permute.default)
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes, rank = [wrap_dim(dim, x.dim()) for dim in dims], x.sparse_dim()
    require(sorted(axes) == list(range(x.dim())), RuntimeError, f"{list(dims)} is no order of {x.dim()} dimensions")
    require(max(axes[:rank], default=-1) < rank, RuntimeError, "sparse and dense dimensions cannot change places")
    if x.layout == COO:
        return Entries.of(x).permuted(axes).tensor()
    if axes[2:] != sorted(axes[2:]):
        return NotImplemented
    layout = x.layout if axes[0] == 0 else {CSR: CSC, CSC: CSR}.get(x.layout, x.layout)
    return sparse.from_parts(require_supported(x), [x.shape[axis] for axis in axes], layout, True)


@for_sparse(aten.transpose.int)
def _transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = wrap_dim(dim0, x.dim()), wrap_dim(dim1, x.dim())
    x = _to_copy(x) if x.layout == COO else x  # as on the CPU, where only `permute` shares the values
    return _permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.dim())])


@for_sparse(aten.sparse_mask.default)
def _sparse_mask(x: Tensor, mask: Tensor, accumulate_matches: bool = False) -> Tensor:
    require(x.shape == mask.shape, RuntimeError, f"sparse_mask(): the sizes {x.shape} and {mask.shape} differ")
    if not sparse.is_sparse(mask):
        return NotImplemented
    wanted = Entries.of(mask)
    if not sparse.is_sparse(x):
        return with_values(mask, read_at(x, wanted.indices))
    require(x.sparse_dim() == wanted.rank, RuntimeError, "sparse_mask(): the numbers of sparse dimensions differ")
    return with_values(mask, wanted.found_in(Entries.of(x))[1])


@for_sparse(aten._sparse_mask_projection.default)
def _projection(x: Tensor, mask: Tensor, accumulate_matches: bool = False) -> Tensor:
    """The entries of `x`, with zeros where the mask has none; or each as often as the mask has it."""
    own, other = Entries.of(x), Entries.of(mask)
    matches = own.found_in(other._replace(values=torch.ones_like(other.keys())))[1]
    matches = (matches if accumulate_matches else matches > 0).view(-1, *[1] * x.dense_dim())
    return with_values(x, torch.where(matches != 0, own.values * matches, own.values.new_zeros(())).to(x.dtype))
