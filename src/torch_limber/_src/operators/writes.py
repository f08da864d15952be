"""In-place and `out=` operators, as their functional form and a write."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from .. import interrupts
from ..graph import Form, dense_form
from ..record import overlap
from ..record.dispatch import Args, Handler, Kwargs, call, run
from ..record.recorder import Recorder
from ..record.results import Forms, enlarged
from ..record.tensor import LimberTensor, forms
from ..runtime import pending
from ..sizes import Undecided, equal
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op
from ..xla import BINDINGS
from .cpu_forms import opinion
from .resizing import resize

aten = torch.ops.aten
#: What an `out=` tensor settles by being there.
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_ACCUMULATE_IN_OUT = ("sum", "nansum", "mean", "prod", "cumsum", "cumprod")
#: These resize `out` only if it has another number of elements.
_RANGES = ("arange", "range", "linspace", "logspace", "fft_fftfreq", "fft_rfftfreq")


def is_in_place(op: Op) -> bool:
    parameters = operators.parameters(op)
    return bool(parameters) and parameters[0].is_written and not parameters[0].is_keyword


def functional_form(op: Op) -> Op | None:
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


def through_functional(op: Op, functional: Op) -> Handler:
    outs = [p.name for p in operators.parameters(op) if p.is_written and p.is_keyword]
    settled = set(operators.argument_names(functional)).difference(operators.argument_names(op))
    if operators.base_name(op) in _ACCUMULATE_IN_OUT:
        settled |= {"dtype"}.intersection(operators.argument_names(functional))
    settled = settled.intersection(("dtype", "device")) if outs else set()
    fills_any_shape = operators.base_name(op) in _RANGES
    returns_nothing = not operators.return_types(op)

    def handler(args: Args, kwargs: Kwargs) -> Any:
        targets = [kwargs[name] for name in outs] or [args[0]]
        flat = operators.flattened(targets)
        rest = {name: value for name, value in kwargs.items() if name not in outs}
        rest |= {name: getattr(flat[0], name) for name in settled if rest.get(name) is None}
        for target in flat:
            overlap.check_device(target)
        if op is aten.normal.Tensor_float_out:  # it draws for each element of `out`, and then adds the mean
            args = (args[0].expand(torch.broadcast_shapes(args[0].shape, flat[0].shape)), *args[1:])
        results = operators.flattened([call(functional, *args, **rest)])
        if fills_any_shape and flat[0].dim() != 1 and flat[0].numel() == results[0].numel():
            results = [results[0].view(flat[0].shape)]
        if len(results) != len(flat):
            raise RuntimeError(f"{op} has {len(results)} results, but was given {len(flat)} tensors to write to")
        layouts = run(_new_layouts, (op, functional, args, kwargs, flat, results), {}) if outs else [None] * len(flat)
        for target, result, layout in zip(flat, results, layouts):
            if result is not None:
                run(_write, (op, target, result, layout, args), {})
        return None if returns_nothing else targets[0] if len(targets) == 1 else tuple(targets)

    return handler


def _must_resize(old: Form, new: Form) -> bool:
    if old.sizes == new.sizes:
        return False
    if old.numel == 0 or old.ndim != new.ndim or 0 in map(equal, old.sizes, new.sizes):
        return True
    raise Undecided  # if the sizes turn out to be the same, the tensor must keep its strides


def _new_layouts(args: Args, _: Kwargs) -> list[Form | None]:
    """For each `out=` tensor that must be resized, a form whose order of strides it takes. Refuses a wrong dtype."""
    op, functional, positional, keywords, targets, results = args
    tape = pending.current().tape
    old = [forms(target, tape)[0] for target in targets]
    new = [form if result is None else forms(result, tape)[0] for form, result in zip(old, results)]
    resized = list(map(_must_resize, old, new))
    is_converted = any(a.dtype != b.dtype for a, b in zip(old, new))
    if not (is_converted or any(resized)):
        return [None] * len(targets)

    def written_to(dtypes: Sequence[Form]) -> Forms | None:
        empties = iter([dense_form(form.dtype, [0]) for form in dtypes])
        written = [p.name for p in operators.parameters(op) if p.is_written]
        outs = {name: tensors.tree_map(lambda _: next(empties), keywords[name]) for name in written}
        return opinion(op, positional, keywords | outs, functional)

    found = None
    with interrupts.suppress(RuntimeError, IndexError, ValueError, TypeError):  # the functional form has accepted these
        found = written_to(new)
    if found is not None and is_converted:
        found = written_to(old)
    for target, result in zip(old, new):
        overlap.check_cast(target, result)
    small = new if found is None else tensors.tree_leaves(found)
    return [(a if a.ndim == b.ndim else b) if must else None for a, b, must in zip(small, new, resized)]


def _write(args: Args, _: Kwargs) -> None:
    op, target, result, order, inputs = args
    tape = pending.current().tape
    old, new = forms(target, tape)[0], forms(result, tape)[0]
    if order is not None and old.sizes != new.sizes:
        if old.numel != 0 and not (old.symbolic or new.symbolic):
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(old.sizes)}, which does "
                f"not match the required output shape {list(new.sizes)}.",
                stacklevel=1,
            )
        resize(target, enlarged(order, new.sizes).layout, tape)
    overlap.check_target(op, forms(target, tape)[0], new)
    overlap.check_inputs(op, inputs, target, tape)
    run(_overwrite, (target, result), {})


def hand_over(result: LimberTensor, target: torch.Tensor | None) -> None:
    """`target.copy_(result)`, for a result that has just been recorded and is not used again. It may take no call."""
    value = result._storage.value
    if (
        isinstance(target, LimberTensor)
        and target._form is target._storage.value.form is value.form
        and not target._scope
    ):
        pending.current().tape.write(target._storage, value)
    else:
        call(aten.copy_.default, target, result)


#: `copy_`, under a name that may write where elements share their memory: `_write` has made the right checks.
_overwrite = Recorder(aten.copy.default, *BINDINGS[aten.copy.default], in_place=aten.fill_.Tensor)
