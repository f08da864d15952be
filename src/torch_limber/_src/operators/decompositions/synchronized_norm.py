"""The parts of `SyncBatchNorm`, for which the CPU has no kernels."""

from typing import Any

import torch

from ...record.dispatch import call, decomposes
from ...torch_internals.symbolic import check

aten = torch.ops.aten
Tensor = torch.Tensor
_HALVES = (torch.float16, torch.bfloat16)


def _across(x: Tensor) -> list[int]:
    check(x.dim() >= 2, RuntimeError, f"expected at least 2 dimensions, but got {x.dim()}")
    return [0, *range(2, x.dim())]


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in _HALVES else x


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(x.shape[1], *[1] * (x.dim() - 2))


@decomposes(aten.batch_norm_stats.default)
def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _across(x), correction=0)
    return mean, (variance + eps).rsqrt()


@decomposes(aten.batch_norm_gather_stats_with_counts.default)
def gather_stats(
    x: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The statistics of a whole batch, from a row for each rank's part of it."""
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    spreads = inverse_deviations**-2 - eps + (means - mean) ** 2
    squares = torch.where(counts > 0, spreads * counts, 0).sum(0)
    for kept, new in ((running_mean, mean), (running_var, squares / (total - 1))):
        if kept is not None:
            kept.copy_(_wide(kept) * (1 - momentum) + new * momentum)
    return mean, (squares / total + eps).rsqrt()


@decomposes(aten.batch_norm_gather_stats.default)
def _gather_equal_parts(x: Tensor, means: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return call(
        aten.batch_norm_gather_stats_with_counts.default,
        x,
        means,
        *args[:-1],
        means.new_full(means.shape[:1], args[-1]),
    )


@decomposes(aten.batch_norm_elemt.default)
def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor, eps: float
) -> Tensor:
    gain = inverse_deviation if weight is None else inverse_deviation * weight
    result = (x - _by_channel(mean, x)) * _by_channel(gain, x)
    return (result if bias is None else result + _by_channel(bias, x)).to(x.dtype)


@decomposes(aten.batch_norm_backward_reduce.default)
def backward_sums(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    """Two sums for the input's gradient, and then the gradients of the weight and the bias."""
    total, moment = _wide(grad).sum(_across(x)), (grad * (x - _by_channel(mean, x))).sum(_across(x))
    dtype = x.dtype if weight is None else weight.dtype
    results = total, moment, (moment * inverse_deviation).to(dtype), total.to(dtype, copy=True)
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, (wanted[0], *wanted)))


@decomposes(aten.batch_norm_backward_elemt.default)
def backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    count, gain = counts.sum(), inverse_deviation if weight is None else inverse_deviation * weight
    along_input = (x - _by_channel(mean, x)) * _by_channel(moment * inverse_deviation**2 / count, x)
    return ((grad - _by_channel(total / count, x) - along_input) * _by_channel(gain, x)).to(x.dtype)
