"""The tensor class: a form over a storage."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from ..graph import Form, Storage, Tape
from ..graph.form import form_of
from ..layout import Layout
from ..runtime import stream
from ..sizes import SizeNode, face
from ..torch_internals import tensors

NAME = "limber"
_STRIDED, _make_wrapper = torch.strided, tensors.make_wrapper


class LimberTensor(torch.Tensor):
    """Other modules of the frontend give this class its `__torch_dispatch__` and its other methods."""

    _form: Form
    _storage: Storage
    #: The tape whose symbols the form uses, or whose checks on sizes had to pass for this view to exist.
    _scope: Tape | None = None
    #: How many calls `_scope` had when this tensor was made.
    _born = 0

    __torch_function__ = tensors.no_torch_function  # type: ignore[assignment]


class DynamicTensor(LimberTensor):
    """A tensor that PyTorch knows by symbolic sizes. Only these pay for a `__torch_function__`."""


#: The attributes that say which tensor this is. All others are the user's.
STATE = ("_form", "_storage", "_scope", "_born")


@functools.cache
def device() -> torch.device:
    return torch.device(NAME, 0)


def is_ours(place: Any) -> bool:
    """Whether a `device=` argument names this device. An index that it does not have is an error."""
    place = torch.device(place)
    # Under torchrun a script names its one device by its local rank.
    if place.type == NAME and place.index and place.index != int(os.environ.get("LOCAL_RANK", 0)):
        raise RuntimeError(f"there is no device {place}: a process has one limber device, so start one for each")
    return place.type == NAME


def wrap(form: Form, storage: Storage, tape: Tape | None = None, alias_of: torch.Tensor | None = None) -> LimberTensor:
    """A new tensor. A symbolic form needs the tape that its symbols belong to."""
    if form.symbolic:
        assert tape is not None
        tensor = _make_wrapper(*tape.memo.get(form) or tape.memo.setdefault(form, _dynamic_arguments(form, tape)))
    else:
        layout = form.layout
        tensor = _make_wrapper(
            LimberTensor, layout.sizes, layout.strides, layout.offset, None, form.dtype, _STRIDED, device()
        )
    if alias_of is not None:
        tensors.share_storage(tensor, alias_of)
    if form.conj or form.neg:
        tensors.set_signs(tensor, form.conj, form.neg)
    tensor._form, tensor._storage = form, storage
    if tape is not None:
        tensor._scope, tensor._born = tape, len(tape.calls)
    return tensor


def _dynamic_arguments(form: Form, tape: Tape) -> tuple[Any, ...]:
    layout, memo = form.layout, tape.memo
    faces = [
        n if type(n) is int else memo[n] if n in memo else memo.setdefault(n, face(n, tape))
        for n in (*layout.sizes, *layout.strides, layout.offset)
    ]
    described = faces[: form.ndim], faces[form.ndim : -1], faces[-1], None, form.dtype, _STRIDED, device()
    # The last is the storage's size. Left out, PyTorch would work it out symbolically for each tensor.
    return DynamicTensor, *described, False, False, None, False, False, None, 0


def reform(tensor: LimberTensor, form: Form, source: LimberTensor, tape: Tape | None) -> None:
    """Gives a tensor another form, over the storage of `source`, in place."""
    with tensors.inference_mode(tensor.is_inference()), tensors.without_torch_function():
        new = wrap(form, source._storage, tape, alias_of=source)
        tensors.set_data(tensor, new)
    adopt(tensor, new)


def adopt(tensor: LimberTensor, source: LimberTensor) -> None:
    """The Python half of making `tensor` an alias of `source`."""
    tensor._form, tensor._storage, tensor._scope, tensor._born = (getattr(source, name) for name in STATE)
    if type(tensor) in (LimberTensor, DynamicTensor):
        tensor.__class__ = DynamicTensor if isinstance(source, DynamicTensor) else LimberTensor


def forms(tensor: LimberTensor, tape: Tape) -> tuple[Form, Form]:
    """A tensor's form and its storage's, in the words of `tape`: what other tapes have to find out is waited for."""
    form, scope = tensor._form, tensor._scope
    if scope is not None and scope is not tape:
        scope.runner.finish(scope, "a size from an earlier cut was used")
        form = settled_form(tensor)
    value = tensor._storage.value
    if value.form.symbolic and value.tape is not tape:
        if value.tape is not None:
            value.tape.runner.finish(value.tape, "a size from an earlier cut was used")
        value = tensor._storage.value
        if value.error is not None:
            raise value.error.again()
    return _known(form, tape), _known(value.form, tape)


def _known(form: Form, tape: Tape) -> Form:
    if not (form.symbolic and tape.facts):
        return form
    return tape.memo.get((form,)) or tape.memo.setdefault((form,), form.substituted(tape.facts))


def settled_form(tensor: LimberTensor) -> Form:
    """The form of a tensor whose scope has run, in plain ints."""
    scope = tensor._scope
    if scope is not None:
        if scope.failure is not None and tensor._born > scope.failed_at:
            raise scope.failure.again()
        tensor._form, tensor._scope = _known(tensor._form, scope), None
    return tensor._form


def number_in(node: SizeNode, tape: Tape) -> Any:
    """A symbolic number in the words of `tape`."""
    scope = node.scope
    if scope is not None and scope is not tape:
        assert isinstance(scope, Tape)
        scope.runner.finish(scope, "a size from an earlier cut was used")
        return node.read()
    return node.expr if scope else node.read()


def form_of_host(tensor: torch.Tensor) -> Form:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise NotImplementedError(f"limber does not support {kind} tensors: make it dense, or keep it on the CPU")
    return form_of(tensor.dtype, Layout.of(tensor))


def make_static(tensor: LimberTensor, reason: str) -> None:
    """Turns a dynamic tensor into a static one, in place, running what is pending if that is needed."""
    with stream.lock:
        if tensor._scope is not None:
            tensor._scope.runner.finish(tensor._scope, reason)
        reform(tensor, settled_form(tensor), tensor, None)
