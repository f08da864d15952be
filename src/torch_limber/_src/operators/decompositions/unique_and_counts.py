"""`unique`, `bincount` and `repeat_interleave`: operators whose sizes come from counting."""

import torch

from ...record.dispatch import call, decomposes
from ...record.recorder import apply
from ...torch_internals.symbolic import check
from ...xla.rules import unique_and_counts
from ..counting import coordinates, size_of

aten = torch.ops.aten
Tensor = torch.Tensor
_SIGNED_OR_BYTE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _rows_at(x: Tensor, positions: Tensor) -> Tensor:
    return call(aten.index.Tensor, x, [positions])


def _runs(rows: Tensor, order: Tensor | None, inverse: bool, counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, and if they are wanted each row's run and each run's length."""
    if rows.is_complex():
        raise NotImplementedError(f'"unique" not implemented for {rows.dtype}')
    rows = rows if order is None else _rows_at(rows, order)
    is_new = apply(unique_and_counts.new_rows, rows)
    (starts,) = coordinates(is_new, "unique")
    return (
        _rows_at(rows, starts).contiguous(),
        apply(unique_and_counts.run_numbers, is_new, order) if inverse else starts.new_empty(0),
        apply(unique_and_counts.run_lengths, starts, rows.shape[0]) if counts else starts.new_empty(0),
    )


def _runs_of_elements(x: Tensor, sort: bool, inverse: bool, counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    flat, order = x.reshape(-1), None
    if sort and not x.is_complex():
        flat, order = (flat, flat.sort()[1]) if inverse else (apply(unique_and_counts.in_order, flat), None)
    values, numbers, lengths = _runs(flat, order, inverse, counts)
    return values, numbers.view(x.shape) if inverse else numbers, lengths


def _runs_of_slices(x: Tensor, dim: int, sort: bool) -> tuple[Tensor, Tensor, Tensor]:
    check(x.dim() > 0, IndexError, f"Dimension specified as {dim} but tensor has no dimensions")
    rows = x.movedim(dim, 0)
    for size in rows.shape[1:]:
        check(size > 0, RuntimeError, "unique: only the chosen dimension may have the size 0")
    order = apply(unique_and_counts.row_order, rows[..., None].flatten(1)) if sort and not x.is_complex() else None
    values, numbers, lengths = _runs(rows, order, inverse=True, counts=True)
    return values.movedim(0, dim), numbers, lengths


@decomposes(aten._unique2)
def unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    return _runs_of_elements(x, True, return_inverse, return_counts)


@decomposes(aten._unique)
def unique_without_counts(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> tuple[Tensor, Tensor]:
    return _runs_of_elements(x, True, return_inverse, False)[:2]


@decomposes(aten.unique_consecutive)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is None or (dim == 0 and x.dim() == 1):
        return _runs_of_elements(x, False, return_inverse, return_counts)
    return _runs_of_slices(x, dim, sort=False)


@decomposes(aten.unique_dim)
def unique_dim(x: Tensor, dim: int, *_: bool, **__: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _runs_of_slices(x, dim, sort=True)


@decomposes(aten.unique_dim_consecutive)
def unique_dim_consecutive(x: Tensor, dim: int, *_: bool, **__: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _runs_of_slices(x, dim, sort=False)


@decomposes(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.dtype not in _SIGNED_OR_BYTE:
        raise NotImplementedError(f'"bincount" not implemented for {x.dtype}')
    check(minlength >= 0, RuntimeError, "minlength should be >= 0")
    check(x.dim() == 1, RuntimeError, "bincount only supports 1-d non-negative integral inputs.")
    if (x.shape[0] == 0) is True:
        return x.new_zeros(minlength, dtype=torch.int64)
    dtype = torch.int64
    if weights is not None:
        message = "weights should be 1-d and have the same length as input"
        check(weights.dim() == 1 and weights.shape[0] == x.shape[0], RuntimeError, message)
        dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    # As a sum and not a maximum, the size can be solved for its symbol when the bins are reshaped to a matrix.
    more = size_of((apply(unique_and_counts.bins_needed, x) - minlength).clamp(min=0), None, "bincount")
    return apply(unique_and_counts.tally, x, weights, minlength + more, dtype=dtype)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f'"repeat_interleave" not implemented for {repeats.dtype}')
    check(repeats.dim() == 1, RuntimeError, "repeat_interleave only accept 1D vector as repeat")
    if output_size is None:
        output_size = size_of(repeats.sum().clamp(min=0), None, "repeat_interleave")
    return apply(unique_and_counts.repeated_positions, repeats, output_size)
