"""`tensor.data = other`, and through it `Module.to`, which so keeps tied weights, hooks, attributes and optimizers."""

import functools
from typing import Any

import torch

from ..runtime import stream
from ..torch_internals import tensors
from .dispatch import composite
from .tensor import STATE, DynamicTensor, LimberTensor, adopt


def _crosses(old: torch.Tensor, new: Any) -> bool:
    is_plain = type(new) in (torch.Tensor, torch.nn.Parameter) and not new.is_meta
    return isinstance(new, LimberTensor) != isinstance(old, LimberTensor) and (
        isinstance(new, LimberTensor) or is_plain
    )


@functools.cache
def _on_device(kind: type) -> type:
    """The class that an instance of a user's subclass has while it is on this device."""
    return type(kind.__name__, (LimberTensor, kind), {"_host_class": kind})


def _move(old: Any, new: torch.Tensor) -> None:
    """Makes the Python object `old` stand for the data of `new`, which is on another device."""
    if not old.is_leaf:
        raise RuntimeError("only a leaf tensor's data can move to another device: detach it first")
    is_parameter, grad = isinstance(old, torch.nn.Parameter), old.grad
    stand_in = new.detach().requires_grad_(old.requires_grad)
    state = {name: stand_in.__dict__.pop(name) for name in STATE if name in stand_in.__dict__}
    stand_in.__dict__.update({name: old.__dict__.pop(name) for name in STATE if name in old.__dict__})
    if isinstance(new, LimberTensor):
        kind = type(stand_in) if type(old) is torch.nn.Parameter else _on_device(type(old))
        state["_is_param"] = True
    else:
        kind = getattr(old, "_host_class", torch.nn.Parameter if is_parameter else torch.Tensor)
        old.__dict__.pop("_is_param", None)
    old.__class__, stand_in.__class__ = kind, type(old)
    old.__dict__.update(state)
    tensors.swap_impl(old, stand_in)
    if grad is not None and grad.shape == old.shape:
        old.grad = grad.to(old.device, old.dtype)


@composite(torch.ops.aten._has_compatible_shallow_copy_type.default)
def _can_assign(old: torch.Tensor, new: torch.Tensor) -> Any:
    """`Module.to` asks this, and if the answer is no it replaces the parameter with another object."""
    return isinstance(old, torch.nn.Parameter) if _crosses(old, new) else NotImplemented


def _assign(old: LimberTensor, new: torch.Tensor) -> None:
    if _crosses(old, new):
        return _move(old, new)
    with stream.lock, tensors.without_subclass_function():
        before = old.detach()
        _rebind(old, new)
        stream.current().on_failure(lambda: _rebind(old, before))


def _rebind(old: LimberTensor, new: Any) -> None:
    with tensors.without_subclass_function():
        tensors.set_data(old, new)
    adopt(old, new)


LimberTensor.data = DynamicTensor.data = property(tensors.get_data, _assign)  # type: ignore[assignment]
tensors.extend_parameter_data(_crosses, _move)
