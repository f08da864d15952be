"""`histogram` and `histogramdd`, as edges and a count; and `histc` of integers."""

from collections.abc import Sequence
from types import NotImplementedType

import torch

from ...record.dispatch import decomposes
from ...record.recorder import apply
from ...torch_internals.symbolic import check
from ...xla.rules import histograms

aten = torch.ops.aten
Tensor = torch.Tensor


def _check_points(x: Tensor, bins: Sequence[int] | Sequence[Tensor]) -> None:
    check(x.dim() >= 2, RuntimeError, "torch.histogramdd: input tensor should have at least 2 dimensions")
    check(x.shape[-1] == len(bins), RuntimeError, "torch.histogramdd: there must be bins for each coordinate")


@decomposes(aten.histc)
def of_integers(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor | NotImplementedType:
    """CUDA takes them, and Transformers counts each expert's tokens so on any device but the CPU."""
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        return NotImplemented
    return torch.histc(x.double(), bins, min, max).to(x.dtype)


@decomposes(aten._histogramdd_bin_edges)
def edges_of(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: Tensor | bool | None
) -> list[Tensor]:
    _check_points(x, bins)
    ends = [None] * (2 * len(bins)) if range is None else range
    check(len(ends) == 2 * len(bins), RuntimeError, f"torch.histogramdd: range should have {2 * len(bins)} elements")
    return [apply(histograms.even_edges, x[..., i], count, *ends[2 * i : 2 * i + 2]) for i, count in enumerate(bins)]


@decomposes(aten._histogramdd_from_bin_tensors)
def from_edges(x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False) -> Tensor:
    _check_points(x, bins)
    return apply(histograms.histogram, x, bins, weight, density)


@decomposes(aten._histogramdd_from_bin_cts)
def from_counts(
    x: Tensor,
    bins: Sequence[int],
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:
    return from_edges(x, edges_of(x, bins, range=range), weight=weight, density=density)


@decomposes(aten.histogram)
def histogram(
    x: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    points, weight = x.reshape(-1)[:, None], None if weight is None else weight.reshape(-1)
    edges = bins.clone() if isinstance(bins, Tensor) else edges_of(points, [bins], range=range)[0]
    return from_edges(points, [edges], weight=weight, density=density), edges
