"""Making PyTorch accept a device that is written in Python."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import leaves, pinning
from .autograd import Roots
from .guard import Guard, swallowed
from .operators import Kernel, Op

#: The kernels for a namespace stay registered for as long as its library lives.
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))
#: Called with its roots as a backward pass begins, unless it is inside another.
before_backward: list[Callable[[Roots], None]] = []
#: Each is given the tensors whose gradients are asked for, and whether those go to `.grad`. It may give others.
rewriting_inputs: list[Callable[[tuple[torch.Tensor, ...], bool], tuple[torch.Tensor, ...]]] = []


class _Engine:
    """PyTorch's autograd engine, run on the calling thread, so that backward records on that thread's tape."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        for callback in before_backward if torch._C._current_graph_task_id() < 0 else ():
            callback(args[0] if args else kwargs["tensors"])
        accumulates, has_inputs = kwargs.get("accumulate_grad", False), len(args) > 4 and bool(args[4])
        for rewrite in rewriting_inputs if has_inputs else ():
            args = *args[:4], rewrite(args[4], accumulates), *args[5:]
        this = leaves.Pass(accumulates and not (has_inputs or kwargs.get("inputs")))
        if this.fills_every_leaf and len(args) > 4 and not args[3]:  # which asks for a graph
            this = leaves.to_every_leaf(args[0])
            args = *args[:4], this.inputs, *args[5:]
        swallowed.error = None
        has_threads, outer = torch._C._is_multithreading_enabled(), leaves.local.current
        try:
            leaves.local.current = this
            torch._C._set_multithreading_enabled(False)
            with pinning.in_backward():
                return self._engine.run_backward(*args, **kwargs)
        except Exception:
            if swallowed.error is None:
                raise
        finally:
            torch._C._set_multithreading_enabled(has_threads)
            leaves.local.current = outer
        try:
            raise swallowed.error
        finally:
            swallowed.error = None


def register_device(name: str, module: ModuleType) -> None:
    _setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)  # type: ignore[assignment]
    leaves.note_node_hooks()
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
