"""Autograd's own kernels."""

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


def is_plain() -> bool:
    """Whether nothing but reverse-mode autograd is watching: no transform, no forward mode and no dispatch mode."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (is_transformed or torch._C._len_torch_dispatch_stack())
