"""Operators that change a tensor's form or storage in place."""

from collections.abc import Sequence

import torch

from ..graph import Form, Storage, Tape, form_of
from ..layout import Layout
from ..layout.layout import extent, suggested_format
from ..layout.shapes import checked_dense
from ..record.dispatch import call, handles
from ..record.false_history import end_history
from ..record.scopes import number_in
from ..record.storages import set_length
from ..record.tensor import LimberTensor, forms, reform, wrap
from ..runtime import pending
from ..sizes import Size, exact_quotient, maximum, node_of, provably
from . import deterministic

aten = torch.ops.aten


def change(tensor: LimberTensor, form: Form, source: LimberTensor, scope: Tape | None) -> LimberTensor:
    """Gives a tensor another form or storage, in a way that a late error takes back."""
    if scope is None and form.symbolic:
        scope = pending.current().tape
    before = call(aten.detach.default, tensor)

    def undo() -> None:
        reform(tensor, before._form, before, before._scope)
        tensor._born = before._born
        end_history(tensor)

    reform(tensor, form, source, scope)
    pending.current().on_failure(undo, before._storage)
    return tensor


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


def numbers_in(items: Sequence[int], tape: Tape) -> list[Size]:
    return [number_in(node, tape) if (node := node_of(item)) else item for item in items]  # type: ignore[misc]


@handles(aten.resize_.default)
def _resize(x: LimberTensor, size: Sequence[int], memory_format: torch.memory_format | None = None) -> LimberTensor:
    tape = pending.current().tape
    sizes = tuple(numbers_in(size, tape))
    form, before = forms(x, tape)
    if memory_format is None and sizes == form.sizes:
        return x
    resize(x, checked_dense(sizes, memory_format), tape)
    if deterministic.fills_memory():
        start, end = (base.nbytes // form.dtype.itemsize for base in (before, forms(x, tape)[1]))
        if end != start:
            gained = form_of(form.dtype, Layout([end - start], [1], start))
            deterministic.filled(wrap(gained, x._storage, tape if gained.symbolic else None))
    return x


@handles(aten.resize_as_.default)
def _resize_as(
    x: LimberTensor, template: torch.Tensor, memory_format: torch.memory_format | None = None
) -> LimberTensor:
    if memory_format == torch.preserve_format:
        memory_format = suggested_format(Layout.of(template))
    return _resize(x, template.shape, memory_format)
