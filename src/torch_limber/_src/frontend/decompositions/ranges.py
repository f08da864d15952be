"""Evenly spaced numbers."""

import math
from typing import Any

import torch

from ...ops import creation
from ...torch_internals.symbolic import check
from ..dispatch import decomposes
from ..record import apply

aten = torch.ops.aten


@decomposes(aten.arange.default)
def arange_to(end: Any, **options: Any) -> torch.Tensor:
    return arange(0, end, **options)


@decomposes(aten.arange.start, aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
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
    if is_whole:
        size = torch.sym_max((end - start + step - (1 if step > 0 else -1)) // step, 0)
    else:
        size = math.ceil((float(end) - float(start)) / float(step))
    return apply(creation.ramp, [size], start, step, dtype=dtype)
