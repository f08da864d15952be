"""Layers for which PyTorch's own way would read a size or a value, or lose the memory format."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...layout.layout import Layout, suggested_format
from ...record.dispatch import Kernel, decomposes
from ...record.recorder import apply
from ...record.shapes import is_dynamic
from ...record.sizes_as_ints import when_dynamic
from ...replay.calls import composite
from ...sizes import bounds, unwrapped
from ...torch_internals import operators
from ...torch_internals.operators import Op
from ...torch_internals.symbolic import check
from ...xla.rules import embedding, resampling
from ..counting import size_of
from ..shortcut import is_unwatched, saved_if

aten = torch.ops.aten
Tensor = torch.Tensor
#: With more rows than this, the CPU finds Euclidean distances by a matrix product, which is faster and less exact.
_FEW_ROWS = 25


def _interpolate(op: Op, x: Tensor, output_size: Sequence[int] | None, *options: Any) -> Tensor:
    *flags, factors = options
    if (output_size is None) == (factors is None) or len(output_size or factors) != x.dim() - 2:
        return NotImplemented
    return op(
        x, output_size or [math.floor(n * float(by)) for n, by in zip(x.shape[2:], factors)], *flags, *factors or ()
    )


for _name in resampling.MODES:
    composite(getattr(aten, _name).vec)(functools.partial(_interpolate, getattr(aten, _name).default))


@composite(aten.cdist.default)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    if min(x1.dim(), x2.dim()) >= 2 and p == 2 and x1.is_floating_point() and x2.is_floating_point():
        has_many_rows = max(bounds(x.shape[-2])[0] or 0 for x in (x1, x2)) > _FEW_ROWS
        if compute_mode == 1 or (not compute_mode and has_many_rows):
            return aten._euclidean_dist.default(*_as_batches(x1, x2))
    return aten._cdist_forward.default(x1, x2, p, 2)


def _as_batches(*operands: Tensor) -> Sequence[Tensor]:
    """Of several matrices the CPU saves a view, or a copy if they are scattered or broadcast."""
    counts = [unwrapped(math.prod(x.shape[:-2])) for x in operands]
    if counts == [1, 1] or is_unwatched(*operands):
        return operands
    return [saved_if(count != 1, aten.alias(x.contiguous())) for x, count in zip(operands, counts)]


@composite(aten.one_hot.default)
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    if labels.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    if num_classes == -1:
        num_classes = size_of(labels.max().clamp(min=0) + 1, None, "one_hot")
    return apply(embedding.one_hot, labels, num_classes)


@composite(aten.max_pool1d.default)
def max_pool1d(x: Tensor, *arguments: Sequence[int] | bool) -> Tensor:
    return aten.max_pool1d_with_indices.default(x, *arguments)[0] if is_dynamic(x) else NotImplemented


@composite(aten.adaptive_max_pool1d.default)
def adaptive_max_pool1d(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(result.squeeze(-2) for result in aten.adaptive_max_pool2d(x.unsqueeze(-2), [1, *output_size]))


@composite(aten._pad_circular.default)
def pad_circular(x: Tensor, pad: Sequence[int]) -> Tensor:
    if len(pad) % 2 or x.dim() - len(pad) // 2 not in (1, 2) or any(amount < 0 for amount in pad):
        return NotImplemented
    for dim, before, after in zip(range(-1, -x.dim(), -1), pad[::2], pad[1::2]):
        size = x.shape[dim]
        check(
            torch.sym_max(before, after) <= size, RuntimeError, "Padding value causes wrapping around more than once."
        )
        x = x.index_select(dim, torch.arange(-before, size + after, device=x.device) % size) if before or after else x
    return x.clone(memory_format=torch.contiguous_format)


def _keeping_format(shuffle: Kernel, x: Tensor, count: int) -> Tensor:
    return shuffle(x, count).contiguous(memory_format=suggested_format(Layout.of(x)))


for _op in (aten.pixel_shuffle.default, aten.pixel_unshuffle.default):
    if _shuffle := operators.decomposition(_op):
        decomposes(_op)(functools.partial(_keeping_format, _shuffle))


@decomposes(aten.channel_shuffle.default)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    check(x.dim() > 2, RuntimeError, f"channel_shuffle expects input with > 2 dims, but got {x.dim()}")
    check(groups > 0, RuntimeError, f"Number of groups to divide channels in must be positive, got {groups}")
    check(x.size(1) % groups < 1, RuntimeError, f"Number of channels must be divisible by the {groups} groups")
    places = torch.arange(x.size(1), device=x.device)
    return _keeping_format(
        lambda x, _: x.index_select(1, places % groups * (x.size(1) // groups) + places // groups), x, 0
    )


@when_dynamic(F.local_response_norm)
def local_response_norm(x: Tensor, size: int, *, alpha: float, beta: float, k: float) -> Tensor:
    if x.dim() < 3 or size < 1 or not x.is_floating_point():
        return NotImplemented
    squares = F.pad(x.square(), (*[0, 0] * (x.dim() - 2), size // 2, (size - 1) // 2))
    return x / (k + alpha * squares.unfold(1, size, 1).mean(-1)) ** beta
