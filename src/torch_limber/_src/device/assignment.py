"""`x.data = y`, also from one device to another, and `torch.utils.swap_tensors`.

`Module.to` assigns to `.data`, and so keeps each parameter's identity: tied weights, hooks, attributes and optimizers.
"""

from typing import Any

import torch

from ..record import attributes
from ..record.naming import NAME
from ..record.tensor import LimberTensor, adopt, become, host_class
from ..replay.calls import composite
from ..runtime import pending
from ..torch_internals import sparse, tensors


def _crosses(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether one of the two is ours, and the other an ordinary tensor of another device."""
    if sparse.is_sparse(old) and sparse.is_sparse(new):
        return old.layout == new.layout and not new.is_meta and (old.device.type == NAME) != (new.device.type == NAME)
    if isinstance(old, LimberTensor):
        return tensors.is_ordinary(new) and not new.is_meta
    return isinstance(new, LimberTensor) and tensors.is_ordinary(old)


@composite(torch.ops.aten._has_compatible_shallow_copy_type.default)
def _can_assign(old: torch.Tensor, new: torch.Tensor) -> bool:
    """`Module.to` asks this, and if the answer is no it replaces the parameter with another object."""
    return _crosses(old, new) or NotImplemented


if hasattr(torch.ops.aten, "shallow_copy_data_"):

    @composite(torch.ops.aten.shallow_copy_data_.default)
    def _assign_in_a_graph(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """What newer releases capture for `old.data = new`."""
        _assign(old, new)
        return old


def _assign(old: torch.Tensor, new: torch.Tensor) -> None:
    """`old.data = new`, where at least one of them is ours, or `old` is sparse."""
    with pending.lock, tensors.without_subclass_function():
        if _crosses(old, new):
            return _move(old, new)
        if not isinstance(old, LimberTensor):
            return tensors.set_data(old, new)
        before, storage = old.detach(), old._storage
        _rebind(old, new)
        pending.current().on_failure(lambda: _rebind(old, before), storage)


def _rebind(old: torch.Tensor, new: Any) -> None:
    """`old.data = new`, on one device."""
    with tensors.without_subclass_function():
        if not isinstance(old, LimberTensor):
            return tensors.set_data(old, new)
        if isinstance(new, LimberTensor):  # PyTorch takes a tensor with other signs for one of another type
            tensors.set_signs(old, new.is_conj(), new.is_neg())
        try:
            tensors.set_data(old, new)
        except (RuntimeError, TypeError):
            tensors.set_signs(old, old._form.conj, old._form.neg)
            raise
    adopt(old, new)


def _move(old: torch.Tensor, new: torch.Tensor) -> None:
    """Gives `old` the data of `new`, which is on another device. Its gradient moves along.

    The C++ half of a tensor cannot change its device, so `old` trades that for the one of a twin.
    """
    with tensors.without_torch_function():
        kind, is_held, twin = host_class(old), tensors.is_held_by_cpp(old), _twin(old, new)
        is_parameter = isinstance(old, torch.nn.Parameter)
        _rebind(twin, new)
        tensors.swap_impl(old, twin)
        attributes.exchange_own(old, twin)
        old.__class__, twin.__class__ = type(twin), type(old)
        become(old, kind, is_parameter)
        if is_held and twin.is_leaf:
            _keep_in_touch(become(twin, torch.Tensor), old)


def _twin(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """A tensor on the device of `new` that is to autograd what `old` is."""
    with tensors.inference_mode(old.is_inference()):
        if not old.is_leaf:
            return old.to(new.device)
        grad = None if old.grad is None else old.grad.to(new.device)
        if sparse.is_sparse(new):
            twin, grad = new.detach(), grad if grad is None else grad.to(new.dtype)
        elif grad is None or sparse.is_sparse(grad):
            twin = torch.empty(0 if grad is None else grad.shape, dtype=old.dtype, device=new.device)
        else:
            twin = tensors.get_data(grad)
        twin.requires_grad_(old.requires_grad).grad = grad
        return twin


def _keep_in_touch(left: torch.Tensor, moved: torch.Tensor) -> None:
    """C++ still holds what was `left` of a tensor: as a leaf of a graph, or else perhaps as another's `.grad`."""

    def pass_on(leaf: torch.Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        if grad is not None and moved.requires_grad:
            moved.backward(grad.to(moved.device))

    if left.requires_grad:
        left.grad = None
        left.register_post_accumulate_grad_hook(pass_on)
    else:
        _rebind(left, moved.to(left.device))


def _swapped(a: torch.Tensor, b: torch.Tensor) -> None:
    """`swap_tensors` has swapped `vars`. With a tensor of another device, it got at the real dictionary."""
    if isinstance(a, LimberTensor) and isinstance(b, LimberTensor):
        attributes.exchange_own(a, b)


tensors.on_data_changed(LimberTensor, sparse.is_sparse, _assign, _swapped)
