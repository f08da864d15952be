"""Whether anything has to see operators as PyTorch calls them, so that limber may not go a shorter way."""

import torch
from torch.autograd import forward_ad, profiler
from torch.utils._device import DeviceContext

from . import symbolic

#: The shorter ways: a backward formula of limber's own; a kernel that goes round the dispatcher; the replay of a call,
#: of a function, and of a function that nobody has asked to compile.
FORMULA, KERNEL, CALL, TRACE, UNASKED_TRACE = range(5)
#: The function modes that a replay need not give way to.
HARMLESS: set[type] = {DeviceContext}

_are_transforms_active, _dispatch_modes = torch._C._are_functorch_transforms_active, torch._C._len_torch_dispatch_stack
_has_function_mode, _is_jit_tracing = torch._C._is_torch_function_mode_enabled, torch._C._is_tracing
_is_casting, _is_deterministic = torch._C._is_any_autocast_enabled, torch._C._get_deterministic_algorithms
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def watcher(way: int) -> str | None:
    """What stands in a way, if anything does. This runs for every call."""
    if _are_transforms_active() or forward_ad._current_level >= 0 or (way != FORMULA and _dispatch_modes()):
        return "a dispatch mode or a transform is on"
    if way < CALL:
        return None
    if (way > CALL or _has_function_mode()) and not HARMLESS.issuperset(map(type, symbolic.function_modes())):
        return "a function mode is on"
    if way == CALL:  # a trace has the first two in its key, and a single call does not
        is_on = _is_casting() or _is_deterministic() or _is_jit_tracing() or profiler._is_profiler_enabled
        return "a mode is on" if is_on else None
    if _saved_tensor_hooks(True) is not None:
        return "saved tensors have hooks, as under a checkpoint"
    if torch.is_anomaly_enabled() or _is_jit_tracing():
        return "anomaly detection or torch.jit.trace is on"
    return "the profiler is on" if way == UNASKED_TRACE and profiler._is_profiler_enabled else None
