"""Sums, means and maxima over bags of a table's rows, and their gradients."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import require_same
from ...sizes import Size, require
from ..checks import ensure, in_range
from ..dtypes import cast, highest, widened
from ..padded import Extent, Padded, take
from ..rule import Array, Length, aten, rule

_SUM, _MEAN, _MAX = range(3)


def _bag_forms(
    weight: Form, indices: Form, offsets: Form, mode: int, per_sample_weights: Form | None, include_last_offset: bool
) -> list[Form]:
    require(weight.ndim == 2 and weight.dtype.is_floating_point, f"weight has to be a matrix of floats, got {weight}")
    for given in (indices, offsets):
        message = f"indices and offsets have to be vectors of int32 or int64, but got {given}"
        require(given.ndim == 1 and given.dtype in (torch.int32, torch.int64), message)
    if per_sample_weights:
        message = f"per_sample_weights {per_sample_weights} need mode='sum', the weight's dtype and the input's size"
        require(mode == _SUM and per_sample_weights.dtype == weight.dtype, message)
        require_same(per_sample_weights.sizes, indices.sizes, message)
    require(offsets.sizes[0] >= include_last_offset, "include_last_offset: number of offset should be at least 1")
    sizes = (offsets.sizes[0] - include_last_offset, weight.sizes[1])
    notes = (indices.sizes, sizes[:1], sizes if mode == _MAX else sizes[:1])
    return [dense_form(weight.dtype, sizes), *(dense_form(indices.dtype, note) for note in notes)]


def _totals(rows: Array, values: Array, count: int) -> Array:
    """Sums values by row. A row out of range, negative ones included, is left out."""
    place = jnp.zeros((count, *values.shape[1:]), values.dtype).at[rows]
    return place.add(values, mode="drop", wrap_negative_indices=False)


@rule(
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
    forms=_bag_forms,
    unused=["scale_grad_by_freq", "sparse", "include_last_offset"],
    weight=6,
)
def embedding_bag(
    weight: Padded,
    indices: Padded,
    offsets: Padded,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: Length,
    *,
    outs: Sequence[Extent],
) -> tuple[Array, Array, Array, Array]:
    """Also gives each index's bag, or -1 if it does not count; each bag's size; and the rows of the maxima."""
    starts, (count, width) = offsets.filled(highest(offsets.dtype)), outs[0].capacities
    is_ordered = (offsets.array >= jnp.roll(starts, 1).at[0].set(0)) & (offsets.array <= indices.sizes[0])
    is_ordered &= starts[0] == 0
    ensure(is_ordered, RuntimeError, "offsets have to start at 0, rise, and stay within the input", over=offsets)
    rows = in_range(indices, weight.sizes[0], RuntimeError, "embedding_bag: an index is out of range for the weight")
    bags = jnp.searchsorted(starts, indices.positions(0), side="right") - 1
    bags = indices.where_real(jnp.where((rows != padding_idx) & (bags < outs[0].sizes[0]), bags, -1), -1)
    vectors, sizes = cast(take(weight.array, rows, 0), widened(weight.dtype)), _totals(bags, jnp.ones_like(rows), count)
    if mode != _MAX:
        totals = _totals(bags, vectors if per_sample_weights is None else vectors * per_sample_weights[:, None], count)
        return totals / jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else totals, bags, sizes, sizes
    places, last = jnp.where(bags < 0, count, bags), len(rows) - 1
    maxima = jnp.full((count, width), -jnp.inf, vectors.dtype).at[places].max(vectors, mode="drop")
    winners = jnp.where(vectors < take(maxima, places, 0), last, indices.positions(0)[:, None])
    first = jnp.full((count, width), last, winners.dtype).at[places].min(winners, mode="drop")
    return jnp.where(sizes[:, None] > 0, maxima, 0), bags, sizes, take(rows, first, 0)


def _shares(g: Array, bags: Array, bag_size: Array, mode: int, weights: Array | None) -> Array:
    """What each index gets of its bag's gradient."""
    shares = take(g / cast(bag_size, g.dtype)[:, None] if mode == _MEAN else g, bags, 0)
    return shares if weights is None else shares * weights[:, None]


def _entry_forms(grad: Form, indices: Form) -> list[Form]:
    return [dense_form(torch.int64, (1, *indices.sizes)), dense_form(grad.dtype, (*indices.sizes, grad.sizes[1]))]


@rule(forms=_entry_forms, weight=2)
def bag_entries(
    grad: Array, indices: Array, offset2bag: Array, bag_size: Array, mode: int, weights: Array | None
) -> tuple[Array, Array]:
    """The indices and the values of a sparse gradient."""
    shares = _shares(cast(grad, widened(grad.dtype)), offset2bag, bag_size, mode, weights)
    return indices[None], jnp.where(offset2bag[:, None] < 0, 0, shares)


def _table_form(grad: Form, num_weights: Size) -> Form:
    return dense_form(grad.dtype, (num_weights, grad.sizes[1]))


@rule(aten._embedding_bag_backward, forms=_table_form, unused=["offsets", "sparse", "padding_idx"], weight=6)
def embedding_bag_backward(
    grad: Padded,
    indices: Padded,
    offset2bag: Padded,
    bag_size: Array,
    maximum_indices: Array,
    num_weights: Length,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Array | None,
    *,
    out: Extent,
) -> Array:
    g, count, bags = cast(grad.array, widened(grad.dtype)), out.capacities[0], offset2bag.filled(-1)
    if mode == _MAX:
        rows = grad.where_real(jnp.where(bag_size[:, None] > 0, maximum_indices, count), count)
        return jnp.zeros(out.capacities, g.dtype).at[rows, grad.positions(1)].add(g, mode="drop")
    shares = _shares(g, bags, bag_size, mode, per_sample_weights)
    table = _totals(jnp.where(bags < 0, -1, indices.array), shares, count)
    if not scale_grad_by_freq:
        return table
    # The CPU divides the k-th row that is in use by the frequency of the k-th smallest index, duplicates included.
    uses = _totals(indices.filled(-1), jnp.ones_like(bags), count)
    counted = jnp.searchsorted(jnp.cumsum(uses), jnp.cumsum(uses > 0) - 1, side="right")
    return table / cast(jnp.maximum(take(uses, counted, 0), 1), g.dtype)[:, None]


@rule(
    aten._embedding_bag_per_sample_weights_backward,
    forms=lambda grad, indices: dense_form(grad.dtype, indices.sizes),
    unused=["offsets", "mode", "padding_idx"],
    weight=2,
)
def sample_weights_backward(grad: Padded, weight: Padded, indices: Array, offset2bag: Array) -> Array:
    g, vectors = (x.astype(widened(x.dtype)).filled(0, along=1) for x in (grad, weight))
    return jnp.where(offset2bag < 0, 0, jnp.sum(take(g, offset2bag, 0) * take(vectors, indices, 0), 1))
