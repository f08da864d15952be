"""Losses for which PyTorch would read a size, or which take arguments from the host."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F

from ...record.dispatch import decomposes
from ...record.shapes import is_dynamic
from ...record.sizes_as_ints import when_dynamic
from ...replay.calls import composite
from ...torch_internals import operators
from ...torch_internals.operators import Op
from ...torch_internals.symbolic import check
from .broadcasting import matched

aten = torch.ops.aten
Tensor = torch.Tensor


@composite(aten.nll_loss_nd.default)
def nll_loss_nd(x: Tensor, target: Tensor, *options: Tensor | int | None) -> Tensor:
    if x.dim() != 3 or target.dim() != 2 or not is_dynamic(x):
        return NotImplemented
    losses = aten.nll_loss2d.default(x.contiguous().unsqueeze(2), target.contiguous().unsqueeze(1), *options)
    return losses.squeeze(1) if losses.dim() else losses


@when_dynamic(F.cross_entropy)
def _with_soft_labels(
    x: Tensor, target: Tensor, *, reduction: str, size_average: bool | None, reduce: bool | None, **options: Any
) -> Tensor:
    if target.is_floating_point() and (reduction, size_average, reduce) == ("mean", None, None):
        return F.cross_entropy(x, target, reduction="none", **options).mean()
    return NotImplemented


@when_dynamic(F.binary_cross_entropy_with_logits)
def _with_matched_weights(x: Tensor, target: Tensor, **options: Any) -> Tensor:
    """A target must have the shape of the input, so the device can check that. A weight may also be broadcast."""
    if x.dim() != target.dim():
        return NotImplemented
    for have, want in zip(target.shape, x.shape):
        check(have == want, ValueError, "Target size must be the same as input size")
    options = {name: matched(given, x.shape) if torch.is_tensor(given) else given for name, given in options.items()}
    return F.binary_cross_entropy_with_logits(x, target, **options)


def _with_lengths_on_device(op: Op, first: int, *arguments: Any) -> Any:
    """CTC takes its targets and its two lengths, from the argument `first` on, on any device or as lists."""
    given = arguments[first : first + 3]
    placed = [torch.as_tensor(x).to(arguments[0].device) for x in given]
    if all(map(operator.is_, placed, given)):
        return NotImplemented
    return op(*arguments[:first], *placed, *arguments[first + 3 :])


for _op, _first in ((aten._ctc_loss, 1), (aten._ctc_loss_backward, 2)):
    decomposes(_op)(functools.partial(_with_lengths_on_device, _op.Tensor, _first))

_ctc_in_parts: Any = operators.implicit_kernel(aten.ctc_loss.Tensor)


@composite(aten.ctc_loss.Tensor)
def ctc_loss(x: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, *options: int) -> Tensor:
    """Its mean divides by the targets' lengths, which have to be on the device by then. The CPU saves no lengths."""
    copies = [each.to(x.device, copy=True) for each in (lengths, target_lengths)]
    return _ctc_in_parts(x, targets.to(x.device), *copies, *options)
