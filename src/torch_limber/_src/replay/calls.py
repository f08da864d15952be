"""The way in for every call. The first few like it go through PyTorch, and later ones replay its effect.

A call is caught where Python first sees it. For a tensor's methods that is above the dispatcher, and for functions it
is limber's kernel for a composite, or else `__torch_dispatch__`. A `__torch_function__` would catch those sooner, but
would slow down every property and every view. Only PyTorch can make what autograd knows of a tensor, so a call that
needs a gradient or gives a view is replayed below autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import EllipsisType, NoneType
from typing import Any, cast

import torch

from .. import caches, tuning
from ..graph import Tape, Value
from ..graph.tape import Stale
from ..record import dispatch
from ..record.dispatch import NO_KEYWORDS, Args, Function, Kernel, Kwargs
from ..record.tensor import DynamicTensor, LimberTensor
from ..runtime import pending
from ..threads import context
from ..torch_internals import operators, registration, settings, sparse, tensors
from ..torch_internals.operators import Op
from ..torch_internals.watchers import CALL, watcher
from .effects import Effect, Listener, Unkeyed, Watch, tensors_in

_Key = tuple[Any, ...]

#: For each key its effect, or else how often it has come.
_effects: caches.Aging[_Key, Effect | int] = caches.Aging(weigh=lambda key: len(key) + len(key[4]))

_ITSELF = {int, NoneType, EllipsisType, str, torch.dtype, torch.device, torch.memory_format, torch.layout}
_LISTS = {tuple, list, torch.Size}
_PLAIN = {LimberTensor, DynamicTensor}
_MISSING = object()
_has_grad, _is_inferring, _default_dtype = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
)
_is_deterministic, _any_requires_grad = settings.is_deterministic, tensors.any_requires_grad
_lock = pending.lock


def _scan(items: Iterable[Any], tape: Tape, values: list[Value]) -> _Key:
    """A key for some arguments. It gathers their values. Their symbols have to be those of `tape`."""
    key: _Key = ()
    for item in items:
        kind = type(item)
        if kind is LimberTensor and item._scope is None and (value := item._storage.value) not in values:
            key += item._form, value.form
            values.append(value)
        elif kind in _ITSELF:
            key += (item,)
        elif kind is float or kind is bool:
            key += kind, item or repr(item)
        elif kind in _LISTS and len(item) <= tuning.LONGEST_KEYED:
            key += kind, _scan(item, tape, values)
        elif kind is slice:
            key += slice, _scan((item.start, item.stop, item.step), tape, values)
        elif kind is LimberTensor or kind is DynamicTensor:
            value = item._storage.value
            is_static = kind is LimberTensor and item._scope is None
            is_ours = not tape.facts and item._scope is tape
            if not (is_static or (is_ours and (value.tape is tape or not value.form.symbolic))):
                raise Unkeyed
            key += kind, is_static, values.index(value) if value in values else None, item._form, value.form
            values.append(value)
        elif kind is torch.SymInt and not tape.facts and getattr(item.node, "home", None) is tape:
            key += kind, item.node.expr
        else:
            raise Unkeyed
    return key


def replayed(usual: Kernel, *, is_above: bool = True, is_composite: bool = True) -> Kernel:
    """Gives a function that does what `usual` does.

    `is_above` says that autograd has yet to see the call. The parts of a composite, and so its strides, may depend on
    which tensors need gradients.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        work = context.pending
        if is_above:
            if (_has_grad() and _any_requires_grad(*args, **kwargs)) or watcher(CALL) or not work or work.depth:
                return usual(*args, **kwargs)
        elif _is_deterministic() or not work:
            return usual(*args, **kwargs)
        with _lock:
            tape = work.tape
            values: list[Value] = []
            try:
                key: _Key = usual, tape.is_real, _is_inferring(), _default_dtype(), _scan(args, tape, values)
                if kwargs:
                    key += *kwargs.keys(), _scan(kwargs.values(), tape, values)
                if is_composite:
                    key += tuple(map(_any_requires_grad, args))
                effect = _effects[key]
                result = effect.replay(tape, args, kwargs, values) if type(effect) is Effect else _MISSING
            except (Unkeyed, Stale):
                key, result = (), _MISSING
            if result is _MISSING:
                return _learn(key, values, usual, args, kwargs, is_above) if key else usual(*args, **kwargs)
            if (len(tape.calls) >= work.alarm or tape.origins or work.afterwards) and not work.depth:
                dispatch.after_call(work)
            return result

    return call


