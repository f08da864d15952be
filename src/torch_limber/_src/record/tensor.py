"""The tensor class: a form over a storage.

Its methods here are those that PyTorch never dispatches. Below the class come the functions that make a tensor, change
one in place and read one.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex, cast

import numpy as np
import torch
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from .. import sites
from ..graph import Form, Storage, Tape, access, form_of
from ..layout.layout import Layout, preserved
from ..runtime import pending, report
from ..sizes import to_torch
from ..torch_internals import tensors
from ..torch_internals.storages import hide_memory, reduced
from ..xla import backend
from ..xla.dtypes import NOT_IN_NUMPY
from . import attributes, sizes_as_ints, storages
from .dispatch import Args, Kernel, Kwargs, run
from .inner_results import Hook, InnerResult
from .naming import device
from .scopes import base_form, known
from .transfer import form_of_host, over, snapshot, storage_bytes

aten = torch.ops.aten

_SMALL = range(1, 1 << 12)
_STRIDED, _make_wrapper, _is_inferring = torch.strided, tensors.make_wrapper, torch.is_inference_mode_enabled


class LimberTensor(torch.Tensor):
    _form: Form
    _storage: Storage
    #: The tape whose symbols the form uses, or whose checks on sizes had to pass for this view to exist.
    _scope: Tape | None = None
    #: How many calls `_scope` had when this tensor was made.
    _born = 0

    __dict__ = attributes.of_the_user
    __torch_function__ = tensors.no_torch_function  # type: ignore[assignment]

    #: `replay/calls.py` sets this, and the methods that stand for operators.
    __torch_dispatch__: Any

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> LimberTensor:
        """Libraries copy a parameter with `type(parameter)(data, requires_grad)`. All else comes from `wrap`."""
        return cast(LimberTensor, Parameter(data, requires_grad))

    def as_subclass(self, cls: type) -> torch.Tensor:  # type: ignore[override]
        with tensors.without_subclass_function():
            return become(aten.alias(self), cls)

    # Gradients

    def register_hook(self, hook: Hook) -> RemovableHandle:
        return inner.register_hook(hook) if (inner := InnerResult.of(self)) else torch.Tensor.register_hook(self, hook)

    def retain_grad(self) -> None:
        return inner.retain_grad(self) if (inner := InnerResult.of(self)) else torch.Tensor.retain_grad(self)

    # Values

    def tolist(self) -> Any:
        return peek(self).resolve_conj().resolve_neg().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() to copy it first."
            )
        return download(self).numpy()

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise BufferError("a limber tensor has no memory to share through DLPack. Use Tensor.cpu() to copy it first.")

    __dlpack_device__ = __dlpack__

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        with tensors.without_torch_function():
            text = tensors.describe(self, download(self), host_class(self).__name__)
        return f"Parameter containing:\n{text}" if host_class(self) is Parameter else text

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    # Memory

    def untyped_storage(self) -> storages.DeviceStorage:
        return storages.of(self, self._storage, wrap)

    def data_ptr(self) -> int:
        if self._form.numel == 0:
            return 0
        return self.untyped_storage()._address + int(self.storage_offset()) * self.element_size()

    const_data_ptr = data_ptr

    # Copies. What pickle gets is what a CPU tensor would have given it.

    def __getstate__(self) -> dict[str, Any]:
        """What the user has set on a tensor."""
        return dict(vars(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        with tensors.without_subclass_function():
            return reduced(self, host_class(self), self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        with tensors.without_subclass_function():
            if not self.is_leaf:
                raise RuntimeError(
                    "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol"
                )
            if host_class(self) is Parameter:  # which, on the CPU too, shares with nothing and keeps no gradient
                return Parameter(self.detach().clone(), self.requires_grad)
            storage = copy.deepcopy(self.untyped_storage(), memo)

            def over_the_copy(_args: Args, _kwargs: Kwargs) -> LimberTensor:
                tape = pending.current().tape
                return wrap(forms(self, tape)[0], storage._storage, tape if self._scope else None, storage._handle())

            twin = run(over_the_copy, (), {}).resolve_conj().resolve_neg()
            new = memo[id(self)] = become(twin.requires_grad_(self.requires_grad), type(self))
            new.grad = copy.deepcopy(self.grad, memo)
        vars(new).update(copy.deepcopy(LimberTensor.__getstate__(self), memo))
        return new


def _handing_out_sizes(method: Kernel) -> Kernel:
    def handing_out(self: LimberTensor, *args: Any, **kwargs: Any) -> Any:
        with tensors.without_torch_function():
            answer = method(self, *args, **kwargs)
        return sizes_as_ints.handed_out(answer, self._scope, sys._getframe(1))

    return handing_out


class DynamicTensor(LimberTensor):
    """A tensor that PyTorch knows by symbolic sizes. Only these pay for a `__torch_function__`."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Kernel, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return sizes_as_ints.call_with_dynamic(func, args, kwargs)

    shape = property(_handing_out_sizes(torch.Tensor.shape.__get__))  # type: ignore[attr-defined]
    size = _handing_out_sizes(torch.Tensor.size)
    numel = nelement = _handing_out_sizes(torch.Tensor.numel)
    stride = _handing_out_sizes(torch.Tensor.stride)
    storage_offset = _handing_out_sizes(torch.Tensor.storage_offset)

    def _make_static(self) -> None:
        """Turns into a static tensor, in place, running what is pending if that is needed."""
        with pending.lock:
            if self._scope is not None:
                self._scope.runner.await_sizes(self._scope)
            reform(self, settled_form(self), self, None)


