"""`stack` and `cat` of a list whose length keeps changing, as an episode's does.

As one call, each length would be a piece to compile. A copy for each tensor is the same piece every time.
"""

from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from ... import sites
from ...graph import Form, Storage, Value
from ...record import results
from ...record.dispatch import call, decomposes
from ...record.tensor import LimberTensor, wrap
from ...runtime import pending
from ...runtime.plan import units
from ...torch_internals.operators import Op
from ...xla import BINDINGS

aten = torch.ops.aten


def _empty_result(op: Op, tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    """None where the call is to stay whole."""
    if len(tensors) < units.LONG_LIST or not units.changing_lists:
        return None
    site, forms = sites.here(), [x._form for x in tensors if type(x) is LimberTensor and x._scope is None]
    if not units.has_changing_list(site) or len(forms) < len(tensors):
        return None
    rule, names = BINDINGS[op]
    form = results.infer(rule, op, None, names, dict(zip(names, (forms, dim))), pending.current().tape)
    assert isinstance(form, Form)
    return wrap(form, Storage(Value(form.base, site)))


@decomposes(aten.stack.default)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
    if (result := _empty_result(aten.stack.default, tensors, dim)) is None:
        return NotImplemented
    for index, x in enumerate(tensors):
        call(aten.copy_.default, call(aten.select.int, result, dim, index), x)
    return result


@decomposes(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
    if (result := _empty_result(aten.cat.default, tensors, dim)) is None:
        return NotImplemented
    start = 0
    for x in filter(Tensor.numel, tensors):
        call(aten.copy_.default, call(aten.slice.Tensor, result, dim, start, start := start + x.shape[dim]), x)
    return result