def _learn(key: _Key, values: list[Value], usual: Kernel, args: Args, kwargs: Kwargs, is_above: bool) -> Any:
    """Makes the call. It is watched the second time, the fourth, and so on, since a refusal may not last."""
    tape, sightings = context.pending.tape, cast(int, _effects.get(key, 0)) + 1
    if sightings == 1:
        _effects.keep(key, sightings)
        with Listener(usual):
            return usual(*args, **kwargs)
    _effects[key] = sightings
    if not (sightings.bit_count() == 1 and tape.is_real and tuning.on.call_replay):
        return usual(*args, **kwargs)
    watch = Watch(tape, tensors_in(args, kwargs), values)
    with Listener(usual), settings.noting() as asked:
        returned = usual(*args, **kwargs)
    if usual not in Listener.noisy:
        _effects[key] = watch.effect(returned, asked, is_above) or sightings
    return returned


# Where calls are caught


def _handled(op: Op) -> Kernel:
    """An operator of another library may run any code, and a read has no effect to replay."""
    handler, run = dispatch.handlers.of(op), dispatch.run

    def usual(*args: Any, **kwargs: Any) -> Any:
        if sparse.is_among(args) or (kwargs and sparse.is_sparse(kwargs.get("out"))):
            return dispatch.handlers.sparse(op, *args, **kwargs)
        return run(handler, args, kwargs)

    if op is torch.ops.aten.detach.default:  # autograd saves results through this, and it has nothing to look up
        return lambda x: handler((x,), NO_KEYWORDS)
    if op.namespace != "aten" or op is torch.ops.aten._local_scalar_dense.default:
        return usual
    return replayed(usual, is_above=False, is_composite=bool(operators.implicit_kernel(op)))


_kernels: dict[int, Kernel] = {}


def kernel_of(op: Op) -> Kernel:
    """What carries out an operator below autograd."""
    return _kernels.get(id(op)) or _kernels.setdefault(id(op), _handled(op))


def _dispatch(op: Op, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None) -> Any:
    if not (_PLAIN.issuperset(types) or all(issubclass(kind, LimberTensor) for kind in types)):
        return NotImplemented
    kernel = _kernels.get(id(op)) or kernel_of(op)
    return kernel(*args, **kwargs) if kwargs else kernel(*args)


def composite(*ops: Op) -> Callable[[Function], Function]:
    """Replaces how PyTorch breaks up `ops` above autograd, which then differentiates the function's own calls.

    To return NotImplemented leaves a call to PyTorch.
    """

    def kernel(op: Op, function: Kernel, default: Kernel | None) -> Kernel:
        def above_autograd(*args: Any, **kwargs: Any) -> Any:
            if tensors.is_faked():  # PyTorch's Python, where it has some, asks less about sizes than its C++
                return op.decompose(*args, **kwargs)
            result = dispatch.lazily(function, args, kwargs)
            return default(*args, **kwargs) if result is NotImplemented and default else result

        return replayed(above_autograd)

    def register(function: Function) -> Function:
        for op in ops:
            registration.register_kernel(op, "AutogradPrivateUse1", kernel(op, function, operators.implicit_kernel(op)))
            dispatch.DECOMPOSITIONS[op] = function
        return function

    return register


#: Not `__getitem__`: with one in Python, C code takes a tensor for a sequence, as `torch.tensor([x, y])` does.
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_SPECIAL = (
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge", "setitem")),
)
#: These mostly return their tensor, which PyTorch does sooner than a key could be made.
_MOSTLY_IDLE = ("type_as", "requires_grad_")


def install() -> None:
    LimberTensor.__torch_dispatch__ = staticmethod(_dispatch)
    for name, is_composite in (operators.tensor_methods() | {name: "matmul" in name for name in _SPECIAL}).items():
        if (usual := getattr(torch.Tensor, name, None)) and name not in (*vars(LimberTensor), *_MOSTLY_IDLE):
            setattr(LimberTensor, name, functools.wraps(usual)(replayed(usual, is_composite=is_composite)))
