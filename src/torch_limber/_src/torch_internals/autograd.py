"""Autograd's own kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_aten = torch.library.Library("aten", "IMPL")


def intercept(op: Any, key: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Puts a kernel in place of the one that `op` has for `key`, and returns that one. Both take the key set first."""
    original = torch.library.get_kernel(op, key)
    _aten.impl(op, kernel, key, with_keyset=True)
    return original.call_boxed


def autograd_kernel(op: Any) -> Callable[..., Any]:
    """The kernel in which PyTorch attaches its derivative formula."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.Autograd)


def is_transforming() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def is_reverse_only() -> bool:
    """Whether a backward formula is all that is asked for: there is no transform, and no forward mode."""
    return not (is_transforming() or forward_ad._current_level >= 0)


def is_plain() -> bool:
    """Whether nothing but reverse-mode autograd is watching, not even a dispatch mode."""
    return is_reverse_only() and not torch._C._len_torch_dispatch_stack()
