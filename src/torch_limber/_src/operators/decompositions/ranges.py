"""Evenly spaced numbers, and the positions and windows that are computed from them."""

import math

import torch

from ...record.dispatch import decomposes
from ...record.naming import device
from ...record.recorder import apply
from ...record.signature import Option
from ...torch_internals.symbolic import check
from ...xla.rules import creation, indexing

aten = torch.ops.aten


@decomposes(aten.arange.default)
def arange_to(end: float, dtype: torch.dtype | None = None, **_: Option | bool) -> torch.Tensor:
    return arange(0, end, dtype=dtype)


@decomposes(aten.arange.start, aten.arange.start_step)
def arange(
    start: float, end: float, step: float = 1, dtype: torch.dtype | None = None, **_: Option | bool
) -> torch.Tensor:
    is_whole = all(isinstance(number, int | torch.SymInt) for number in (start, end, step))
    dtype = dtype or (torch.int64 if is_whole else torch.get_default_dtype())
    if dtype == torch.bool or dtype.is_complex:
        raise NotImplementedError(f'"arange" not implemented for {dtype}')
    if step == 0:
        raise RuntimeError("step must be nonzero")
    if not is_whole and not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    check(
        end >= start if step > 0 else end <= start,
        RuntimeError,
        "upper bound and lower bound inconsistent with step sign",
    )
    if dtype == torch.int64 and not is_whole:  # for this one dtype the CPU counts after it has dropped the fractions
        check(int(step) != 0, ValueError, "step must be nonzero")
        start, end, step, is_whole = int(start), int(end), int(step), True
    if is_whole:
        size = torch.sym_max((end - start + step - (1 if step > 0 else -1)) // step, 0)
    else:
        size = math.ceil((float(end) - float(start)) / float(step))
        step = float(step)  # whole numbers are counted in int64, which such an end may be beyond
    check(isinstance(size, torch.SymInt) or size < 2**63, RuntimeError, "invalid size, possible overflow?")
    return apply(creation.ramp, [size], start, step, dtype=dtype)


@decomposes(aten.range.default, aten.range.step)
def closed_range(
    start: float, end: float, step: float = 1, dtype: torch.dtype | None = None, **_: Option | bool
) -> torch.Tensor:
    check(step != 0, RuntimeError, "step must be nonzero")
    check(math.isfinite(start) and math.isfinite(end), RuntimeError, f"unsupported range: {start} -> {end}")
    check((end - start) * step >= 0, RuntimeError, "upper bound and lower bound inconsistent with step sign")
    dtype = dtype or torch.get_default_dtype()
    step = float(step) if dtype.is_floating_point else step
    return apply(creation.ramp, [int((end - start) / step) + 1], start, step, dtype=dtype)


def _triangle_indices(row: int, col: int, offset: int, upper: bool, dtype: torch.dtype | None) -> torch.Tensor:
    check(row >= 0 and col >= 0, RuntimeError, f"row and col must be non-negative, got {row} and {col}")
    below = sum(min(max(i + offset + (not upper), 0), col) for i in range(row))
    grid = torch.ones(row, col, dtype=torch.bool, device=device())
    mask, count = (grid.triu(offset), row * col - below) if upper else (grid.tril(offset), below)
    return torch.stack(apply(indexing.coordinates, mask, count)).to(dtype or torch.int64)


@decomposes(aten.tril_indices.default)
def tril_indices(
    row: int, col: int, offset: int = 0, dtype: torch.dtype | None = None, **_: Option | bool
) -> torch.Tensor:
    return _triangle_indices(row, col, offset, False, dtype)


@decomposes(aten.triu_indices.default)
def triu_indices(
    row: int, col: int, offset: int = 0, dtype: torch.dtype | None = None, **_: Option | bool
) -> torch.Tensor:
    return _triangle_indices(row, col, offset, True, dtype)


@decomposes(aten.nonzero_static.default)
def nonzero_static(x: torch.Tensor, *, size: int, fill_value: int = -1) -> torch.Tensor:
    check(size >= 0, RuntimeError, "nonzero_static: 'size' must be an non-negative integer")
    if x.dim() == 0:
        return x.new_empty((size, 0), dtype=torch.int64)
    is_found = torch.arange(size, device=x.device) < (x != 0).sum()
    return torch.stack([axis.where(is_found, fill_value) for axis in apply(indexing.coordinates, x, size)], 1)


@decomposes(aten.kaiser_window)
def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, dtype: torch.dtype | None = None, **_: Option | bool
) -> torch.Tensor:
    check(length >= 0, RuntimeError, f"kaiser_window requires non-negative window_length, got {length}")
    dtype = dtype or torch.get_default_dtype()
    check(dtype.is_floating_point, RuntimeError, f"kaiser_window expects floating point dtypes, got: {dtype}")
    if length <= 1:
        return torch.ones(length, dtype=dtype, device=device())
    position = torch.arange(length, dtype=torch.float64, device=device()) * (2 / (length + periodic - 1)) - 1
    return ((beta * (1 - position.square()).abs().sqrt()).i0() / position.new_full((), beta).i0()).to(dtype)
