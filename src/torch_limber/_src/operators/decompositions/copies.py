"""The twins of the view operators: `*_copy` reads a view into new memory, and `*_scatter` writes one in a copy."""

from typing import Any

import torch

from ...graph import access
from ...record.dispatch import Kernel, call, decomposes
from ...record.tensor import LimberTensor, forms, wrap
from ...runtime import pending
from ...torch_internals import operators, tensors
from ...torch_internals.operators import Op
from ...torch_internals.symbolic import check

aten = torch.ops.aten
Tensor = torch.Tensor


def _copy_of(view: Kernel, op: Op) -> None:
    @decomposes(op)
    def copy(*args: Any, **kwargs: Any) -> Any:
        return tensors.tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), view(*args, **kwargs))


for _name in (
    *("alias", "as_strided", "diagonal", "expand", "permute", "select", "slice", "split", "split_with_sizes"),
    *("squeeze", "t", "transpose", "unbind", "unfold", "unsqueeze", "view_as_complex", "view_as_real"),
):
    for _op in operators.functional_overloads(getattr(aten, f"{_name}_copy")):
        _copy_of(getattr(aten, _name), _op)
_copy_of(Tensor.reshape, aten.view_copy.default)
_copy_of(Tensor.view, aten.view_copy.dtype)


@decomposes(aten.narrow_copy.default)
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    check(dim < x.dim(), RuntimeError, f"narrow_copy(): dimension {dim} is out of range for {x.dim()} dimensions")
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@decomposes(aten._lazy_clone.default)
def _with_its_storage(x: LimberTensor) -> Tensor:
    """A copy that keeps the strides and the offset, and whatever else is in the storage."""
    tape = pending.current().tape
    form, base = forms(x, tape)
    if access.covers(base, form):
        return x.clone()
    storage = call(aten.clone.default, wrap(base, x._storage, tape if base.symbolic else None))
    return wrap(form, storage._storage, tape if form.symbolic else None, alias_of=storage)


def _scatter_into(view: Kernel, op: Op) -> None:
    @decomposes(op)
    def scatter(x: LimberTensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        form = forms(x, pending.current().tape)[0]
        is_expanded = any(step == 0 and size != 1 for size, step in zip(form.sizes, form.layout.strides))
        copy = x.clone() if is_expanded else _with_its_storage(x)
        part = view(copy, *args, **kwargs)
        message = (
            f"expected src to have a size equal to the slice of self, got {list(src.shape)} for {list(part.shape)}"
        )
        check(part.dim() == src.dim(), RuntimeError, message)
        for have, want in zip(src.shape, part.shape):
            check(have == want, RuntimeError, message)
        part.copy_(src)
        return copy


_scatter_into(aten.as_strided.default, aten.as_strided_scatter.default)
_scatter_into(aten.diagonal.default, aten.diagonal_scatter.default)
_scatter_into(aten.select.int, aten.select_scatter.default)
_scatter_into(aten.slice.Tensor, aten.slice_scatter.default)
