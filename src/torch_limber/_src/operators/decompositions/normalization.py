"""The many spellings of normalisation, and the running statistics that they write."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from ...layout.layout import Layout, suggested_format
from ...record.dispatch import call, decomposes, run
from ...record.recorder import Recorder, apply
from ...record.sizes_as_ints import when_dynamic
from ...replay.calls import composite
from ...sizes import unwrapped
from ...torch_internals.symbolic import check
from ...xla import BINDINGS
from ...xla.rules import normalization
from ..shortcut import is_unwatched
from ..writes import hand_over

aten = torch.ops.aten
Tensor = torch.Tensor
#: One of those that follow the input: parameters, statistics, switches and numbers.
_Argument: TypeAlias = Tensor | float | Sequence[bool] | None
_batch_norm = Recorder(aten.native_batch_norm.default, *BINDINGS[aten.native_batch_norm.default])


@composite(aten.batch_norm.default)
def batch_norm(x: Tensor, *arguments: _Argument) -> Tensor:
    """PyTorch's own asks whether the input is empty. The rule is right for a batch that turns out to be."""
    if 0 in map(unwrapped, x.shape):
        return NotImplemented
    return aten.native_batch_norm.default(x, *arguments[:-1])[0]


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    results = run(_batch_norm, (x, weight, bias, mean, variance, training, momentum, eps), {})
    if training and mean is not None:
        for kept, new in zip((mean, variance), apply(normalization.running_statistics, x, mean, variance, momentum)):
            hand_over(new, kept)
    return results


@decomposes(aten._native_batch_norm_legit.out)
def _into(*arguments: _Argument, **outs: Tensor) -> tuple[Tensor, ...]:
    return call(aten.native_batch_norm.out, *arguments, **outs)


@decomposes(aten._native_batch_norm_legit.no_stats)
def _without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _in_evaluation(*arguments: _Argument) -> tuple[Tensor, ...]:
    return call(aten.native_batch_norm.default, *arguments[:5], False, *arguments[5:])


@decomposes(aten._batch_norm_with_update.default)
def _with_update(x: Tensor, *arguments: _Argument) -> tuple[Tensor, ...]:
    results = call(aten.native_batch_norm.default, x, *arguments[:4], True, *arguments[4:])
    return *results, x.new_empty(0, dtype=torch.uint8)


@decomposes(aten.batch_norm_backward.default)
def _backward_with_reserve(*arguments: _Argument) -> tuple[Tensor, ...]:
    return call(aten.native_batch_norm_backward.default, *arguments[:-1])


@composite(aten.group_norm.default)
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    if x.dim() < 2:
        return NotImplemented
    if not is_unwatched(x, weight, bias):  # as on the CPU, what is saved of a scattered input is a copy
        x = x.contiguous(memory_format=suggested_format(Layout.of(x)))
    return aten.native_group_norm.default(x, weight, bias, *x.shape[:2], math.prod(x.shape[2:]), groups, eps)[0]


@composite(aten._weight_norm.default)
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _require_several(count: int) -> None:
    """`torch.nn.functional` would read the count to see that it is not 1."""
    check(count != 1, ValueError, "Expected more than 1 value per channel when training")


@when_dynamic(F.batch_norm)
def _checked_batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if not training or x.dim() < 2 or eps <= 0:
        return NotImplemented
    _require_several(x.shape[0] * math.prod(x.shape[2:]))
    return torch.batch_norm(x, weight, bias, mean, variance, training, momentum, eps, False)


@when_dynamic(F.group_norm)
def _checked_group_norm(x: Tensor, groups: int, *, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.dim() < 2:
        return NotImplemented
    _require_several(x.shape[0] * x.shape[1] // groups * math.prod(x.shape[2:]))
    return torch.group_norm(x, groups, weight, bias, eps)


@when_dynamic(F.instance_norm)
def _checked_instance_norm(x: Tensor, *, use_input_stats: bool, **options: Any) -> Tensor:
    if use_input_stats:
        _require_several(math.prod(x.shape[2:]))
    return torch.instance_norm(x, use_input_stats=use_input_stats, cudnn_enabled=False, **options)
