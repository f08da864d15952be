"""Tells one thread of the random numbers that it is about to draw on the CPU.

The generator's state cannot tell, since other threads draw from it too. So while a thread watches, its calls carry a
dispatch key of their own, at which only the operators that take a generator stop.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from ..threads import context
from .operators import Op

#: Is given the generator, or None for the default one. It may raise, and nothing is drawn then.
Watcher: TypeAlias = Callable[[torch.Generator | None], None]

_NAME = "TESTING_ONLY_GenericMode"
KEY = torch._C._dispatch_key_parse(_NAME)
_CPU, _OURS = torch._C.DispatchKey.CPU, torch._C.DispatchKey.PrivateUse1
_aten, _everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


@contextlib.contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    _register()
    outer = context.on_cpu_draw
    try:
        context.on_cpu_draw = watcher
        with torch._C._IncludeDispatchKeyGuard(KEY):
            yield
    finally:
        context.on_cpu_draw = outer


@functools.cache
def _register() -> None:
    _everything.fallback(torch.library.fallthrough_kernel, _NAME)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.partition(".")
            if "Generator" in str(torch._C._get_schema(packet, overload)):
                op = getattr(getattr(torch.ops.aten, packet.removeprefix("aten::")), overload or "default")
                _aten.impl(op, functools.partial(_drawing, op), _NAME, with_keyset=True)


def _drawing(op: Op, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    if context.on_cpu_draw and keys.has(_CPU) and not keys.has(_OURS):
        context.on_cpu_draw(next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None))
    return op.redispatch(keys.remove(KEY), *args, **kwargs)
