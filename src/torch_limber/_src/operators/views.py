"""View operators. Each makes a new form over the same storage, and records nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ..caches import Aging
from ..graph import Form, access, form_of
from ..layout import Layout, views
from ..record.dispatch import HANDLERS, Args, Handler, Kwargs
from ..record.signature import NEVER_LATE, Signature, TensorArgument, Token, parsed, plain, scan
from ..record.tensor import DynamicTensor, LimberTensor, view_of
from ..sizes import Demand, collecting
from ..threads import context
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op, Packet
from .resizing import change

aten = torch.ops.aten

#: Takes a view operator's arguments, with a form for the tensor.
_OfForm: TypeAlias = Callable[..., Form | list[Form]]
_OfLayout: TypeAlias = Callable[..., Layout | list[Layout]]


class _View(NamedTuple):
    forms: Form | list[Form]
    #: Whether it means something only on this tape.
    is_bound: bool
    demands: tuple[Demand, ...]


_views: Aging[Signature, _View] = Aging()


def _of_layout(function: _OfLayout) -> _OfForm:
    def of_form(x: Form, *args: Any, **kwargs: Any) -> Form | list[Form]:
        found = function(x.layout, *args, **kwargs)
        return list(map(x.with_layout, found)) if isinstance(found, list) else x.with_layout(found)

    return of_form


def _view_dtype(x: Form, dtype: torch.dtype) -> Form:
    if x.conj or x.neg:
        raise RuntimeError("view(dtype) is not supported for conjugate or negative views: resolve them first")
    return form_of(dtype, views.reinterpret(x.layout, x.dtype.itemsize, dtype.itemsize))


def _view_as_real(x: Form) -> Form:
    if not x.dtype.is_complex or x.conj:
        raise RuntimeError("view_as_real is only supported for complex tensors whose conjugation is resolved")
    return form_of(x.dtype.to_real(), views.view_as_real(x.layout), neg=x.neg)


def _view_as_complex(x: Form) -> Form:
    if x.dtype not in (torch.float16, torch.float32, torch.float64):
        raise RuntimeError(f"view_as_complex is only supported for half, float and double tensors, got {x.dtype}")
    return form_of(x.dtype.to_complex(), views.view_as_complex(x.layout), neg=x.neg)


def _is_dynamic(args: Args) -> bool:
    return any(isinstance(leaf, torch.SymInt) for leaf in tensors.tree_leaves(args))


def _work_out(function: _OfForm, tokens: Signature, keywords: tuple[str, ...]) -> _View:
    given: list[TensorArgument] = []
    arguments = [plain(parsed(token, given, iter(()))) for token in tokens]
    count = len(arguments) - len(keywords)
    with collecting() as demands:
        found = function(*arguments[:count], **dict(zip(keywords, arguments[count:])))
        if function is _as_strided and isinstance(found, Form):
            access.require_inside(given[0].base, found)
    is_symbolic = any(form.symbolic for form in (found if isinstance(found, list) else [found]))
    return _View(found, is_symbolic or bool(demands), tuple(demands))


def _viewer(op: Op, function: _OfForm) -> Handler:
    in_place = operators.is_mutable(op)

    def handler(args: Args, kwargs: Kwargs) -> LimberTensor | list[LimberTensor]:
        tape, x = context.pending.tape, args[0]
        tokens: list[Token] = [handler, keywords := tuple(kwargs)]
        scan((*args, *kwargs.values()) if kwargs else args, NEVER_LATE, tape, tokens, [], [])
        key = tuple(tokens)
        found, is_bound, demands = _views[key] or _views.keep(key, _work_out(function, key[2:], keywords))
        for demand in demands:
            tape.check(demand)
        scope = tape if is_bound or x._scope is not None or (tape.facts and _is_dynamic(args)) else None
        if isinstance(found, list):
            return [view_of(x, form, scope) for form in found]
        return change(x, found, x, scope) if in_place else view_of(x, found, scope)

    return handler


def _detach(args: Args, kwargs: Kwargs) -> LimberTensor:
    """Autograd saves tensors through this, so it must neither wait for a size nor raise an old error."""
    x = args[0]
    result = view_of(x, x._form, x._scope)
    if x._scope is not None:
        result._born = x._born
    if isinstance(x, DynamicTensor):
        result.__class__ = DynamicTensor
    return result


_as_strided = _of_layout(views.as_strided)
_FUNCTIONS: dict[Op, _OfForm] = {
    aten.view.dtype: _view_dtype,
    aten.view_as_real.default: _view_as_real,
    aten.view_as_complex.default: _view_as_complex,
    aten._conj.default: lambda x: form_of(x.dtype, x.layout, not x.conj, x.neg),
    aten._neg_view.default: lambda x: form_of(x.dtype, x.layout, x.conj, not x.neg),
    aten.as_strided.default: _as_strided,
    aten.as_strided_.default: _as_strided,
}
_OF_LAYOUTS: dict[_OfLayout, list[Op | Packet]] = {
    views.alias: [aten.alias, aten.lift_fresh],
    views.view: [aten.view.default, aten._unsafe_view.default],
    views.reshape_alias: [aten._reshape_alias],
    views.permute: [aten.permute],
    views.transpose: [aten.transpose.int, aten.transpose_],
    views.t: [aten.t, aten.t_],
    views.unsqueeze: [aten.unsqueeze, aten.unsqueeze_],
    views.squeeze: [getattr(op, name) for op in (aten.squeeze, aten.squeeze_) for name in ("default", "dim", "dims")],
    views.expand: [aten.expand],
    views.select: [aten.select.int],
    views.slice: [aten.slice.Tensor],
    views.split: [aten.split.Tensor, aten.unsafe_split.Tensor],
    views.split_with_sizes: [aten.split_with_sizes, aten.unsafe_split_with_sizes.default],
    views.unbind: [aten.unbind.int],
    views.diagonal: [aten.diagonal.default],
    views.unfold: [aten.unfold],
}
for _function, _ops in _OF_LAYOUTS.items():
    _FUNCTIONS.update(dict.fromkeys((o for op in _ops for o in operators.overloads(op)), _of_layout(_function)))

HANDLERS.update({op: _viewer(op, function) for op, function in _FUNCTIONS.items()})
HANDLERS[aten.detach.default] = _detach
