"""From an aten call to the code that handles it.

In order of preference: a handler or a decomposition of our own, a rule, the functional form of an in-place or `out=`
operator, one of PyTorch's decompositions, and last the CPU.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from .. import debug
from ..graph.tape import Stale
from ..runtime import pending
from ..sizes import Undecided
from ..threads import context
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Kernel, Op, Packet

#: An operator's positional and keyword arguments. Only its schema knows their types.
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[[Args, Kwargs], Any]
Function = TypeVar("Function", bound=Kernel)
Result = TypeVar("Result")

HANDLERS: dict[Op, Handler] = {}
DECOMPOSITIONS: dict[Op, Kernel] = {}
NO_KEYWORDS: Kwargs = {}


class _Handlers(dict[int, Handler]):
    """For each operator that has been called, by its `id`, since its own hash is written in Python."""

    #: Finds the handler for an operator's first call. The room of operators sets it.
    resolve: Callable[[Op], Handler]
    #: Takes an operator and its arguments, if one of those is sparse. That room sets it too.
    sparse: Kernel

    def of(self, op: Op) -> Handler:
        """Python enters a bound method sooner than it calls an object."""
        if (handler := self.get(id(op))) is None:
            handler = self.resolve(op)
            handler = self.setdefault(id(op), handler if inspect.isfunction(handler) else handler.__call__)  # type: ignore[operator]
        return handler


handlers = _Handlers()


def is_handling() -> bool:
    """Whether this thread is inside a handler."""
    return bool((current := context.pending) and current.depth)


def handles(*ops: Op | Packet) -> Callable[[Function], Function]:
    """Makes a function, which takes the operator's own arguments, all that is done for `ops`."""

    def register(function: Function) -> Function:
        for op in itertools.chain.from_iterable(map(operators.overloads, ops)):
            HANDLERS[op] = lambda args, kwargs: function(*args, **kwargs)
        return function

    return register


def decomposes(*ops: Op | Packet) -> Callable[[Function], Function]:
    """Writes `ops` in terms of other operators. To return NotImplemented leaves a call to the rule, or to PyTorch."""

    def register(function: Function) -> Function:
        for op in itertools.chain.from_iterable(map(operators.functional_overloads, ops)):
            assert op not in DECOMPOSITIONS, f"{op} has two decompositions"
            DECOMPOSITIONS[op] = function
        return function

    return register


def ahead_of(op: Op) -> Callable[[Function], Function]:
    """Like `decomposes`, for a few special calls. It leaves the rest to any decomposition that is there already."""

    def register(function: Function) -> Function:
        def first(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return rest(*args, **kwargs) if result is NotImplemented and rest else result

        rest = DECOMPOSITIONS.get(op)
        DECOMPOSITIONS[op] = first if rest else function
        return function

    return register


def lazily(function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
    """Calls a function of several operators as one, which leaves nothing on the tape if it raises.

    In it, a symbolic number that is passed for a tensor is known to be bound for this device.
    """
    current = context.pending or pending.current()
    start = len((tape := current.tape).calls)
    current.lazy_depth += 1
    try:  # Ctrl-C could skip a context manager's `__exit__`
        with tensors.without_subclass_function():
            return function(*args, **kwargs)
    except Exception:
        current.withdraw(tape, start)
        raise
    finally:
        current.lazy_depth -= 1


def run(handler: Handler, args: Args, kwargs: Kwargs) -> Any:
    """Calls a handler, and again whenever it has had to learn something about a size first.

    A handler that raises leaves nothing on the tape.
    """
    with pending.lock:
        current = context.pending or pending.current()
        outer, tape = current.depth, current.tape
        start = len(tape.calls)
        current.depth = outer + 1
        try:
            while True:
                try:
                    result = handler(args, kwargs)
                    break
                except Stale:
                    pass
                except Undecided as question:
                    current.tape.answer(question)
        except Exception:
            current.withdraw(tape, start)
            raise
        finally:
            current.depth = outer
        if not outer:
            after_call(current)
        return result


def after_call(current: pending.Pending) -> None:
    """Does what had to wait until the outermost call was over."""
    while current.afterwards:
        current.afterwards.pop()()
    tape = current.tape
    if tape.origins:
        context.doubts = ()
    if debug.mode == "eager":
        current.cut("LIMBER_DEBUG=eager")
    elif len(tape.calls) >= current.alarm or tape.uploaded >= current.limit.bytes:
        current.attend()


def call(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Calls an operator without the trip through PyTorch's dispatcher."""
    return run(handlers.of(op), args, kwargs)
