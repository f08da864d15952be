"""The kernels in which PyTorch attaches its derivative formulas."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def autograd_kernel(op: Any) -> Callable[..., Any]:
    return functools.partial(op._op_dk, torch._C.DispatchKey.Autograd)


def is_transforming() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()
