"""In-place and `out=` operators, as their functional form and a write."""

import warnings
from typing import Any

import torch

from ..ops import BINDINGS
from ..runtime import stream
from ..torch_internals import operators
from . import overlap
from .dispatch import Handler, call, run
from .record import Recorder
from .resizing import resize
from .tensor import forms

aten = torch.ops.aten


def is_in_place(op: Any) -> bool:
    parameters = operators.parameters(op)
    return bool(parameters) and parameters[0].is_written and not parameters[0].is_keyword


def functional_form(op: Any) -> Any:
    """The overload that takes the same arguments and returns what `op` writes, or None."""
    if not operators.is_mutable(op):
        return None
    name = operators.base_name(op)
    if is_in_place(op):
        name = name.replace("__i", "__", 1) if name.startswith("__") else name.removesuffix("_")
    given = [p for p in operators.parameters(op) if not (p.is_written and p.is_keyword)]
    if any(parameter.is_written for parameter in given[is_in_place(op) :]):
        return None
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for candidate in operators.overloads(packet) if packet else ():
        taken = [p for p in operators.parameters(candidate) if p in given or p.name not in _OPTIONS]
        if not operators.is_mutable(candidate) and [p.type for p in taken] == [p.type for p in given]:
            return candidate
    return None


#: What an `out=` tensor settles by being there.
_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def through_functional(op: Any, functional: Any) -> Handler:
    outs = [p.name for p in operators.parameters(op) if p.is_written and p.is_keyword]
    options = set(operators.argument_names(functional)).intersection(_OPTIONS)
    returns_nothing = not operators.return_types(op)

    def handler(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = [kwargs[name] for name in outs] or [args[0]]
        rest = {name: value for name, value in kwargs.items() if name not in outs}
        if "dtype" in options and outs and rest.get("dtype") is None:
            rest["dtype"] = targets[0].dtype
        results = call(functional, *args, **rest)
        flat = targets[0] if isinstance(targets[0], list | tuple) else targets
        for target, result in zip(flat, [results] if isinstance(results, torch.Tensor) else results, strict=True):
            run(_write, (op, target, result, args, bool(outs)), {})
        return None if returns_nothing else targets[0] if len(targets) == 1 else tuple(targets)

    return handler


def _write(args: tuple[Any, ...], _: dict[str, Any]) -> None:
    op, target, result, inputs, may_resize = args
    overlap.check_device(target)
    tape = stream.current().tape
    old, new = forms(target, tape)[0], forms(result, tape)[0]
    if may_resize and old.sizes != new.sizes and torch.can_cast(new.dtype, old.dtype):
        if old.numel != 0 and not (old.symbolic or new.symbolic):
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(old.sizes)}, which does "
                f"not match the required output shape {list(new.sizes)}.",
                stacklevel=1,
            )
        resize(target, new.layout, tape)
    overlap.check_target(op, forms(target, tape)[0], new)
    overlap.refuse_partial(target, inputs, tape)
    run(_overwrite, (target, result), {})


#: `copy_`, under a name that may write where elements share their memory: `_write` has made the right checks.
_overwrite = Recorder(aten.copy.default, *BINDINGS[aten.copy.default], in_place=aten.fill_.Tensor)
