"""For kernels above autograd: where it has nothing to do, a second trip through PyTorch's dispatcher is spared."""

from types import NoneType

import torch

from ..record.tensor import DynamicTensor, LimberTensor
from ..torch_internals import autograd

_OURS = {LimberTensor, DynamicTensor, NoneType}


def is_unwatched(*tensors: torch.Tensor | None) -> bool:
    """Whether no gradient, subclass, mode or transform has a part in a call on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return False
    return _OURS.issuperset(map(type, tensors)) and autograd.is_plain()
