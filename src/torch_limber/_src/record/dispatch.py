"""From an aten call to the code that handles it.

In order of preference: a handler or a decomposition of our own, a rule, the functional form of an in-place or `out=`
operator, one of PyTorch's decompositions, and last the CPU.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from .. import debug
from ..runtime import stream
from ..sizes import Undecided, Unproved, symnode
from ..torch_internals import operators, registration, tensors
from .tensor import DynamicTensor, LimberTensor

#: Takes an operator's positional and keyword arguments.
Handler: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

HANDLERS: dict[Any, Handler] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_resolved: dict[int, Handler] = {}
_NO_KEYWORDS: dict[str, Any] = {}
_PLAIN = {LimberTensor, DynamicTensor}


class Stale(Exception):
    """The forms that a handler was working with are out of date. It is called again."""


class _Depth(threading.local):
    value = 0


depth = _Depth()


def handles(*ops: Any) -> Callable[[Function], Function]:
    """Makes a function, which takes the operator's own arguments, all that is done for `ops`."""

    def register(function: Function) -> Function:
        for op in itertools.chain.from_iterable(map(operators.overloads, ops)):
            HANDLERS[op] = lambda args, kwargs: function(*args, **kwargs)
        return function

    return register


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Writes `ops` in terms of other operators. To return NotImplemented leaves a call to the rule, or to PyTorch."""

    def register(function: Function) -> Function:
        for op in itertools.chain.from_iterable(map(operators.functional_overloads, ops)):
            assert op not in DECOMPOSITIONS, f"{op} has two decompositions"
            DECOMPOSITIONS[op] = function
        return function

    return register


def composite(*ops: Any) -> Callable[[Function], Function]:
    """Replaces how PyTorch breaks up `ops` above autograd, which then differentiates the function's own calls.

    To return NotImplemented leaves a call to PyTorch.
    """

    def kernel(function: Callable[..., Any], default: Any) -> Callable[..., Any]:
        def above_autograd(*args: Any, **kwargs: Any) -> Any:
            with lazily(), tensors.without_subclass_function():
                result = function(*args, **kwargs)
            return default(*args, **kwargs) if result is NotImplemented else result

        return above_autograd

    def register(function: Function) -> Function:
        for op in ops:
            registration.register_kernel(op, "AutogradPrivateUse1", kernel(function, operators.implicit_kernel(op)))
            DECOMPOSITIONS[op] = function
        return function

    return register


class lazily:
    """While it is open, a symbolic number that is passed for a tensor is known to be bound for this device."""

    calls = _Depth()

    def __enter__(self) -> None:
        self.calls.value += 1

    def __exit__(self, *_: object) -> None:
        self.calls.value -= 1


def run(handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a handler, and again whenever it has had to learn something about a size first."""
    with stream.lock:
        current = stream.local.stream or stream.current()
        outer = depth.value
        depth.value = outer + 1
        try:
            while True:
                try:
                    result = handler(args, kwargs)
                    break
                except Stale:
                    pass
                except Undecided as question:
                    _answer(question, current)
        finally:
            depth.value = outer
        if not outer:
            tape = current.tape
            if tape.origins:
                symnode.doubts.recent = ()
            if debug.mode == "eager":
                current.cut("LIMBER_DEBUG=eager")
            elif len(tape.calls) >= current.alarm or tape.uploaded >= current.limit.bytes:
                current.attend()
        return result


def _answer(question: Undecided, current: stream.Stream) -> None:
    tape = current.tape
    if not tape.origins:
        raise AssertionError("a question about a size was left open on a tape without symbols") from question
    if not (isinstance(question, Unproved) and tape.unify(question.difference, question.demand)):
        tape.read()


def handler_for(op: Any) -> Handler:
    handler = _resolved.get(id(op))
    if handler is None:
        from .resolution import resolve

        handler = _resolved[id(op)] = resolve(op)
    return handler


def call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls an operator without the trip through PyTorch's dispatcher."""
    return run(_resolved.get(id(op)) or handler_for(op), args, kwargs)


def _torch_dispatch(_: type, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    if not (_PLAIN.issuperset(types) or all(issubclass(kind, LimberTensor) for kind in types)):
        return NotImplemented
    return run(_resolved.get(id(op)) or handler_for(op), args, kwargs or _NO_KEYWORDS)


LimberTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
