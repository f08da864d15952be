"""The state of PyTorch's function transforms."""

import torch


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which a backward formula alone cannot serve."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
