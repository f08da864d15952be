"""For kernels above autograd: when it has nothing to do, so that they may go round it, and what they let it save."""

from types import NoneType

import torch

from ..record.tensor import DynamicTensor, LimberTensor, adopt
from ..torch_internals import autograd
from ..torch_internals.watchers import KERNEL, watcher

_OURS = {LimberTensor, DynamicTensor, NoneType}


def is_unwatched(*tensors: torch.Tensor | None) -> bool:
    """Whether no gradient, subclass, mode or transform has a part in a call on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return False
    return is_plain_call(*tensors)


def is_plain_call(*tensors: torch.Tensor | None) -> bool:
    """Whether no subclass, mode or transform has a part in a call on these."""
    return _OURS.issuperset(map(type, tensors)) and not watcher(KERNEL)


def alias(tensor: LimberTensor, shares_version: bool = True) -> LimberTensor:
    """What to have autograd save where the CPU saves a view. It keeps its data when the tensor is given other data."""
    adopt(new := autograd.bare_alias(tensor, shares_version), tensor)
    return new


def saved_if(cpu_saves_it: bool, tensor: torch.Tensor) -> torch.Tensor:
    """What to give an operator that saves all its operands. After a copy, the tensor may be written to."""
    return tensor if cpu_saves_it else tensor.clone()
