"""Pinned memory. Ours is now the accelerator that PyTorch asks for it, and ordinary memory serves."""

import contextlib
from collections.abc import Sequence

import torch

aten = torch.ops.aten

#: A dispatch key that PyTorch reserves for libraries that stand between a factory and its allocation.
_KEY = "DeferredInit"
_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
_aten = torch.library.Library("aten", "IMPL")
_everything = torch.library.Library("_", "IMPL")
_serves_backward = False


def register() -> None:
    _aten.impl(aten.is_pinned.default, lambda tensor, *_: hasattr(tensor.untyped_storage(), "_is_pinned"), "CPU")
    _aten.impl(aten._pin_memory.default, lambda tensor, *_: _marked(tensor.clone()), "CPU")


def serve_backward() -> None:
    """From now on, C++ may allocate pinned tensors during backward, as DDP does when it looks for unused parameters."""
    global _serves_backward
    if not _serves_backward:
        _serves_backward = True
        _everything.fallback(torch.library.fallthrough_kernel, _KEY)
        _aten.impl(aten.empty_strided.default, _empty_strided, _KEY)


def in_backward() -> contextlib.AbstractContextManager[None]:
    if not _serves_backward:
        return contextlib.nullcontext()
    return torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(_KEY))


def _empty_strided(
    *args: Sequence[int], pin_memory: bool | None = None, **kwargs: torch.dtype | torch.layout | torch.device
) -> torch.Tensor:
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        tensor = aten.empty_strided.default(*args, **kwargs)
    return _marked(tensor) if pin_memory else tensor


def _marked(tensor: torch.Tensor) -> torch.Tensor:
    tensor.untyped_storage()._is_pinned = True  # type: ignore[attr-defined]
    return tensor
