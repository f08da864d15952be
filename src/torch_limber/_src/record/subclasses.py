"""Parameters and other subclasses of Tensor. On this device a tensor's class has to derive from ours."""

import functools
from typing import Any

import torch

from ..torch_internals import tensors
from .tensor import STATE, DynamicTensor, LimberTensor, make_static

Parameter = torch.nn.Parameter


class _Subclassed(LimberTensor):
    """Gives a subclass back PyTorch's habit of handing itself on to the results of operators."""

    _host_class: type

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return vars(torch.Tensor)["__torch_function__"].__func__(cls._host_class, func, (), args, kwargs)


@functools.cache
def _on_device(kind: type) -> type:
    names = {"_host_class": kind, "__module__": kind.__module__, "cls_to_become": LimberTensor}  # that is for lazy ones
    return type(kind)(kind.__name__, (kind, _Subclassed), names)


def host_class(tensor: torch.Tensor) -> type:
    """The class that a tensor would have on the CPU."""
    if not isinstance(tensor, LimberTensor):
        return type(tensor)
    return getattr(tensor, "_host_class", Parameter if isinstance(tensor, Parameter) else torch.Tensor)


def become(tensor: torch.Tensor, kind: type) -> torch.Tensor:
    """Gives a tensor the class `kind`, or what stands for it on this device."""
    kind = getattr(kind, "_host_class", kind)
    vars(tensor).pop("_is_param", None)
    if STATE[0] not in vars(tensor):
        tensor.__class__ = kind
        return tensor
    if issubclass(kind, Parameter):
        tensor._is_param = True
    if kind not in (torch.Tensor, Parameter, LimberTensor, DynamicTensor):
        if isinstance(tensor, DynamicTensor):
            make_static(tensor, "a dynamic tensor was given a subclass")
        tensor.__class__ = _on_device(kind)
    elif not isinstance(tensor, DynamicTensor):
        tensor.__class__ = LimberTensor
    return tensor


def _make_subclass(kind: type, data: LimberTensor, require_grad: bool = False, **_: Any) -> torch.Tensor:
    with tensors.without_subclass_function():
        return become(data.detach().requires_grad_(require_grad), kind)


def _as_subclass(self: LimberTensor, cls: type) -> torch.Tensor:
    with tensors.without_subclass_function():
        return become(torch.ops.aten.alias(self), cls)


def _new(cls: type, data: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    """Libraries copy a parameter with `type(parameter)(data, requires_grad)`."""
    return Parameter(data, requires_grad)


LimberTensor.as_subclass = _as_subclass  # type: ignore[method-assign, assignment]
LimberTensor.__new__ = _new  # type: ignore[method-assign, assignment]
tensors.extend_subclassing(LimberTensor, _make_subclass)
