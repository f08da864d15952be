"""Quantiles. PyTorch's C++ for them reads the sizes, and checks a tensor of fractions only on the CPU."""

import functools

import torch

from ...record.dispatch import call
from ...record.tensor import DynamicTensor, LimberTensor
from ...replay.calls import composite

aten = torch.ops.aten
Tensor = torch.Tensor
_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round, "linear": None, "midpoint": None}


def _quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    skips_nan: bool,
) -> Tensor:
    if isinstance(q, LimberTensor) and q.is_floating_point():
        call(aten._assert_async.msg, ((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    is_fine = isinstance(q, LimberTensor) and q.dim() <= 1 and q.dtype == x.dtype if torch.is_tensor(q) else 0 <= q <= 1
    is_fine &= x.dtype in (torch.float32, torch.float64) and interpolation in _ROUNDINGS
    if not (is_fine and isinstance(x, DynamicTensor) and x.dim()):
        return NotImplemented
    call(aten._assert_async.msg, x.new_full((), x.numel(), dtype=torch.int64), "quantile() input must be non-empty")
    fractions = q if torch.is_tensor(q) else x.new_full((), q)
    ordered = (x.flatten() if dim is None else x.movedim(dim, -1)).sort()[0]
    numbers = (~ordered.isnan()).sum(-1, keepdim=True)
    ranks = fractions * (numbers - 1).clamp(min=0)
    if not skips_nan:  # a NaN sorts last, and is then the answer
        ranks = torch.where(ordered.isnan().any(-1, keepdim=True), numbers, ranks)
    if rounding := _ROUNDINGS[interpolation]:
        found = ordered.gather(-1, rounding(ranks).long())
    else:
        below, above = (ordered.gather(-1, ends.long()) for ends in (ranks, ranks.ceil()))
        found = below.lerp(above, ranks.frac() if interpolation == "linear" else 0.5)
    found = found.movedim(-1, 0)
    if keepdim:
        found = found[(..., *[None] * x.dim())] if dim is None else found.unsqueeze(dim % x.dim() + 1)
    return found if fractions.dim() else found[0]


composite(aten.quantile.default, aten.quantile.scalar)(functools.partial(_quantile, skips_nan=False))
composite(aten.nanquantile.default, aten.nanquantile.scalar)(functools.partial(_quantile, skips_nan=True))
