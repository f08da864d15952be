"""Operators whose result has as many elements as a mask keeps."""

from collections.abc import Sequence
from typing import TypeGuard

import torch

from ...record.dispatch import call, decomposes, run
from ...record.recorder import Recorder, apply
from ...record.tensor import DynamicTensor, LimberTensor, upload
from ...sizes import Undecided
from ...torch_internals.symbolic import check
from ...xla import BINDINGS
from ...xla.rules import indexing
from ..counting import coordinates, kept
from .broadcasting import matched

aten = torch.ops.aten
Tensor = torch.Tensor
_index, _index_put = (Recorder(op, *BINDINGS[op]) for op in (aten.index.Tensor, aten.index_put.default))


@decomposes(aten.nonzero)
def nonzero(x: LimberTensor) -> Tensor:
    count = kept(x, "nonzero")
    return apply(indexing.nonzero, x, count) if x.dim() else x.new_empty((count, 0), dtype=torch.int64)


@decomposes(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x[None] if x.dim() == 0 else x, mask)
    return call(aten.index.Tensor, x, coordinates(mask, "masked_select"))  # type: ignore[arg-type]


def _is_mask(index: Tensor | None) -> TypeGuard[LimberTensor]:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _on_device(x: Tensor, indices: Sequence[Tensor | None]) -> list[LimberTensor | None]:
    if not isinstance(x, LimberTensor):
        raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({x.device})")
    return [index if index is None or isinstance(index, LimberTensor) else upload(index) for index in indices]


def _check_mask(x: Tensor, mask: Tensor, dim: int) -> None:
    if dim + mask.dim() > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    for have, want in zip(mask.shape, x.shape[dim:]):
        if have is not want:
            check(have == want, IndexError, f"The shape of the mask {list(mask.shape)} does not match {list(x.shape)}")


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        if _is_mask(index):
            _check_mask(x, index, len(plain))
            plain += coordinates(index, "indexing with a mask")
        else:
            plain.append(index)
    return plain


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return run(_index, (x, _without_masks(x, _on_device(x, indices))), {})


@decomposes(aten.index_put, aten._index_put_impl, aten._unsafe_index_put)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    indices = _on_device(x, indices)
    *skipped, last = indices or [None]
    if _is_mask(last) and not any(index is not None for index in skipped) and values.dim() == 0 and not accumulate:
        _check_mask(x, last, len(skipped))  # one value for the whole mask needs no count
        spare = x.dim() - len(skipped) - last.dim()
        return x.masked_fill(last.bool()[(..., *[None] * spare)], values)
    plain = _without_masks(x, indices)
    try:
        return _index_put((x, plain, values, accumulate), {})
    except Undecided:
        if isinstance(values, DynamicTensor) and not values.requires_grad:  # autograd would not know to sum
            values = matched(values, run(_index, (x, plain), {}).shape)
    return run(_index_put, (x, plain, values, accumulate), {})
