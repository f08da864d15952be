"""The many spellings of batch normalisation, and the running statistics that they write."""

from typing import Any

import torch

from ...ops import BINDINGS, normalization
from ...sizes import unwrapped
from ..dispatch import call, composite, decomposes, run
from ..record import Recorder, apply

aten = torch.ops.aten
Tensor = torch.Tensor
_batch_norm = Recorder(aten.native_batch_norm.default, *BINDINGS[aten.native_batch_norm.default])


@composite(aten.batch_norm.default)
def batch_norm(x: Tensor, *arguments: Any) -> Any:
    """PyTorch's own asks whether the input is empty. The rule is right for a batch that turns out to be."""
    if 0 in map(unwrapped, x.shape):
        return NotImplemented
    return aten.native_batch_norm.default(x, *arguments[:-1])[0]


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    results = run(_batch_norm, (x, weight, bias, mean, variance, training, momentum, eps), {})
    if training and mean is not None:
        for kept, new in zip((mean, variance), apply(normalization.running_statistics, x, mean, variance, momentum)):
            call(aten.copy_.default, kept, new)
    return results


@decomposes(aten._native_batch_norm_legit.no_stats)
def _without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return native_batch_norm(x, weight, bias, None, None, *options)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _in_evaluation(*arguments: Any) -> Any:
    return native_batch_norm(*arguments[:5], False, *arguments[5:])


@decomposes(aten._batch_norm_with_update.default)
def _with_update(x: Tensor, *arguments: Any) -> Any:
    return *native_batch_norm(x, *arguments[:4], True, *arguments[4:]), x.new_empty(0, dtype=torch.uint8)


@decomposes(aten.batch_norm_backward.default)
def _backward_with_reserve(*arguments: Any) -> Any:
    return call(aten.native_batch_norm_backward.default, *arguments[:-1])
