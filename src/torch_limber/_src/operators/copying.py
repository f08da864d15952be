"""Operators that make a tensor from nothing or from a tensor on another device, and those that read one."""

from typing import Any

import torch

from .. import sites
from ..caches import Aging
from ..graph import Form, Storage, Value, access
from ..record.dispatch import DECOMPOSITIONS, HANDLERS, Args, Handler, Kwargs, call, handles, run
from ..record.naming import is_ours
from ..record.recorder import Recorder
from ..record.results import call_hook
from ..record.signature import NEVER_LATE, Signature, Token, plain_arguments, scan
from ..record.tensor import LimberTensor, download, forms, item, peek, upload, wrap
from ..record.transfer import require_dense, snapshot
from ..replay.calls import kernel_of
from ..runtime import pending
from ..sizes import collecting, concrete
from ..torch_internals import operators, registration, tensors
from ..torch_internals.operators import Op
from ..xla import BINDINGS
from ..xla.rules import creation
from . import deterministic

aten = torch.ops.aten
_TO_COPY, _AS_IT_IS = aten._to_copy.default, (None, False, torch.strided, torch.preserve_format)
_in_two_calls: Any = operators.explicit_kernel(_TO_COPY)
copy_on_device = Recorder(aten.copy.default, *BINDINGS[aten.copy.default], in_place=aten.copy_.default)
_empty_forms: Aging[Signature, Form] = Aging()


@handles(aten.copy_.default)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, LimberTensor):
        return target.copy_(peek(source).resolve_conj().resolve_neg())
    if isinstance(source, torch.Tensor) and not isinstance(source, LimberTensor):
        require_dense(source)
        tape = pending.current().tape
        form, base = forms(target, tape)
        if not form.symbolic and not (form.conj or form.neg) and access.covers(base, form):
            pending.current().write_from_host(target._storage, snapshot(source, form.base))
            return target
        source = upload(source)
    return copy_on_device((target, source), {})


def _to_device(source: torch.Tensor, *, device: Any = None, dtype: torch.dtype | None = None, **others: Any) -> Any:
    """An upload as one call. PyTorch would ask for an empty tensor, and then for a copy to it."""
    others.pop("non_blocking", None)
    if source.is_cpu and is_ours(device) and all(option in _AS_IT_IS for option in others.values()):
        return run(lambda *_: upload(source, dtype), (), {})
    return _in_two_calls(source, device=device, dtype=dtype, **others)


handles(aten._local_scalar_dense)(item)


@handles(aten.equal)
def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(torch.eq(a, b).all())


def _elsewhere(op: Op, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """An operator that is given one of our tensors, and asked for a result on another device."""
    if op is _TO_COPY and kwargs["device"].type == "cpu":
        others = {**kwargs, "device": None, "dtype": kwargs.get("dtype") not in (None, args[0]._form.dtype)}
        if all(option in _AS_IT_IS for option in others.values()):
            return download(args[0])
    name = operators.base_name(op)

    def on_host(leaf: Any) -> Any:
        if not isinstance(leaf, LimberTensor):
            return concrete(leaf)
        if leaf is args[0] and (name.endswith("_like") or name.startswith("new_")):  # its elements play no part
            sizes, strides = [*map(int, leaf.shape)], [*map(int, leaf.stride())]
            return torch.empty_strided(sizes, strides, dtype=leaf.dtype, device="meta")
        return peek(leaf)

    with tensors.without_torch_function():
        hosts = [[*map(on_host, arg)] if isinstance(arg, list | tuple) else on_host(arg) for arg in args]
    # Nothing is gained by not waiting, and PyTorch would ask for pinned memory.
    return operators.call_on_cpu(op, hosts, kwargs | {"non_blocking": False} if "non_blocking" in kwargs else kwargs)


def with_options(op: Op, handler: Handler) -> Handler:
    """Adds what `device=` and `layout=` mean to the handler of an operator that has them."""

    def placed(args: Args, kwargs: Kwargs) -> Any:
        if kwargs.get("device") is not None and not is_ours(kwargs["device"]):
            return _elsewhere(op, args, kwargs)
        if op is aten.scalar_tensor.default and kwargs.get("layout") is torch.jagged:
            kwargs = kwargs | {"layout": torch.strided}  # as PyTorch does, whose derivatives ask for one
        if kwargs.get("layout") not in (None, torch.strided):
            raise NotImplementedError(f"limber's {op} makes no {kwargs['layout']} tensor: convert its result")
        return handler(args, kwargs)

    return placed


def _unwritten(op: Op) -> Handler:
    """`empty` and its kin record nothing, so that a tensor that is then uploaded or overwritten costs no node."""
    recorder = Recorder(op, *BINDINGS[op])
    names, defaults = recorder.names, recorder.defaults

    def handler(args: Args, kwargs: Kwargs) -> Any:
        tokens: list[Token] = [handler, torch.get_default_dtype(), tuple(kwargs)]
        scan((*args, *kwargs.values()), NEVER_LATE, pending.current().tape, tokens, [], [])
        key = tuple(tokens)
        form = _empty_forms[key]
        if form is None:
            given = dict(zip((*names[: len(args)], *kwargs), plain_arguments(key[3:])))
            with collecting() as demands:
                found = recorder.rule.forms and call_hook(recorder.rule.forms, defaults | given)
            if not isinstance(found, Form) or found.symbolic or demands:
                return recorder(args, kwargs)
            form = _empty_forms.keep(key, found)
        return wrap(form, Storage(Value(form.base, sites.here())))

    def marking(args: Args, kwargs: Kwargs) -> torch.Tensor:
        return deterministic.filled(handler(args, kwargs)) if deterministic.fills_memory() else handler(args, kwargs)

    return with_options(op, marking)


HANDLERS.update({op: _unwritten(op) for op, (rule, _) in BINDINGS.items() if rule in creation.UNWRITTEN})


def _register_kernel(op: Op) -> None:
    registration.register_kernel(op, "PrivateUse1", lambda *args, **kwargs: kernel_of(op)(*args, **kwargs))


def register_kernels() -> None:
    """An operator without tensor arguments never reaches `__torch_dispatch__`, so it needs a kernel.

    So does one that PyTorch keeps whole on the CPU, and would break up for any other device.
    """
    for op in {*BINDINGS, *DECOMPOSITIONS}:
        parameters = operators.parameters(op)
        is_factory = any(p.name == "device" for p in parameters) and not any("Tensor" in p.type for p in parameters)
        if is_factory or (op in BINDINGS and operators.has_own_cpu_kernel(op)):
            _register_kernel(op)
    # `torch.tensor([x, y])` reads its elements while `__torch_dispatch__` is turned off.
    _register_kernel(aten._local_scalar_dense.default)
    registration.register_kernel(_TO_COPY, "PrivateUse1", _to_device)
    registration.register_kernel(
        aten._copy_from.default, "PrivateUse1", lambda a, b, *_: call(aten.copy_.default, b, a)
    )
    for key in ("Conjugate", "Negative"):  # to resolve a sign PyTorch would copy, and so come back for ever
        registration.register_kernel(aten._copy_from.default, key, torch.library.fallthrough_kernel)
