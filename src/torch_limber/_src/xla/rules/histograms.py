"""Histograms."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import require_same
from ...sizes import Size, require
from ..checks import ensure
from ..dtypes import cast, widened
from ..padded import Extent, Padded, refit
from ..pointwise import quotient, rounded
from ..rule import Array, Length, Scalar, aten, rule
from .reductions import extreme
from .searching import insertion_points


def _span(x: Padded, low: Scalar, high: Scalar, is_given: Array | bool) -> tuple[Array, Array]:
    """The ends that were given, or else those of the elements."""
    is_given = is_given | (x.count() == 0)
    ends = (
        jnp.where(is_given, cast(end, x.dtype), extreme(x, None, bool(i)).ravel()[0])
        for i, end in enumerate((low, high))
    )
    low, high = ends
    ensure(jnp.isfinite(low) & jnp.isfinite(high), RuntimeError, "the range of a histogram is not finite")
    ensure(~(low > high), RuntimeError, "the range of a histogram must not end before it starts")
    return low, high


@rule(aten.histc, sizes=lambda bins: (bins,), weight=8)
def histc(x: Padded, bins: Length, min: Scalar, max: Scalar, *, out: Extent) -> Array:
    dtype, x = x.dtype, x.astype(widened(x.dtype))
    low, high = _span(x, min, max, min != max)
    low, high = rounded(low - (low == high), dtype), rounded(high + (low == high), dtype)
    offsets = rounded(rounded(x.array - low, dtype) * bins, dtype)
    places = jnp.minimum(cast(rounded(quotient(offsets, rounded(high - low, dtype)), dtype), jnp.int32), bins - 1)
    is_inside = x.where_real((x.array >= low) & (x.array <= high), False)
    return jnp.zeros(out.capacities, jnp.int64).at[jnp.where(is_inside, places, out.capacities[0])].add(1, mode="drop")


def _edge_form(x: Form, bins: Size) -> Form:
    require(bins > 0, f"torch.histogram(): bins must be > 0, but got {bins}")
    return dense_form(x.dtype, [bins + 1])


@rule(forms=_edge_form)
def even_edges(x: Padded, bins: Length, low: Scalar, high: Scalar, *, out: Extent) -> Array:
    """The edges of equal bins, as `linspace` gives them. Without ends they cover the elements."""
    low, high = _span(x, 0, 1, False) if low is None else _span(x, low, high, True)
    low, high = low - 0.5 * (low == high), high + 0.5 * (low == high)
    step, steps = quotient(high - low, bins), cast(out.positions(0), x.dtype)
    return jnp.where(steps < (bins + 1) // 2, low + step * steps, high - step * (bins - steps))


def _counts_form(x: Form, edges: Sequence[Form], weight: Form | None) -> Form:
    if x.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f'"histogram" not implemented for {x.dtype}')
    for along in edges:
        require(along.dtype == x.dtype, f"torch.histogram: the bins have the dtype {along.dtype}, not {x.dtype}")
        require(along.ndim == 1, "torch.histogram: the bins must have one dimension")
        require(along.sizes[0] > 1, "torch.histogram(): bins must be > 0")
    if weight:
        require(weight.dtype == x.dtype, f"torch.histogram: the weight has the dtype {weight.dtype}, not {x.dtype}")
        require_same(weight.sizes, x.sizes[:-1], "torch.histogram: there must be one weight for each point")
    return dense_form(x.dtype, [along.sizes[0] - 1 for along in edges])


@rule(forms=_counts_form, weight=16)
def histogram(x: Padded, edges: Sequence[Padded], weight: Array | None, density: bool, *, out: Extent) -> Array:
    """Of points whose coordinates lie along the last axis. A bin has its left edge, and the last bin has both."""
    places, volumes = [], jnp.ones((), x.dtype)
    for axis, along in enumerate(edges):
        values, last = x.array[..., axis : axis + 1], along.sizes[0] - 1
        place = jnp.minimum(insertion_points(along, values, right=True), last) - 1
        is_inside = x.where_real((values >= along.array[0]) & (values <= along.array[last]), False, range(x.ndim - 1))
        places.append(jnp.where(is_inside, place, out.capacities[axis])[..., 0])
        volumes = volumes[..., None] * refit(jnp.roll(along.array, -1) - along.array, [out.capacities[axis]])
    counts = jnp.zeros(out.capacities, x.dtype).at[tuple(places)].add(1 if weight is None else weight, mode="drop")
    return counts / jnp.sum(counts) / volumes if density else counts
