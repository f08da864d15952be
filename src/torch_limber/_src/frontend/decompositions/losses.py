"""Losses for which PyTorch would read a size, only to ask whether the input is empty."""

from typing import Any

import torch
import torch.nn.functional as F

from ..dispatch import composite
from ..escapes import when_dynamic
from ..methods import is_dynamic

aten = torch.ops.aten
Tensor = torch.Tensor


@composite(aten.nll_loss_nd.default)
def nll_loss_nd(x: Tensor, target: Tensor, *options: Any) -> Any:
    if x.dim() != 3 or target.dim() != 2 or not is_dynamic(x):
        return NotImplemented
    losses = aten.nll_loss2d.default(x.unsqueeze(2), target.unsqueeze(1), *options)
    return losses.squeeze(1) if losses.dim() else losses


@when_dynamic(F.cross_entropy)
def _with_soft_labels(
    x: Tensor, target: Tensor, *, reduction: str, size_average: Any, reduce: Any, **options: Any
) -> Any:
    if target.is_floating_point() and (reduction, size_average, reduce) == ("mean", None, None):
        return F.cross_entropy(x, target, reduction="none", **options).mean()
    return NotImplemented
