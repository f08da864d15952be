"""Sums and the softmax of a sparse tensor, and their gradients."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...layout.shapes import wrap_dim, wrap_dims
from ...torch_internals import sparse
from ...torch_internals.sparse import COO
from .entries import Entries, read_at, summed, with_values
from .table import for_sparse

aten = torch.ops.aten


@for_sparse(aten.sum.default)
def _total(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return Entries.of(x).values.sum(dtype=dtype)


def _without(entries: Entries, axes: Sequence[int], keepdim: bool = False) -> Entries:
    """The entries as they would be if those axes were summed, with all that then coincide still apart."""
    indices, values, sizes, is_coalesced = entries
    rows = [row * (axis not in axes) for axis, row in enumerate(indices) if keepdim or axis not in axes]
    if dense := [axis - entries.rank + 1 for axis in axes if axis >= entries.rank]:
        values = values.sum(dense, keepdim).to(values.dtype)
    sizes = tuple([1 if axis in axes else size for axis, size in enumerate(sizes) if keepdim or axis not in axes])
    return Entries(torch.stack(rows) if rows else indices[:0], values, sizes, is_coalesced and len(dense) == len(axes))


@for_sparse(aten._sparse_sum.dim)
def _sparse_sum(x: Tensor, dim: Sequence[int]) -> Tensor:
    """Dense if no sparse axis is left."""
    rest = _without(Entries.of(x), wrap_dims(dim, x.dim()) if dim else [])
    return rest.coalesced().tensor() if rest.rank else rest.dense()


@for_sparse(aten.sum.dim_IntList)
def _sum(x: Tensor, dim: Sequence[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    if x.layout != COO and not keepdim:
        return NotImplemented
    entries = Entries.of(x)
    entries = entries._replace(values=entries.values.to(dtype or entries.values[:0].sum().dtype, copy=True))
    return _without(entries, wrap_dims(dim, x.dim()) if x.dim() else [], keepdim).coalesced().like(x)


@for_sparse(aten._sparse_sum_backward.default)
def _sum_backward(grad: Tensor, x: Tensor, dim: Sequence[int]) -> Tensor:
    own, axes = Entries.of(x := x.coalesce()), wrap_dims(dim, x.dim()) if dim else []
    rest = _without(own, axes)
    values = rest.found_in(Entries.of(grad))[1] if sparse.is_sparse(grad) else read_at(grad, rest.indices)
    for axis in sorted(axis for axis in axes if axis >= own.rank):
        values = values.unsqueeze(axis - own.rank + 1)
    return with_values(x, values.expand_as(own.values).contiguous())


class _Pools:
    """The entries that lie on one line along an axis. A softmax leaves out the elements that have no entry."""

    def __init__(self, entries: Entries, dim: int) -> None:
        self._axis = wrap_dim(dim, len(entries.sizes)) - entries.rank + 1
        if self._axis <= 0:
            self._places, count = _without(entries, [self._axis + entries.rank - 1]).groups()
            self._sizes = count, *entries.values.shape[1:]

    def sums(self, x: Tensor) -> Tensor:
        if self._axis > 0:
            return x.sum(self._axis, keepdim=True)
        return read_at(summed(self._places, x, self._sizes), self._places)

    def log_softmax(self, x: Tensor) -> Tensor:
        if self._axis > 0:
            return x.log_softmax(self._axis)
        places = self._places.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
        shifted = x - read_at(x.new_full(self._sizes, -math.inf).scatter_reduce(0, places, x, "amax"), self._places)
        return shifted - self.sums(shifted.exp()).log()


@for_sparse(aten._sparse_log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if x.layout != COO or not x.is_floating_point():
        return NotImplemented
    entries = Entries.of(x).coalesced()
    return entries._replace(values=_Pools(entries, dim).log_softmax(entries.values)).tensor()


@for_sparse(aten._sparse_softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    logs = _log_softmax(x, dim, half_to_float)
    return logs if logs is NotImplemented else with_values(logs, sparse.parts(logs)[-1].exp())


def _at_the_result(grad: Tensor, result: Tensor, dim: int) -> tuple[Tensor, Tensor, _Pools]:
    own = Entries.of(result)
    return own.found_in(Entries.of(grad))[1], own.values, _Pools(own, dim)


@for_sparse(aten._sparse_softmax_backward_data.default)
def _softmax_backward(grad: Tensor, result: Tensor, dim: int, _: Tensor) -> Tensor:
    slopes, weights, pools = _at_the_result(grad, result, dim)
    return with_values(result, weights * (slopes - pools.sums(weights * slopes)))


@for_sparse(aten._sparse_log_softmax_backward_data.default)
def _log_softmax_backward(grad: Tensor, result: Tensor, dim: int, _: Tensor) -> Tensor:
    slopes, logs, pools = _at_the_result(grad, result, dim)
    return with_values(result, slopes - logs.exp() * pools.sums(slopes))