_PLAIN = {LimberTensor, DynamicTensor}

# Making a tensor, and changing one in place


def wrap(form: Form, storage: Storage, tape: Tape | None = None, alias_of: torch.Tensor | None = None) -> LimberTensor:
    """A new tensor. A symbolic form needs the tape that its symbols belong to."""
    if form.symbolic:
        assert tape is not None
        tensor = _make_wrapper(*tape.memo.get(form) or tape.memo.setdefault(form, _dynamic_arguments(form, tape)))
    else:
        tensor = _make_wrapper(*form.description or _static_arguments(form))
    if alias_of is not None:
        tensors.share_storage(tensor, alias_of)
    if form.is_signed:
        tensors.set_signs(tensor, form.conj, form.neg)
    tensor._form, tensor._storage = form, storage
    if tape is not None:
        tensor._scope, tensor._born = tape, len(tape.calls)
    return tensor


def view_of(x: LimberTensor, form: Form, tape: Tape | None) -> LimberTensor:
    """A new tensor over the storage of `x`. It is an inference tensor only if that is."""
    if type(x) is LimberTensor and _is_inferring() == x.is_inference():
        return wrap(form, x._storage, tape, x)
    with tensors.without_subclass_function():
        if _is_inferring() == (is_inference := x.is_inference()):
            return wrap(form, x._storage, tape, x)
        with tensors.inference_mode(is_inference):
            return wrap(form, x._storage, tape, x)


def _static_arguments(form: Form) -> Args:
    """PyTorch is quicker to work out a fresh tensor's strides than to parse them."""
    layout = form.layout
    is_fresh = form.numel != 0 and layout == Layout.dense(layout.sizes)
    strides, offset = (None, None) if is_fresh else (layout.strides, layout.offset)
    form.description = LimberTensor, layout.sizes, strides, offset, None, form.dtype, _STRIDED, device()
    return form.description


