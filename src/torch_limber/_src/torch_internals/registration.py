"""Making PyTorch accept a device that is written in Python."""

import contextlib
import functools
from types import ModuleType

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import engine, guard, patches, patching, pinning
from .operators import Kernel, Op

#: The kernels for a namespace stay registered for as long as its library lives.
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))


def register_device(name: str, module: ModuleType, generator: torch.Generator) -> None:
    _setup_privateuseone_for_python_backend(name, module)
    guard.make_native()
    engine.install()
    pinning.register()
    _serve_accelerator_api(module, generator)
    # It would move the model to CUDA, and scatter on our streams. Where it finds no device, it just calls its module.
    patching.apply(patches.DATA_PARALLEL, _get_available_device_type=patching.around(lambda _: None))


def _serve_accelerator_api(module: ModuleType, generator: torch.Generator) -> None:
    """`torch.accelerator` calls these, and they raise, crash or do nothing for a device that is written in Python."""
    functions = {
        "emptyCache": module.empty_cache,
        "emptyHostCache": lambda: None,
        "getDefaultGenerator": lambda _index: generator,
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
    changes = {f"_accelerator_{name}": patching.to(function) for name, function in functions.items()}
    patching.apply(patches.ACCELERATOR, **changes)


def register_kernel(op: Op, key: str, kernel: Kernel, with_keyset: bool = False) -> None:
    _library(op.namespace).impl(op, kernel, key, with_keyset=with_keyset)


def fall_through(key: str) -> None:
    _library("_").fallback(torch.library.fallthrough_kernel, key)


def fall_back(key: str, kernel: Kernel) -> None:
    """For every operator that has nothing else at a key. The kernel gets the operator first."""
    _library("_").fallback(kernel, key)


def operators_with_kernel(key: str) -> list[Op]:
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key))
    parts = (name.partition(".") for name in names if "::" not in name)
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts]


def without_key(key: str) -> contextlib.AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)))
