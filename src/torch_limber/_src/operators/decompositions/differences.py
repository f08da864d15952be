"""Differences, integrals and covariances, for dynamic tensors. PyTorch's C++ for them reads the sizes."""

import torch

from ...layout.shapes import wrap_dim
from ...record.sizes_as_ints import when_dynamic

Tensor = torch.Tensor


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All elements but the last, and the one after each. One slice serves both, so their sizes are provably equal."""
    index = (*[slice(None)] * wrap_dim(dim, x.dim()), slice(-1))
    return x[index], x.roll(-1, dim)[index]


@when_dynamic(torch.diff, Tensor.diff)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    parts = [part for part in (prepend, input, append) if part is not None]
    if n <= 0 or not input.dim() or any(part.dim() != input.dim() for part in parts):
        return NotImplemented
    x = torch.cat(parts, dim) if len(parts) > 1 else input
    for _ in range(n):
        earlier, later = _neighbours(x, dim)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@when_dynamic(torch.trapezoid, torch.trapz)
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    if not y.dim() or y.dtype == torch.bool:
        return NotImplemented
    left, right = _neighbours(y, dim)
    if x is None:
        return (left + right).sum(dim) * (0.5 if dx is None else dx / 2)
    if dx is not None or x.dtype == torch.bool or x.dim() != y.dim():
        return NotImplemented
    start, end = _neighbours(x, dim)
    return ((left + right) * (end - start)).sum(dim) / 2


@when_dynamic(torch.cov, Tensor.cov)
def cov(input: Tensor, *, correction: int = 1) -> Tensor:
    if input.dim() not in (1, 2) or input.dtype == torch.bool:
        return NotImplemented
    rows = input[None] if input.dim() == 1 else input
    count = torch.full((), rows.shape[1], device=rows.device)
    centred = rows - rows.sum(1, keepdim=True) / count
    products = (centred * centred.conj()).sum() if input.dim() == 1 else (centred @ centred.mH).squeeze()
    return products / (count - correction).clamp(min=0)


@when_dynamic(torch.corrcoef, Tensor.corrcoef)
def corrcoef(input: Tensor) -> Tensor:
    covariances = NotImplemented if input.is_complex() else cov(input)
    if covariances is NotImplemented:
        return NotImplemented
    if not covariances.dim():
        return covariances / covariances
    deviations = covariances.diagonal().sqrt()
    return (covariances / deviations[:, None] / deviations).clamp(-1, 1)
