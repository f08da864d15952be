"""TorchScript, which runs in C++, and holds its tensors there."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .hooks import unseen_by_dynamo
from .operators import Kernel

is_tracing = torch._C._is_tracing
_SAVING = ("save", "save_to_buffer")
_ENTRIES = {
    torch._C: ("_create_function_from_trace", "_create_function_from_trace_with_dict"),
    torch._C.ScriptModule: ("_create_method_from_trace", "_create_method_from_trace_with_dict", *_SAVING),
    torch._C.ScriptFunction: ("__call__", *_SAVING),
    torch._C.ScriptMethod: ("__call__",),
}


class _State(threading.local):
    #: Whether the tracer, the interpreter or the saver is on this thread's stack.
    is_running = False


state = _State()


def on_entry(prepare: Callable[[object], object]) -> None:
    """Has `prepare` see all arguments whenever C++ takes over."""

    def entering(entry: Kernel) -> Kernel:
        @unseen_by_dynamo
        def enter(*args: Any, **kwargs: Any) -> Any:
            prepare((args, kwargs))
            was_running = state.is_running
            try:
                state.is_running = True
                return entry(*args, **kwargs)
            finally:
                state.is_running = was_running

        return enter

    for owner, names in _ENTRIES.items():
        for name in names:
            setattr(owner, name, entering(getattr(owner, name)))


def load_by_way_of_the_cpu(name: str) -> None:
    """C++ would lay its tensors over their storages without calling an operator, and so leave ours empty."""
    native = torch.jit.load

    @functools.wraps(native)
    def load(f: Any, map_location: torch.device | str | None = None, *args: Any, **kwargs: Any) -> Any:
        if str(map_location).partition(":")[0] != name:
            return native(f, map_location, *args, **kwargs)
        return native(f, "cpu", *args, **kwargs).to(map_location)

    torch.jit.load = load


def follow_moved_parameters(become: Callable[[torch.Tensor, type], object]) -> None:
    """A parameter that changes its device is the same object only to Python, so `Module.to` must hand it to C++ again.

    Those of a loaded module are plain tensors, which cannot move: `become` makes parameters of them meanwhile.
    """

    @functools.wraps(torch.nn.Module._apply)
    def apply(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        tables = [module._parameters for module in self.modules()]
        held = [(table, name, x, x.device) for table in tables for name, x in table.items() if x is not None]
        plain = [x for _, _, x, _ in held if not isinstance(x, torch.nn.Parameter)]
        try:
            for x in plain:
                become(x, torch.nn.Parameter)
            return torch.nn.Module._apply(self, *args, **kwargs)
        finally:
            for x in plain:
                become(x, torch.Tensor)
            for table, name, x, before in held:
                if x.device != before:
                    table[name] = x

    torch.jit.ScriptModule._apply = apply  # type: ignore[method-assign]
