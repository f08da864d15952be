"""Operators that change a tensor's form or storage in place."""

from typing import Any

import torch

from .. import sites
from ..graph import Builder, Form, Storage, Tape, Value, access, dense_form
from ..layout import Layout
from ..layout.layout import extent, suggested_format
from ..layout.shapes import checked_dense
from ..runtime import stream
from ..sizes import Size, maximum, node_of, provably
from .dispatch import call, handles
from .tensor import LimberTensor, forms, number_in, reform, wrap

aten = torch.ops.aten


def change(tensor: LimberTensor, form: Form, source: LimberTensor, scope: Tape | None) -> LimberTensor:
    """Gives a tensor another form or storage, in a way that a late error takes back."""
    if scope is None and form.symbolic:
        scope = stream.current().tape
    before = call(aten.detach.default, tensor)

    def undo() -> None:
        reform(tensor, before._form, before, before._scope)
        tensor._born = before._born

    reform(tensor, form, source, scope)
    stream.current().on_failure(undo)
    return tensor


def grow(storage: Storage, base: Form, nbytes: Size, dtype: torch.dtype, tape: Tape) -> None:
    """Makes a storage at least `nbytes` long. It keeps its contents, and so all its aliases keep theirs."""
    if provably(base.nbytes >= nbytes):
        return
    builder = Builder([] if base.numel == 0 else [base])
    if base.numel == 0:
        grown = dense_form(dtype, [(nbytes + dtype.itemsize - 1) // dtype.itemsize])
        output = access.full(builder, dtype, grown.sizes), grown
    else:
        numel = maximum(base.numel, (nbytes + base.dtype.itemsize - 1) // base.dtype.itemsize)
        output = access.resized(builder, builder.inputs[0], base, numel)
    inputs = [storage.value] * len(builder.inputs)
    tape.write(storage, tape.record(builder.finish("resize_", [output]), inputs, (), sites.here())[0])


def _needed(layout: Layout, dtype: torch.dtype) -> Size:
    if 0 in layout.sizes:
        return 0
    if layout.is_non_overlapping_and_dense():
        return (layout.offset + layout.numel) * dtype.itemsize
    return maximum(extent(layout), 0) * dtype.itemsize


def resize(tensor: LimberTensor, layout: Layout, tape: Tape) -> LimberTensor:
    """Gives a tensor new sizes and strides at its old offset."""
    form, base = forms(tensor, tape)
    layout = Layout(layout.sizes, layout.strides, form.layout.offset)
    grow(tensor._storage, base, _needed(layout, form.dtype), form.dtype, tape)
    return change(tensor, form.with_layout(layout), tensor, None)


def _numbers(items: Any, tape: Tape) -> list[Size]:
    return [number_in(node, tape) if (node := node_of(item)) else item for item in items]


@handles(aten.resize_.default)
def _resize(x: LimberTensor, size: Any, memory_format: torch.memory_format | None = None) -> LimberTensor:
    tape = stream.current().tape
    sizes = tuple(_numbers(size, tape))
    if memory_format is None and sizes == forms(x, tape)[0].sizes:
        return x
    return resize(x, checked_dense(sizes, memory_format), tape)


@handles(aten.resize_as_.default)
def _resize_as(x: LimberTensor, template: torch.Tensor, memory_format: Any = None) -> LimberTensor:
    if memory_format == torch.preserve_format:
        memory_format = suggested_format(Layout.of(template))
    return _resize(x, template.shape, memory_format)


@handles(aten.set_.default)
def _set_empty(x: LimberTensor) -> LimberTensor:
    form = dense_form(x.dtype, [0])
    return change(x, form, wrap(form, Storage(Value(form, sites.here()))), None)


@handles(aten.set_.source_Tensor)
def _set_tensor(x: LimberTensor, source: torch.Tensor) -> LimberTensor:
    if not (isinstance(x, LimberTensor) and isinstance(source, LimberTensor)) or x.dtype != source.dtype:
        raise RuntimeError(
            f"set_() cannot give a {x.dtype} tensor on {x.device} a {source.dtype} one on {source.device}"
        )
    return change(x, forms(source, stream.current().tape)[0], source, source._scope)
