"""Sorting, and the elements of a given rank."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from ...graph import Form
from ...layout.shapes import Shape, wrap_dim
from ...sizes import Size, require
from ...torch_internals.operators import Packet
from ..dtypes import cast, is_float
from ..padded import Extent, Integer, Padded
from ..rule import Array, Axis, Length, aten, rule
from .ordering import first_positions, picked, ranked, sorted_elements, sorting_positions
from .reductions import ensure_elements, reduced_twice, reduction, total
from .scans import same_sizes_twice

#: What it costs to sort, for each element.
SORTING = 64


@rule(aten.sort, sizes=same_sizes_twice, unused=["stable"], weight=SORTING)
def sort(x: Padded, dim: Axis, descending: bool) -> tuple[Array, Array]:
    positions = sorting_positions(ranked(x, dim, descending), dim)
    return picked(x.array, positions, dim), positions


def _top_sizes(x: Form, k: Size, dim: int) -> list[Shape]:
    dim = wrap_dim(dim, x.ndim)
    require(k >= 0, "selected index k out of range")
    require(k <= (x.sizes or (1,))[dim], "selected index k out of range")
    return [tuple(k if axis == dim else size for axis, size in enumerate(x.sizes))] * 2


@rule(aten.topk, sizes=_top_sizes, unused=["sorted"], weight=8)
def topk(x: Padded, k: Length, dim: Axis, largest: bool, *, outs: Sequence[Extent]) -> tuple[Array, Array]:
    positions = first_positions(ranked(x, dim, largest), dim, (outs[0].capacities or (1,))[dim])
    return picked(x.array, positions, dim), positions


def _of_rank(x: Padded, rank: Integer, dim: int) -> tuple[Array, Array]:
    ranks = jnp.broadcast_to(rank, [1 if axis == dim else capacity for axis, capacity in enumerate(x.capacities)])
    position = picked(sorting_positions(ranked(x, dim), dim), ranks, dim)
    return picked(x.array, position, dim), position


def _kth_sizes(x: Form, k: Size, dim: int, keepdim: bool) -> list[Shape]:
    size = (x.sizes or (1,))[wrap_dim(dim, x.ndim)]
    require(size > 0, f"kthvalue(): Expected reduction dim {dim} to have non-zero size.", IndexError)
    for condition in (k >= 1, k <= size):
        require(condition, f"kthvalue(): selected number k out of range for dimension {dim}")
    return reduced_twice(x, dim, keepdim)


@reduction(aten.kthvalue, sizes=_kth_sizes, weight=SORTING)
def kthvalue(x: Padded, k: Length, dim: Axis) -> tuple[Array, Array]:
    return _of_rank(x, k - 1, dim)


def _medians(op: Packet, skips_nan: bool) -> None:
    def middle(x: Padded, dim: int) -> Array:
        """The rank of the lower median. NaNs sort last, so the first one's rank is the count of the others."""
        size = x.sizes[dim]
        numbers = total(x.like(~jnp.isnan(x.array)), [dim])
        if skips_nan:
            return (jnp.where(numbers > 0, numbers, size) - 1) // 2
        return jnp.where(numbers < size, numbers, (size - 1) // 2)

    @reduction(op.default, weight=SORTING)
    def overall(x: Padded) -> Array:
        x = x.flattened()
        of_nothing = jnp.nan if is_float(x.dtype) else jnp.iinfo(x.dtype).min * (x.dtype.itemsize > 2)
        return jnp.where(x.count() > 0, picked(sorted_elements(x, 0), middle(x, 0), 0), cast(of_nothing, x.dtype))

    @reduction(op.dim, sizes=reduced_twice, weight=SORTING)
    def along(x: Padded, dim: Axis) -> tuple[Array, Array]:
        ensure_elements(x, dim, "median")
        return _of_rank(x, middle(x, dim), dim)


_medians(aten.median, skips_nan=False)
_medians(aten.nanmedian, skips_nan=True)


def starts_of_runs(x: Padded, axis: int) -> Array:
    """Which elements differ from the one before."""
    return (x.array != jnp.roll(x.array, 1, axis)) | (x.positions(axis) == 0)


@reduction(aten.mode, sizes=reduced_twice, weight=SORTING)
def mode(x: Padded, dim: Axis) -> tuple[Array, Array]:
    """The least of the most common values, and where it last occurs."""
    ensure_elements(x, dim, "mode")
    order = sorting_positions(ranked(x, dim), dim)
    starts = starts_of_runs(x.like(picked(x.array, order, dim)), dim)
    repeats = x.positions(dim) - lax.cummax(jnp.where(starts, x.positions(dim), 0), dim)
    position = picked(order, first_positions(ranked(x.like(repeats), dim, descending=True), dim, 1), dim)
    return picked(x.array, position, dim), position
