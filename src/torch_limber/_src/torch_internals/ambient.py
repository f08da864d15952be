"""The settings that change what an operator call does."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._device import DeviceContext

from ..threads import context
from . import settings, symbolic

increment_versions = torch._C._increment_version
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
version, hooks_of = operator.attrgetter("_version"), operator.attrgetter("_backward_hooks")
_DEVICE_TYPES = ("privateuseone", "cpu")


def _determinism() -> tuple[bool, bool, bool]:
    return (
        torch._C._get_deterministic_algorithms(),
        torch._C._get_deterministic_algorithms_warn_only(),
        torch._C._get_deterministic_fill_uninitialized_memory(),
    )


class Ambient(NamedTuple):
    has_grad: bool
    is_inferring: bool
    #: For this device and for the CPU, autocast's dtype if it is on.
    autocast: tuple[torch.dtype | None, ...]
    dtype: torch.dtype
    device: torch.device | None
    precisions: tuple[str, ...]
    kernels: tuple[bool, bool]
    #: Whether deterministic mode is on, whether it only warns, and whether it fills new memory.
    determinism: tuple[bool, bool, bool]

    @classmethod
    def now(cls) -> Ambient:
        casts = [torch.get_autocast_dtype(name) if torch.is_autocast_enabled(name) else None for name in _DEVICE_TYPES]
        devices = [mode.device for mode in symbolic.function_modes() if type(mode) is DeviceContext]
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        defaults = torch.get_default_dtype(), devices[-1] if devices else None
        precisions = tuple([ask() for ask in settings.PRECISIONS.values()])
        return cls(*modes, tuple(casts), *defaults, precisions, settings.attention_kernels(), _determinism())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Has these settings hold for a block on this thread, and undoes what the block does to the thread's own.

        Those of the whole process are not touched, but for a default dtype that has been changed since: C++ reads that.
        """
        before = Ambient.now()
        with torch._C._InferenceMode(self.is_inferring), contextlib.ExitStack() as stack:
            if self.device != before.device:
                stack.enter_context(self.device or torch.device("cpu"))
            if self.dtype != before.dtype:
                stack.callback(torch.set_default_dtype, before.dtype)
                torch.set_default_dtype(self.dtype)
            stack.callback(before._set, context.held_settings)
            held = (context.held_settings or {}) | dict(zip(settings.PRECISIONS.values(), self.precisions))
            # A function may choose kernels itself, so they are held only where they have to be.
            self._set(held if self.kernels == before.kernels else held | {settings.attention_kernels: self.kernels})
            yield

    def _set(self, held: dict[settings.Reader, Any] | None) -> None:
        context.held_settings = held
        torch._C._set_grad_enabled(self.has_grad)
        for name, dtype in zip(_DEVICE_TYPES, self.autocast):
            torch.set_autocast_enabled(name, dtype is not None)
            torch.set_autocast_dtype(name, dtype or torch.get_autocast_dtype(name))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_ordinary_view(view: torch.Tensor) -> bool:
    """Whether autograd lets a view be written to, as it does not one of several that a single call has given."""
    return torch._C._autograd._get_creation_meta(view) == torch._C._autograd.CreationMeta.DEFAULT


def is_custom(node: torch.autograd.graph.Node) -> bool:
    """Whether a node of autograd's graph is that of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)
