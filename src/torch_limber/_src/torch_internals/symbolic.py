"""PyTorch's symbolic numbers."""

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from . import patches, patching

_CHECK = torch._check_with.__code__


def pending_check_error(file: str) -> tuple[type[Exception], str]:
    """The exception type and message of the check that is asking from `file`, as far as they can be told."""
    if file.endswith("TensorIndexing.h"):
        return IndexError, "index is out of bounds for a dimension whose size depends on data"
    frame: FrameType | None = sys._getframe(2)
    for _ in range(3):
        if frame is not None and frame.f_code is _CHECK:
            message = frame.f_locals["message"]
            return frame.f_locals["error_type"], str(message()) if callable(message) else "a size check failed"
        frame = frame and frame.f_back
    return RuntimeError, "the sizes of the tensors do not fit this operator"


def extend_symbolic_numbers(ours: Callable[[Any], Any], **methods: Callable[..., Any]) -> None:
    """Gives `SymInt` and `SymFloat` methods that apply only where `ours(number)` holds."""

    def choosing(method: Callable[..., Any]) -> patching.Change:
        return lambda original: lambda self, *args: (method if ours(self) else original)(self, *args)

    patching.apply(patches.SIZES_AS_INTS, **{name: choosing(method) for name, method in methods.items()})


def on_wrapped_number(callback: Callable[[torch.Tensor, torch.types.PySymType], None]) -> None:
    """Calls back when a symbolic number is passed for a tensor, with the placeholder that PyTorch made for it."""

    def remember(placeholder: torch.Tensor, number: torch.types.PySymType) -> None:
        placeholder.__dict__["_symbolic_number"] = number
        callback(placeholder, number)

    # Every Python scalar is asked this, and PyTorch would swallow Ctrl-C in a getter that has bytecode.
    attribute = property(operator.attrgetter("_symbolic_number"), remember)
    patching.apply(patches.SIZES_AS_OPERANDS, _wrapped_number=patching.to(attribute))


def function_modes() -> list[torch.overrides.TorchFunctionMode]:
    return [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: list[torch.overrides.TorchFunctionMode]) -> None:
    """That of `set_default_device` goes to the bottom, where PyTorch insists on finding it."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in sorted(modes, key=lambda mode: not (isinstance(mode, DeviceContext) and hasattr(mode, "old_device"))):
        torch._C._push_on_torch_function_stack(mode)


def default_device_for(function: object) -> torch.device | None:
    """The device that a mode further down will give a factory."""
    devices = [mode.device for mode in function_modes() if isinstance(mode, DeviceContext)]
    return devices[-1] if devices and function in _device_constructors() else None


def check(condition: bool | torch.SymBool, kind: type[Exception], message: str) -> None:
    """Raises now if the condition is false, and on the device if only the device can tell."""
    if condition is not True:
        torch._check_with(kind, condition, lambda: message)
