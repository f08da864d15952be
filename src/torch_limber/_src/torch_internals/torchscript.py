"""TorchScript, which runs in C++, and holds its tensors there."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..threads import context
from . import patches, patching
from .hooks import unseen_by_dynamo
from .operators import Kernel

is_tracing = torch._C._is_tracing
_ENTRIES = (
    *("_create_function_from_trace", "_create_function_from_trace_with_dict"),
    *("_create_method_from_trace", "_create_method_from_trace_with_dict"),
    *("save", "save_to_buffer", "__call__"),
)


def serve(name: str, prepare: Callable[[object], object]) -> None:
    """For the device `name`. `prepare` sees the arguments whenever C++ takes over."""
    patching.apply(
        patches.TORCHSCRIPT,
        **dict.fromkeys(_ENTRIES, functools.partial(_entering, prepare)),
        load=patching.around(functools.partial(_load, name)),
        _apply=patching.around(_apply),
    )


def _entering(prepare: Callable[[object], object], entry: Kernel) -> Kernel:
    @unseen_by_dynamo
    def enter(*args: Any, **kwargs: Any) -> Any:
        prepare((args, kwargs))
        was_running = context.is_scripted
        try:
            context.is_scripted = True
            return entry(*args, **kwargs)
        finally:
            context.is_scripted = was_running

    return enter


def _load(name: str, load: Kernel, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Loads by way of the CPU. C++ would lay its tensors over their storages with no operator, and leave ours empty."""
    if str(map_location).partition(":")[0] != name:
        return load(f, map_location, *args, **kwargs)
    return load(f, "cpu", *args, **kwargs).to(map_location)


def _apply(apply: Kernel, /, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`Module.to` for a script module. A parameter that has moved is the same only to Python, so C++ gets it again."""
    tables = [inner._parameters for inner in module.modules()]
    held = [(table, name, x, x.device) for table in tables for name, x in table.items() if x is not None]
    try:
        return apply(module, *args, **kwargs)
    finally:
        for table, name, x, before in held:
            if x.device != before:
                table[name] = x
