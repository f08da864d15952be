"""Signals whose handlers raise, as Ctrl-C's does.

Note [Signals]
Python runs a handler in the main thread, between any two bytecodes and inside a few C functions. What it raises must
reach the user as itself, and leave the device usable. So:
- state changes by single assignments, and a run that is interrupted picks up where it was;
- the few stretches that cannot be written so are `deferred`;
- an `except` that takes an error for a failure of limber's own work goes through `unless_signalled`;
- what Python would drop, because the handler ran inside a finalizer, is raised again afterwards;
- C++ runs no handler where it cannot throw: see Note [The device guard].
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias, TypeVar

Error = TypeVar("Error", bound=BaseException)
_Handler: TypeAlias = Callable[[int, FrameType | None], object]

_SIGNALS = tuple(signal.valid_signals())
#: An attribute of an exception that is raised again, and so has lost its handler's frame.
_MARK = "_was_signalled"


def _may_be_interrupted() -> bool:
    """Only the main thread is, and that counts as dead while Python exits."""
    main = threading.main_thread()
    return threading.current_thread() is main and main.is_alive()


def _handlers() -> dict[int, _Handler]:
    return {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}


def is_signalled(error: BaseException | None) -> bool:
    """Whether a signal's handler has raised an exception."""
    if error is None or isinstance(error, KeyboardInterrupt) or _MARK in vars(error):
        return error is not None
    installed = {getattr(handler, "__code__", None) for handler in _handlers().values()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in installed or _has_arguments_of_handler(frame) for frame in frames)


def _has_arguments_of_handler(frame: FrameType) -> bool:
    """A number and a frame. That also tells a handler that is wrapped, or that has taken itself out."""
    names, rest, _, values = inspect.getargvalues(frame)
    others = values.get(rest or "")
    arguments = [*map(values.get, names), *(others if type(others) is tuple else ())]
    return any(type(a) is int and type(b) is FrameType for a, b in itertools.pairwise(arguments))


def unless_signalled(*kinds: type[Error]) -> tuple[type[Error], ...]:
    """For an `except` clause: these classes, or none if a signal's handler has raised the exception."""
    return () if is_signalled(sys.exception()) else kinds


@contextlib.contextmanager
def suppress(*kinds: type[BaseException]) -> Iterator[None]:
    """As `contextlib.suppress`, but lets through what a signal's handler raises."""
    try:
        yield
    except unless_signalled(*kinds):
        return


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Holds signals back until the block ends. It costs system calls, so it is for rare and short blocks."""
    handlers = _handlers() if _may_be_interrupted() else {}
    with contextlib.ExitStack() as arrived, contextlib.ExitStack() as restoring:

        def hold(number: int, frame: FrameType | None) -> None:
            arrived.callback(handlers[number], number, frame)

        for number, handler in handlers.items():
            restoring.callback(signal.signal, number, handler)
            signal.signal(number, hold)
        yield


def raising_signals_again(hook: Callable[[Any], object]) -> Callable[[Any], object]:
    """Wraps `sys.unraisablehook`, to which Python hands what is raised in a finalizer or in a collector's callback.

    JAX has such a callback, and it is the first bytecode to run after each collection.
    """

    def on_unraisable(unraisable: Any) -> object:
        error = unraisable.exc_value
        return _raiser(error) if _may_be_interrupted() and is_signalled(error) else hook(unraisable)

    return on_unraisable


def _raiser(error: BaseException) -> object:
    """An object that, once it is dropped, has this thread's next bytecode raise an exception.

    Python drops a hook's result after the hook's last bytecode. The C function takes only a class, which it calls.
    """
    vars(error)[_MARK] = True
    again = type("Again", (type(error),), {"__new__": lambda *_: error})
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(again)
    arm = functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, *arguments)
    return type("Raiser", (), {"__del__": staticmethod(arm)})()
