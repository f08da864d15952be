"""Symbolic sizes in code that was written for ints.

A size that the user's code has got hold of may be passed to any function, on any device. While one is alive, a
`TorchFunctionMode` reads it for the calls that are not bound for this device. And where PyTorch's C++ insists on
plain ints, the call is made again with the sizes read.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .. import sites
from ..graph import Storage, Tape
from ..runtime import pending
from ..sizes import SYM_TYPES, Misjudged, Scope, concrete, node_of, symnode
from ..threads import context
from ..torch_internals import dynamo, symbolic, tensors
from ..torch_internals.optimizers import Counter
from ..torch_internals.watchers import HARMLESS
from .dispatch import Args, Function, Kwargs, call, is_handling
from .naming import is_ours

Answer = TypeVar("Answer")

aten = torch.ops.aten
_INSISTS = ("only concrete integers", "symbolic sizes/strides", "when unpacking SymInt", "is_symbolic()", "got: SymInt")
_KEEP_SYMBOLIC = {
    torch.sym_max,
    torch.sym_min,
    torch.sym_int,
    torch.sym_float,
    torch.sym_not,
    torch.sym_ite,
    torch.sym_sum,
}
_NOT_REPEATABLE = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_SEQUENCES = {tuple, list, torch.Size}
_MAY_HOLD_SIZE = {*_SEQUENCES, slice, *SYM_TYPES}
_STAND_INS: dict[Any, Callable[..., Any]] = {}
_signature = functools.cache(inspect.signature)
_escaped: weakref.WeakSet[Scope] = weakref.WeakSet()


def _holds_size(item: Any) -> bool:
    kind = type(item)
    if kind in _SEQUENCES:
        return not _MAY_HOLD_SIZE.isdisjoint(map(type, item)) and any(map(_holds_size, item))
    return _holds_size((item.start, item.stop, item.step)) if kind is slice else kind in _MAY_HOLD_SIZE


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if type(item) is slice:
        return slice(*_mapped(function, (item.start, item.stop, item.step)))
    if type(item) in _SEQUENCES:
        return type(item)([_mapped(function, part) for part in item])
    return {key: _mapped(function, part) for key, part in item.items()} if type(item) is dict else function(item)


def _if_known(item: Any) -> Any:
    node = node_of(item)
    return node.read() if node and node.scope is None else item


def _is_dynamic(item: Any) -> bool:
    return hasattr(type(item), "_make_static")


def _static(item: Any) -> Any:
    if _is_dynamic(item):
        _mapped(concrete, (item.shape, item.stride(), item.storage_offset()))
        item._make_static()
    return concrete(item)


def _wants_plain_sizes(error: RuntimeError) -> bool:
    return isinstance(error, Misjudged) or any(text in str(error) for text in _INSISTS)


def _on_device(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """As `lazily`, which would cost each operator another frame, and with a second try on plain sizes."""
    current = context.pending or pending.current()
    start = len((tape := current.tape).calls)
    current.lazy_depth += 1
    try:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if func in _NOT_REPEATABLE or is_handling() or not _wants_plain_sizes(error):
                raise
        return func(*_mapped(_static, args), **_mapped(_static, kwargs))
    except Exception as error:
        if func not in _NOT_REPEATABLE:  # a backward pass that raises keeps the gradients that it has made
            current.withdraw(tape, start)
        for signal in (*symnode.signalled, KeyboardInterrupt()) if isinstance(error, TypeError) else ():
            if f'with error "{type(signal).__name__}' in str(error):  # PyTorch's parser of arguments was reading a size
                symnode.signalled.clear()
                raise signal from None
        raise
    finally:
        current.lazy_depth -= 1


def with_plain_sizes(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The same second try for a kernel of PyTorch's below autograd. It leaves the caller's tensors as they are."""

    def static_alias(item: Any) -> Any:
        return _static(call(aten.detach.default, item) if _is_dynamic(item) else item)

    def retrying(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except RuntimeError as error:
            if not _wants_plain_sizes(error):
                raise
        return kernel(*_mapped(static_alias, args), **_mapped(static_alias, kwargs))

    return retrying


def when_dynamic(*functions: Any) -> Callable[[Function], Function]:
    """Stands in for public functions that would read a size. Static tensors pay nothing for it.

    To return NotImplemented leaves a call to PyTorch.
    """

    def register(function: Function) -> Function:
        _STAND_INS.update(dict.fromkeys(functions, function))
        return function

    return register


def call_with_dynamic(func: Callable[..., Any], args: Args, kwargs: Kwargs | None) -> Any:
    """A public function of PyTorch's, for arguments among which is a dynamic tensor."""
    with tensors.without_subclass_function():
        if func in _STAND_INS and (result := _stand_in(_STAND_INS[func], args, kwargs or {})) is not NotImplemented:
            return result
        return func(*args, **kwargs or {}) if func in _NOT_REPEATABLE else _on_device(func, args, kwargs or {})


def _stand_in(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    try:
        return _on_device(function, args, kwargs)
    except TypeError:
        if _accepts(function, args, kwargs):
            raise
    return NotImplemented  # `out=`, or one of the other spellings that PyTorch accepts


def _accepts(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool:
    with contextlib.suppress(TypeError):
        return bool(_signature(function).bind(*args, **kwargs))
    return False


def _is_for_device(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> bool:
    if (device := kwargs.get("device")) is not None or (device := symbolic.default_device_for(func)):
        return is_ours(device)
    leaves = tensors.tree_leaves((args, kwargs))
    return any(type(getattr(leaf, "_storage", None)) is Storage or type(leaf) is Counter for leaf in leaves)


class Mode(TorchFunctionMode):
    #: How often it has been turned on.
    entries = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, entries = kwargs or {}, self.entries
        try:
            if not _holds_size((*args, *kwargs.values())) or is_handling() or func in _KEEP_SYMBOLIC:
                return func(*args, **kwargs)
            if _is_for_device(func, args, kwargs):
                return _on_device(func, _mapped(_if_known, args), _mapped(_if_known, kwargs))
            return func(*_mapped(concrete, args), **_mapped(concrete, kwargs))
        finally:
            if self.entries != entries:  # by Python inside the call, for which PyTorch had it off. PyTorch puts it back
                _turn_off()


_MODE = Mode()
HARMLESS.add(Mode)


def _escape(scope: Scope) -> None:
    if scope not in _escaped:
        _escaped.add(scope)
        weakref.finalize(scope, _retire).atexit = False
    modes = symbolic.function_modes()
    if _MODE not in modes:  # at the bottom, or leaving a user's `with mode:` would pop ours in place of theirs
        _MODE.entries += 1
        symbolic.set_function_modes([_MODE, *modes])


def _turn_off() -> None:
    modes = symbolic.function_modes()
    if _MODE in modes:
        symbolic.set_function_modes([mode for mode in modes if mode is not _MODE])


def _retire() -> None:
    if not list(_escaped):
        _turn_off()


@contextlib.contextmanager
def handing_out(scope: Scope) -> Iterator[None]:
    """For a block in which any code may get hold of a scope's sizes, and after which none has."""
    _escape(scope)
    try:
        yield
    finally:
        _escaped.discard(scope)
        _retire()


def handed_out(answer: Answer, scope: Tape | None, caller: FrameType) -> Answer:
    """Some of a tensor's sizes, as its `caller` gets them. The mode is turned on if that is the user's code."""
    if scope is None or scope.is_settled:
        answer = _mapped(_if_known, answer)
    code = caller.f_code
    if scope is not None and _holds_size(answer) and not (sites.is_library(code.co_filename) or dynamo.is_guard(code)):
        _escape(scope)
    return answer


def _fill_placeholder(placeholder: torch.Tensor, number: Any) -> None:
    """PyTorch stands 7777777 in for a symbolic operand. No kernel but ours may ever see that."""
    if node_of(number) and not ((work := pending.existing()) and (work.depth or work.lazy_depth)):
        placeholder.numpy()[()] = concrete(number)


def _format(number: Any, spec: str) -> str:
    """PyTorch formats sizes into error messages that it may never raise, and that must not cost a read."""
    is_message = not spec and sites.is_library(sys._getframe(2).f_code.co_filename)
    return str(number) if is_message else format(concrete(number), spec)


symbolic.on_wrapped_number(_fill_placeholder)
symbolic.extend_symbolic_numbers(
    node_of,
    __hash__=lambda number: hash(concrete(number)),
    __format__=_format,
    __reduce_ex__=lambda number, _: (number.node.pytype, (concrete(number),)),
)
