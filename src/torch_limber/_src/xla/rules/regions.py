"""Pooling boxes of an image to a fixed size, by interpolation, by the maximum or by the mean, and the gradients.

A box is a row: its image, and then left, top, right and bottom. In the position-sensitive forms, each bin reads
channels of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import Shape, require_same
from ...sizes import Size, equal, require, require_equal
from ..checks import ensure
from ..dtypes import cast, widened
from ..guards import rounded
from ..padded import Extent, Integer, Padded, refit, take
from ..rule import Array, Lengths, Scalar, rule
from .bins import Bins, Pixels, Samples, Table, Visit

#: Points in a box that is at least a pixel wide; points between the pixels' centres; or whole pixels.
Reading: TypeAlias = Literal["points", "aligned points", "pixels"]


def _pooled_sizes(sizes: Sequence[Size], dtype: torch.dtype, boxes: Form, bins: Sequence[int], planes: int) -> Shape:
    require(len(sizes) == 4, f"input must have shape as Tensor[N, C, H, W], but got {list(sizes)}")
    require(boxes.ndim == 2, f"rois must have shape as Tensor[K, 5], but got {boxes}")
    require_equal(boxes.sizes[1], 5, f"rois must have shape as Tensor[K, 5], but got {boxes}")
    require(dtype == boxes.dtype, f"input should have the same type as rois, but got {dtype} and {boxes.dtype}")
    if not dtype.is_floating_point:
        raise NotImplementedError(f"pooling of regions is not implemented for {dtype}")
    require(min(bins) > 0, f"the output size must be positive, but got {list(bins)}")
    require(equal(sizes[1] % planes, 0), "input channels must be a multiple of pooling height * pooling width")
    return boxes.sizes[0], sizes[1] // planes, *bins


def _mean_form(x: Form, boxes: Form, bins: Sequence[int], planes: int = 1) -> Form:
    return dense_form(x.dtype, _pooled_sizes(x.sizes, x.dtype, boxes, bins, planes))


def _gradient_form(grad: Form, boxes: Form, sizes: Sequence[Size], bins: Sequence[int], planes: int = 1) -> Form:
    expected = _pooled_sizes(sizes, grad.dtype, boxes, bins, planes)
    require_same(grad.sizes, expected, f"Expected a gradient of sizes {list(expected)}, but got {grad}")
    return dense_form(grad.dtype, sizes)


def _sides(boxes: Padded, scale: Scalar) -> list[tuple[Array, Array]]:
    """Where each box starts and ends in the image's pixels: down, and across."""
    dtype = widened(boxes.dtype)
    corners = cast(boxes.array, dtype) * cast(scale, dtype)
    return [(corners[:, low, None], corners[:, low + 2, None]) for low in (2, 1)]


def _owners(boxes: Padded, images: Extent) -> tuple[Array, Array]:
    """Each box's image, and whether the box is one to read."""
    image, is_real = cast(boxes.array[:, :1], jnp.int32), boxes.positions(0) < boxes.sizes[0]
    is_fine = (image >= 0) & (image < images.sizes[0])
    ensure(is_fine | ~is_real, IndexError, "the batch index of a box is out of range")
    return image, is_real & is_fine & (images.count((2, 3)) > 0)


def _averaging(
    boxes: Padded, images: Extent, scale: Scalar, bins: Sequence[int], reading: Reading, ratio: int, margin: int = 0
) -> tuple[Bins, Array]:
    """The bins, and what the sum of each is divided by. Whole pixels stop `margin` short of the image's end."""
    axes = zip(_sides(boxes, scale), bins, images.sizes[2:])
    if reading == "pixels":
        rows, columns = (Pixels.of(*side, count, jnp.maximum(size - margin, 0), False) for side, count, size in axes)
        areas = rows.lengths[:, None, :, None] * columns.lengths[:, None, None, :]
        return Bins(*_owners(boxes, images), rows, columns), cast(jnp.maximum(areas, 1), widened(boxes.dtype))

    def samples(low: Array, high: Array, count: int, size: Integer) -> Samples:
        if reading == "points":
            return Samples.of(low, jnp.maximum(high - low, 1), count, size, ratio)
        low, high = rounded(low - 0.5), rounded(high - 0.5)
        return Samples.of(low, high - low, count, size, ratio)

    down, across = (samples(*side, count, size) for side, count, size in axes)
    return Bins(*_owners(boxes, images), down, across), down.points[:, None, :, None] * across.points[:, None, None, :]


def _table(images: Extent, planes: int, channels: int) -> Table:
    return Table(images.capacities[0], planes, *images.capacities[2:], channels)  # type: ignore[call-arg]


def _gathered(
    bins: Bins, table: Table, images: Array, step: Callable[..., list[Array]], starts: Sequence[Array]
) -> list[Array]:
    """Folds each bin's pixels into some scalars, for each channel. `step` takes a visit, its pixels and the scalars."""
    rows = table.of(images)

    def fill(results: list[Array], batch: Bins, positions: Array | slice) -> list[Array]:
        fresh = [jnp.full((*batch.shape, table.channels), start) for start in starts]
        found = batch.fold(table, lambda state, visit: step(visit, take(rows, visit.row[..., 0], 0), *state), fresh)
        return [whole.at[positions].set(jnp.moveaxis(part, 3, 1), mode="drop") for whole, part in zip(results, found)]

    shape = bins.shape[0], table.channels, *bins.shape[1:]
    return bins.in_batches(table.channels, fill, [jnp.full(shape, start) for start in starts])


