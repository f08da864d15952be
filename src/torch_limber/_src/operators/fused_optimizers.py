"""The fused optimizers, and the two operators of `GradScaler`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..record.dispatch import call, handles
from ..record.recorder import apply, primitive
from ..record.rows import record_rows
from ..xla import Rule
from ..xla.rules import optimizers
from .lists import are_ours

aten = torch.ops.aten
Tensors = Sequence[Tensor]


def _step(
    rule: Rule,
    lists: Sequence[Tensors],
    steps: Tensors | None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **rest: Any,
) -> None:
    """`lists` holds the parameters, the gradients and each kind of state. One that is not used is empty."""
    used = [tensors for tensors in lists if tensors]
    if len({len(tensors) for tensors in (*used, *([] if steps is None else [steps]))}) > 1:
        raise RuntimeError("the lists of a fused optimizer must all have one length")
    states, options = list(zip(*used)), rest | {"grad_scale": grad_scale, "found_inf": found_inf}
    # A gradient is written back only once it has been unscaled.
    written = states if grad_scale is not None else [(param, None, *others) for param, _, *others in states]
    targets, columns = list(itertools.chain.from_iterable(written)), {} if steps is None else {"step": steps}
    is_usual = states and all(map(are_ours, used))
    if is_usual and record_rows(primitive(rule), (states,), columns | options, targets) is not None:
        return
    for i, state in enumerate(states):
        results = apply(rule, state, **{name: column[i] for name, column in columns.items()}, **options)
        for target, result in zip(written[i], results):
            if target is not None:
                call(aten.copy_.default, target, result)


def _adam(decay: str, *lists: Tensors, amsgrad: bool, **options: Any) -> None:
    *state, most, steps = lists
    kind = decay if options["weight_decay"] else None
    _step(optimizers.adam_step, [*state, most if amsgrad else []], steps, decay=kind, **options)


handles(aten._fused_adam_)(functools.partial(_adam, "coupled"))
handles(aten._fused_adamw_)(functools.partial(_adam, "decoupled"))


@handles(aten._fused_sgd_)
def _sgd(*lists: Tensors, weight_decay: float, **options: Any) -> None:
    _step(optimizers.sgd_step, lists, None, weight_decay=weight_decay or None, **options)


@handles(aten._fused_adagrad_)
def _adagrad(*lists: Tensors, weight_decay: float, **options: Any) -> None:
    _step(optimizers.adagrad_step, lists[:-1], lists[-1], weight_decay=weight_decay or None, **options)


def _require_one(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.numel() != 1 or tensor.dtype != dtype:
        raise RuntimeError(f"{name} must be a 1-element {dtype} tensor")


@handles(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(grads: Tensors, found_inf: Tensor, inv_scale: Tensor) -> None:
    _require_one("found_inf", found_inf, torch.float32)
    _require_one("inv_scale", inv_scale, torch.float32)
    factor = inv_scale.reshape(())
    for grad in grads:
        found_inf.masked_fill_((grad * 0).isnan().any(), 1)
        grad.copy_(grad.to(torch.promote_types(grad.dtype, torch.float32)) * factor)


@handles(aten._amp_update_scale_.default)
def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth_factor: float, backoff_factor: float, growth_interval: int
) -> Tensor:
    _require_one("current_scale", scale, torch.float32)
    _require_one("growth_tracker", streak, torch.int32)
    _require_one("found_inf", found_inf, torch.float32)
    overflowed, is_due = found_inf.reshape(()) != 0, streak.reshape(()) + 1 == growth_interval
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth_factor, backoff_factor))
    streak.copy_(torch.where(overflowed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(overflowed, shrunk, torch.where(is_due & grown.isfinite(), grown, scale)))
