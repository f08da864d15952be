"""`tensor.data = other`, and through it `Module.to`, which so keeps tied weights, hooks, attributes and optimizers."""

from typing import Any

import torch

from ..runtime import stream
from ..torch_internals import tensors
from .dispatch import composite
from .subclasses import become, host_class
from .tensor import STATE, DynamicTensor, LimberTensor, adopt


def _crosses(old: torch.Tensor, new: Any) -> bool:
    """Whether one of the two is ours, and the other an ordinary tensor of another device."""
    if isinstance(old, LimberTensor):
        return tensors.is_ordinary(new) and not new.is_meta
    return isinstance(new, LimberTensor) and tensors.is_ordinary(old)


def _move(old: Any, new: torch.Tensor) -> None:
    """Makes the Python object `old` stand for the data of `new`, which is on another device."""
    with stream.lock, tensors.without_torch_function():
        if not old.is_leaf:
            raise RuntimeError("only a leaf tensor's data can move to another device: detach it first")
        kind, grad = host_class(old), old.grad
        stand_in = new.detach().requires_grad_(old.requires_grad)
        tensors.swap_impl(old, stand_in)
        one, other = ({name: vars(t).pop(name) for name in STATE if name in vars(t)} for t in (old, stand_in))
        vars(old).update(other)
        vars(stand_in).update(one)
        old.__class__, stand_in.__class__ = type(stand_in), LimberTensor if one else torch.Tensor
        become(old, kind)
        if grad is not None and grad.shape == old.shape:
            old.grad = grad.to(old.device, old.dtype)


@composite(torch.ops.aten._has_compatible_shallow_copy_type.default)
def _can_assign(old: torch.Tensor, new: torch.Tensor) -> Any:
    """`Module.to` asks this, and if the answer is no it replaces the parameter with another object."""
    return isinstance(old, torch.nn.Parameter) if _crosses(old, new) else NotImplemented


def _assign(old: torch.Tensor, new: torch.Tensor) -> None:
    if _crosses(old, new):
        return _move(old, new)
    if not isinstance(old, LimberTensor):
        return tensors.set_data(old, new)
    with stream.lock, tensors.without_subclass_function():
        before = old.detach()
        _rebind(old, new)
        stream.current().on_failure(lambda: _rebind(old, before))


def _rebind(old: LimberTensor, new: Any) -> None:
    with tensors.without_subclass_function():
        tensors.set_data(old, new)
    adopt(old, new)


tensors.on_data_assigned([LimberTensor, DynamicTensor, torch.nn.Parameter], _assign)