def _weighted(visit: Visit, values: Array) -> Array:
    return jnp.where(visit.counts, cast(values, widened(values.dtype)) * visit.weight, 0)


@rule(forms=_mean_form, weight=32)
def region_means(
    x: Padded,
    boxes: Padded,
    scale: Scalar,
    bins: Sequence[int],
    reading: Reading,
    ratio: int = 0,
    planes: int = 1,
    is_nan_if_empty: bool = False,
    *,
    out: Extent,
) -> Array:
    """torchvision leaves an image's last row and column out of a mean of whole pixels, but not out of its gradient."""
    divided, divisors = _averaging(boxes, x, scale, bins, reading, ratio, margin=1)
    table, zero = _table(x, planes, out.capacities[1]), jnp.zeros((), divisors.dtype)
    [sums] = _gathered(divided, table, x.array, lambda visit, values, total: [total + _weighted(visit, values)], [zero])
    return sums / (divisors if is_nan_if_empty else jnp.maximum(divisors, 1))


@rule(forms=_gradient_form, weight=48)
def region_means_backward(
    grad: Padded,
    boxes: Padded,
    scale: Scalar,
    sizes: Lengths,
    bins: Sequence[int],
    reading: Reading,
    ratio: int = 0,
    planes: int = 1,
    *,
    out: Extent,
) -> Array:
    divided, divisors = _averaging(boxes, out, scale, bins, reading, ratio)
    table = _table(out, planes, grad.capacities[1])
    shares = cast(refit(grad.array, (*grad.capacities[:2], *bins)), divisors.dtype) / divisors

    def spread(rows: Array, batch: Bins, positions: Array | slice) -> Array:
        own = jnp.moveaxis(shares.at[positions].get(mode="clip"), 1, 3)
        return batch.fold(table, lambda rows, at: rows.at[at.row[..., 0]].add(own * at.weight, mode="drop"), rows)

    zeros = jnp.zeros((table.rows, table.channels), shares.dtype)
    return table.as_images(divided.in_batches(table.channels, spread, zeros))


def _maxima_forms(x: Form, boxes: Form, bins: Sequence[int]) -> list[Form]:
    form = _mean_form(x, boxes, bins)
    return [form, dense_form(torch.int32, form.sizes)]


@rule(forms=_maxima_forms, weight=32)
def region_maxima(x: Padded, boxes: Padded, scale: Scalar, bins: Sequence[int]) -> tuple[Array, Array]:
    """Also gives where in its image each maximum first occurs, or -1. A NaN is passed over, and an empty bin is 0."""
    axes = zip(_sides(boxes, scale), bins, x.sizes[2:])
    rows, columns = (Pixels.of(*side, count, size, True) for side, count, size in axes)

    def step(visit: Visit, values: Array, best: Array, place: Array) -> list[Array]:
        is_better = visit.counts & (values > best)
        here = cast(visit.y * x.sizes[3] + visit.x, jnp.int32)
        return [jnp.where(is_better, values, best), jnp.where(is_better, here, place)]

    starts = cast(float(jnp.finfo(jnp.float32).min), x.dtype), jnp.int32(-1)
    divided = Bins(*_owners(boxes, x), rows, columns)
    best, place = _gathered(divided, _table(x, 1, x.capacities[1]), x.array, step, starts)
    return jnp.where((rows.lengths > 0)[:, None, :, None] & (columns.lengths > 0)[:, None, None, :], best, 0), place


def _maxima_gradient_form(grad: Form, boxes: Form, places: Form, sizes: Sequence[Size], bins: Sequence[int]) -> Form:
    require_same(places.sizes, grad.sizes, f"Expected positions of the sizes of {grad}, but got {places}")
    return _gradient_form(grad, boxes, sizes, bins)


@rule(forms=_maxima_gradient_form, weight=8)
def region_maxima_backward(
    grad: Padded, boxes: Padded, places: Padded, sizes: Lengths, bins: Sequence[int], *, out: Extent
) -> Array:
    image, is_real = (column[..., None, None] for column in _owners(boxes, out))
    place = jnp.where(is_real, cast(places.filled(-1), jnp.int32), -1)
    y, x = jnp.divmod(place, cast(jnp.maximum(out.sizes[3], 1), jnp.int32))
    plane = cast(image, jnp.int64) * out.capacities[1] + grad.positions(1)
    zeros = jnp.zeros(math.prod(out.capacities), widened(grad.dtype))
    flat = jnp.where(place >= 0, (plane * out.capacities[2] + y) * out.capacities[3] + x, len(zeros))
    return zeros.at[flat].add(cast(grad.array, zeros.dtype), mode="drop").reshape(out.capacities)
