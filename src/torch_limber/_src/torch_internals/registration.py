"""Making PyTorch accept a device that is written in Python."""

import contextlib
import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import engine, pinning
from .guard import Guard
from .operators import Kernel, Op

#: The kernels for a namespace stay registered for as long as its library lives.
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))


def register_device(name: str, module: ModuleType) -> None:
    _setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
    engine.install()
    pinning.register()
    _serve_accelerator_api(module)
    _hide_from_data_parallel(name)


def _hide_from_data_parallel(name: str) -> None:
    """`DataParallel` scatters with CUDA's functions. Where it finds no accelerator, it just calls its module."""
    module: Any = sys.modules["torch.nn.parallel.data_parallel"]
    find = module._get_available_device_type
    module._get_available_device_type = lambda: None if (found := find()) == name else found


def _serve_accelerator_api(module: ModuleType) -> None:
    """`torch.accelerator` calls these, and they raise, crash or do nothing for a device that is written in Python."""
    functions = {
        "emptyCache": module.empty_cache,
        "emptyHostCache": lambda: None,
        "getDeviceCapability": module.get_device_capability,
        "getDeviceStats": module.memory_stats,
        "getMemoryInfo": module.mem_get_info,
        "getStream": module.current_stream,
        "isAllocatorInitialized": module.is_initialized,
        "resetAccumulatedStats": module.reset_accumulated_memory_stats,
        "resetPeakStats": module.reset_peak_memory_stats,
        "setDeviceIndex": module.set_device,
        "setStream": module.set_stream,
        "synchronizeDevice": module.synchronize,
    }
    for name, function in functions.items():
        setattr(torch._C, f"_accelerator_{name}", function)


def register_kernel(op: Op, key: str, kernel: Kernel) -> None:
    _library(op.namespace).impl(op, kernel, key)


def fall_through(key: str) -> None:
    _library("_").fallback(torch.library.fallthrough_kernel, key)


def operators_with_kernel(key: str) -> list[Op]:
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key))
    parts = (name.partition(".") for name in names if "::" not in name)
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts]


def without_key(key: str) -> contextlib.AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)))
