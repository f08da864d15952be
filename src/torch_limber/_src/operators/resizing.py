"""Operators that change a tensor's form or storage in place."""

from typing import Any

import torch

from .. import sites
from ..graph import Builder, Form, Storage, Tape, Value, access, dense_form
from ..layout import Layout
from ..layout.layout import extent, suggested_format
from ..layout.shapes import checked_dense
from ..runtime import stream
from ..sizes import Size, exact_quotient, maximum, node_of, provably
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


def set_length(storage: Storage, base: Form, nbytes: Size, tape: Tape, dtype: torch.dtype | None = None) -> None:
    """Makes a storage `nbytes` long. All its aliases keep what still fits. `dtype` is what it will be read as."""
    if nbytes == base.nbytes:
        return
    is_blank = base.numel == 0 or nbytes == 0 or storage.value.is_unwritten
    dtype = (dtype or base.dtype) if is_blank else base.dtype
    if (numel := exact_quotient(nbytes, dtype.itemsize)) is None:
        dtype, numel = torch.uint8, nbytes
    form = dense_form(dtype, [numel])
    if is_blank and not form.symbolic:
        return stream.current().write_from_host(storage, Value(form, sites.here()))
    builder = Builder([] if is_blank else [base])
    if is_blank:
        new = access.full(builder, dtype, form.sizes)
    else:
        new, _ = access.resized(builder, *access.reinterpreted(builder, builder.inputs[0], base, dtype), numel)
    inputs = [storage.value] * len(builder.inputs)
    tape.write(storage, tape.record(builder.finish("resize_", [(new, form)]), inputs, (), sites.here())[0])


def grow(storage: Storage, base: Form, view: Form, tape: Tape) -> None:
    """Makes a storage long enough for a view."""
    width = view.dtype.itemsize
    needed = view.layout.offset + view.numel if view.is_dense else maximum(extent(view.layout), 0)
    if view.numel != 0 and not provably(base.nbytes >= needed * width):
        have = exact_quotient(base.nbytes, width)
        nbytes = maximum(base.nbytes, needed * width) if have is None else maximum(have, needed) * width
        set_length(storage, base, nbytes, tape, view.dtype)


def resize(tensor: LimberTensor, layout: Layout, tape: Tape) -> LimberTensor:
    """Gives a tensor new sizes and strides at its old offset."""
    form, base = forms(tensor, tape)
    form = form.with_layout(Layout(layout.sizes, layout.strides, form.layout.offset))
    grow(tensor._storage, base, form, tape)
    return change(tensor, form, tensor, None)


def numbers_in(items: Any, tape: Tape) -> list[Size]:
    return [number_in(node, tape) if (node := node_of(item)) else item for item in items]


@handles(aten.resize_.default)
def _resize(x: LimberTensor, size: Any, memory_format: torch.memory_format | None = None) -> LimberTensor:
    tape = stream.current().tape
    sizes = tuple(numbers_in(size, tape))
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