def _dynamic_arguments(form: Form, tape: Tape) -> Args:
    layout, memo = form.layout, tape.memo
    faces = [
        n if type(n) is int else memo[n] if n in memo else memo.setdefault(n, to_torch(n, tape))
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
    tensor._form, tensor._storage = source._form, source._storage
    tensor._scope, tensor._born = source._scope, source._born
    if type(tensor) in (LimberTensor, DynamicTensor):
        tensor.__class__ = DynamicTensor if isinstance(source, DynamicTensor) else LimberTensor


def upload(source: torch.Tensor, dtype: torch.dtype | None = None) -> LimberTensor:
    form = form_of(dtype or source.dtype, preserved(form_of_host(source).layout))
    return wrap(form, Storage(snapshot(source, form)))


# Subclasses. On this device a tensor's class has to derive from ours.


class _Subclassed(LimberTensor):
    """Gives a subclass back PyTorch's habit of handing itself on to the results of operators."""

    _host_class: type

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Kernel, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return vars(torch.Tensor)["__torch_function__"].__func__(cls._host_class, func, (), args, kwargs)


@functools.cache
def _on_device(kind: type) -> type:
    names = {"_host_class": kind, "__module__": kind.__module__, "cls_to_become": LimberTensor}  # that is for lazy ones
    return type(kind)(kind.__name__, (kind, _Subclassed), names | {"__dict__": attributes.of_the_user})


def host_class(tensor: torch.Tensor) -> type:
    """The class that a tensor would have on the CPU."""
    if not isinstance(tensor, LimberTensor):
        return type(tensor)
    return getattr(tensor, "_host_class", Parameter if isinstance(tensor, Parameter) else torch.Tensor)


def become(tensor: torch.Tensor, kind: type, is_parameter: bool = False) -> torch.Tensor:
    """Gives a tensor the class `kind`, or what stands for it on this device."""
    kind = getattr(kind, "_host_class", kind)
    attributes.real_dict(tensor).pop("_is_param", None)
    if is_parameter and not issubclass(kind, Parameter):
        attributes.real_dict(tensor)["_is_param"] = True
    if not isinstance(tensor, LimberTensor):
        tensor.__class__ = kind
        return tensor
    if issubclass(kind, Parameter):
        tensor._is_param = True
    if kind not in (torch.Tensor, Parameter, LimberTensor, DynamicTensor):
        if isinstance(tensor, DynamicTensor):
            tensor._make_static()
        tensor.__class__ = _on_device(kind)
    elif not isinstance(tensor, DynamicTensor):
        tensor.__class__ = LimberTensor
    return tensor


def _make_subclass(kind: type, data: LimberTensor, require_grad: bool = False, **_: Any) -> torch.Tensor:
    with tensors.without_subclass_function():
        return become(data.detach().requires_grad_(require_grad), kind)


# Reading a tensor


def forms(tensor: LimberTensor, tape: Tape) -> tuple[Form, Form]:
    """A tensor's form and its storage's, in the words of `tape`: what other tapes have to find out is waited for."""
    form, scope = tensor._form, tensor._scope
    if scope is not None and scope is not tape:
        scope.runner.await_sizes(scope)
        form = settled_form(tensor)
    base = base_form(tensor._storage, tape)
    return known(form, tape), base


def settled_form(tensor: LimberTensor) -> Form:
    """The form of a tensor whose scope has run, in plain ints."""
    scope = tensor._scope
    if scope is not None:
        if scope.failure is not None and tensor._born > scope.failed_at:
            raise scope.failure.again()
        tensor._form, tensor._scope = known(tensor._form, scope), None
    return tensor._form


def final_form(tensor: LimberTensor, reason: str) -> Form:
    """A tensor's form once everything that it depends on has run."""
    with pending.lock:
        base = pending.finished(tensor._storage, reason).form
        if tensor._scope is not None:
            tensor._scope.runner.finish(tensor._scope, reason)
        form = settled_form(tensor)
        access.check_inside(base, form)
        return form


def peek(tensor: LimberTensor, reason: str = "a value was read") -> torch.Tensor:
    """A CPU tensor with the same form and values. It may share memory with the device: never write to it."""
    with pending.lock, tensors.without_torch_dispatch(), tensors.without_torch_function():
        form = final_form(tensor, reason)
        report.value_read(sites.here())
        return over(storage_bytes(tensor._storage, reason, form), form)


def item(tensor: LimberTensor) -> complex:
    """The element of a tensor that has one. A loop reads its loss through this, which so skips making a CPU tensor."""
    form, value = final_form(tensor, "a value was read"), tensor._storage.value
    base = value.form
    is_plain = form.dtype is base.dtype and not form.is_signed and base.is_contiguous
    if value.data is None or not (form is base or (is_plain and base.numel in _SMALL)):
        return peek(tensor).item()
    report.value_read(site := sites.here())
    return backend.fetch(value, site).item(form.layout.offset)


def download(tensor: LimberTensor) -> torch.Tensor:
    """A copy on the CPU. One of a whole, small tensor, as a loop's result is, needs no view of the storage first."""
    with pending.lock, tensors.without_torch_dispatch(), tensors.without_torch_function():
        form, value = final_form(tensor, "a value was read"), tensor._storage.value
        is_plain = form is value.form and value.data is not None and form.dtype not in NOT_IN_NUMPY
        if not (is_plain and form.numel in _SMALL and form.is_contiguous):
            return peek(tensor).resolve_conj().resolve_neg().clone()
        report.value_read(site := sites.here())
        host = torch.tensor(backend.fetch(value, site), device="cpu")
        return host if host.stride() == form.layout.strides else host.as_strided_(host.shape, form.layout.strides)


hide_memory(LimberTensor)
tensors.extend_subclassing(LimberTensor, _make_subclass)
tensors.skip_dispatch_rules(_PLAIN)
tensors.trace_as_plain(_PLAIN)
tensors.prefer_foreach([LimberTensor, DynamicTensor])
