"""The fused optimizers, and the two operators of `GradScaler`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..record.dispatch import Kwargs, call, handles
from ..record.recorder import apply, primitive
from ..record.tensor import LimberTensor
from ..replay.rows import record_rows
from ..xla import Rule
from ..xla.rules import optimizers
from .lists import are_ours
from .writes import hand_over

aten = torch.ops.aten
Tensors = Sequence[Tensor]
Rows = Sequence[Sequence[LimberTensor | None]]


def _rewrite(rule: Rule, states: Rows, written: Rows, options: Kwargs) -> None:
    """Applies a rule to each row, and writes its results to that row of `written`. An option may be a list, by row."""
    targets = list(itertools.chain.from_iterable(written))
    is_usual = are_ours(itertools.chain.from_iterable(states))
    if not states or (is_usual and record_rows(primitive(rule), (states,), options, targets) is not None):
        return
    for i, state in enumerate(states):
        own = {name: option[i] if isinstance(option, list) else option for name, option in options.items()}
        for target, result in zip(written[i], apply(rule, state, **own)):
            if target is not None:
                hand_over(result, target)


def update(rule: Rule, lists: Sequence[Tensors], **options: Any) -> None:
    """`lists` holds the parameters, the gradients and each kind of state. One that is not used is empty."""
    used = [tensors for tensors in lists if tensors]
    if len({len(items) for items in (*used, *options.values()) if isinstance(items, list)}) > 1:
        raise RuntimeError("the lists of a fused optimizer must all have one length")
    # A gradient is written back only once it has been unscaled.
    written = used if options.get("grad_scale") is not None else [*used[:1], itertools.repeat(None), *used[2:]]
    _rewrite(rule, list(zip(*used)), list(zip(*written)) if used else [], options)


def _adam(decay: str, *lists: Tensors, amsgrad: bool, **options: Any) -> None:
    *state, most, steps = lists
    kind = decay if options["weight_decay"] else None
    update(optimizers.adam_step, [*state, most if amsgrad else []], step=steps, decay=kind, **options)


handles(aten._fused_adam_)(functools.partial(_adam, "coupled"))
handles(aten._fused_adamw_)(functools.partial(_adam, "decoupled"))


@handles(aten._fused_sgd_)
def _sgd(*lists: Tensors, weight_decay: float, **options: Any) -> None:
    update(optimizers.sgd_step, lists, weight_decay=weight_decay or None, **options)


@handles(aten._fused_adagrad_)
def _adagrad(*lists: Tensors, weight_decay: float, **options: Any) -> None:
    update(optimizers.adagrad_step, lists[:-1], step=lists[-1], weight_decay=weight_decay or None, **options)


def _require_one(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.numel() != 1 or tensor.dtype != dtype:
        raise RuntimeError(f"{name} must be a 1-element {dtype} tensor")


@handles(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(grads: Sequence[LimberTensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    _require_one("found_inf", found_inf, torch.float32)
    _require_one("inv_scale", inv_scale, torch.float32)
    if grads:
        flags = record_rows(primitive(optimizers.has_overflowed), (grads,), {}) if are_ours(grads) else None
        flags = flags or [apply(optimizers.has_overflowed, grad) for grad in grads]
        found_inf.masked_fill_(call(aten.stack.default, flags).any(), 1)
        rows = list(zip(grads))
        _rewrite(optimizers.unscaled, rows, rows, {"inv_scale": inv_scale})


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
