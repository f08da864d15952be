"""Operators that lay a tensor over another storage, and those with which C++ asks about one."""

from collections.abc import Sequence

import torch

from .. import sites
from ..graph import Storage, Value, dense_form, form_of
from ..layout import Layout, views
from ..record.dispatch import handles
from ..record.storages import DeviceStorage
from ..record.tensor import LimberTensor, forms, wrap
from ..replay.calls import composite
from ..runtime import pending
from ..threads import context
from ..torch_internals import tensors
from .resizing import change, grow, numbers_in

aten = torch.ops.aten


@handles(aten.set_.default)
def _set_empty(x: LimberTensor) -> LimberTensor:
    form = dense_form(x.dtype, [0])
    return change(x, x._form.with_layout(form.layout), wrap(form, Storage(Value(form, sites.here()))), None)


@handles(aten.set_.source_Tensor)
def _set_tensor(x: LimberTensor, source: torch.Tensor) -> LimberTensor:
    if not (isinstance(x, LimberTensor) and isinstance(source, LimberTensor)) or x.dtype != source.dtype:
        raise RuntimeError(
            f"set_() cannot give a {x.dtype} tensor on {x.device} a {source.dtype} one on {source.device}"
        )
    layout = forms(source, pending.current().tape)[0].layout
    return change(x, x._form.with_layout(layout), source, source._scope)


@handles(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
def _set_storage(
    x: torch.Tensor,
    source: torch.UntypedStorage,
    offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> torch.Tensor:
    if context.is_scripted:
        raise RuntimeError("TorchScript cannot reach a limber storage: move a module to the CPU for torch.jit.save")
    if not (isinstance(x, LimberTensor) and isinstance(source, DeviceStorage)):
        raise RuntimeError(f"a tensor on {x.device} cannot be set to a storage on {source.device}")
    tape = pending.current().tape
    sizes = [source._base().nbytes // x.dtype.itemsize] if size is None else numbers_in(size, tape)
    strides = numbers_in(stride, tape) or Layout.dense([abs(n) if type(n) is int else n for n in sizes]).strides
    layout = views.as_strided(Layout((), ()), sizes, strides, *numbers_in([offset], tape))
    form = form_of(x.dtype, layout, x._form.conj, x._form.neg)
    source._retype(form)
    grow(source._storage, source._base(), form, tape)
    return change(x, form, source._handle(), None)  # type: ignore[arg-type]


@composite(aten.set_.source_Tensor_storage_offset)
def _set_to_storage_of(
    x: torch.Tensor, source: torch.Tensor, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    if not source.is_contiguous():
        raise RuntimeError("passed in tensor to be used as storage must be contiguous")
    return x.set_(source.untyped_storage(), offset + source.storage_offset(), size, stride)


@handles(aten.is_set_to)
def _is_set_to(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (isinstance(a, LimberTensor) and isinstance(b, LimberTensor)):
        return False
    return a._storage is b._storage and Layout.of(a) == Layout.of(b)


@handles(aten.size.default)
def _sizes_for_cpp(x: LimberTensor) -> list[int]:
    with tensors.without_torch_function():
        return [int(size) for size in x.shape]


@handles(aten.stride.default)
def _strides_for_cpp(x: LimberTensor) -> list[int]:
    with tensors.without_torch_function():
        return [int(stride) for stride in x.stride()]
