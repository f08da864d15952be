"""Boxes on an image, each divided into bins, and a sweep over the pixels that the bins read.

How many pixels a bin reads depends on the size of its box, which is data. So a loop makes one *visit* at a time, in
which each bin reads one pixel. It takes boxes of like size together, in batches: the work then follows the boxes' own
areas, the padding costs nothing, and no more than a batch is held beside the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..dtypes import cast
from ..guards import rounded, stored
from ..padded import Integer, index_dtype, refit, take
from ..rule import Array
from .ordering import sorting_positions

State = TypeVar("State")

#: A batch of boxes has about this many elements of the result. To find a bin's pixel costs as much as some channels.
_BATCH, _CHANNELS_FOR_A_PIXEL = 1 << 18, 16


def _divisor(number: Array | int, like: Array) -> Array:
    """XLA multiplies by the reciprocal of what is broadcast. Near a whole number, that can be a pixel off."""
    return stored(jnp.broadcast_to(cast(number, like.dtype), like.shape))


def _quotient(a: Array, b: int) -> Array:
    """Found wide, so that it rounds as the CPU's does on any back end."""
    wide = cast(a, jnp.float64)
    return cast(wide / _divisor(b, wide), a.dtype)


class Pixels(NamedTuple):
    """Along one axis, bins that read whole pixels. Each array has a row for each box, and may have a column a bin."""

    starts: Array
    ends: Array

    @classmethod
    def of(cls, low: Array, high: Array, bins: int, limit: Integer, is_closed: bool) -> Pixels:
        """With `is_closed`, the pixel at `high` is inside. No bin passes `limit`."""
        low, high = lax.round(low), lax.round(high)
        length = _quotient(jnp.maximum(high - low + is_closed, 1), bins)
        edges = length * lax.iota(low.dtype, bins + 1)
        sides = jnp.floor(edges[:, :-1]), jnp.ceil(edges[:, 1:])
        return cls(*(jnp.clip(cast(side + low, jnp.int32), 0, limit) for side in sides))

    @property
    def lengths(self) -> Array:
        return self.ends - self.starts

    @property
    def visits(self) -> Array:
        return self.lengths.max(1, keepdims=True)

    def at(self, visit: Array) -> tuple[Array, Array, Array]:
        """The position that each bin reads, whether it counts, and its weight."""
        return self.starts + visit, visit < self.lengths, jnp.ones(self.starts.shape, jnp.float32)


class Samples(NamedTuple):
    """Along one axis, bins that interpolate at evenly spaced points. A point takes two visits."""

    starts: Array
    length: Array
    #: How many points a bin has, and how many at its start are known to be off the image.
    points: Array
    skipped: Array
    visits: Array
    size: Array

    @classmethod
    def of(cls, low: Array, extent: Array, bins: int, size: Integer, ratio: int) -> Samples:
        """A `ratio` that is not positive stands for as many points as a bin has pixels."""
        length = _quotient(extent, bins)
        starts = low + length * lax.iota(low.dtype, bins)
        points = jnp.full_like(length, ratio) if ratio > 0 else jnp.ceil(length)
        skipped, needed = jnp.zeros_like(starts), points
        if ratio <= 0:  # points are over half a pixel apart, so however large a box is, few fall on the image
            needed = jnp.where(points > 0, jnp.minimum(points, 2 * size + 8), 0)
            skipped = jnp.where(
                needed < points, jnp.clip(jnp.floor(-starts * points / length) - 4, 0, points - needed), 0
            )
        visits = 2 * cast(needed, jnp.int32)
        return cls(starts, length, _divisor(points, starts), skipped, visits, jnp.full_like(length, size))

    def at(self, visit: Array) -> tuple[Array, Array, Array]:
        point, is_upper = self.skipped + cast(visit >> 1, self.starts.dtype), visit & 1
        # A position and its weight come from different kernels, which must agree on the side of a pixel's edge.
        x = self.starts + rounded((point + 0.5) * self.length / self.points)
        is_inside = (x >= -1) & (x <= self.size)
        x = jnp.clip(x, 0, self.size - 1)
        below = jnp.floor(x)
        position = cast(jnp.minimum(below + is_upper, self.size - 1), jnp.int32)
        return position, is_inside, jnp.where(is_upper, x - below, 1 - (x - below))


class Visit(NamedTuple):
    """One pixel for each bin of a batch. The axes are the box, the bin's row and column, and one for the channels."""

    y: Array
    x: Array
    #: The pixel's row in the table, or one past the end if the bin reads nothing.
    row: Array
    counts: Array
    weight: Array


class Table(NamedTuple):
    """The shape of images whose pixels are the rows of a matrix, so that one read brings all the channels."""

    images: int
    #: The bins of a box, if each has channels of its own; and otherwise 1.
    planes: int
    height: int
    width: int
    channels: int

    @property
    def rows(self) -> int:
        return math.prod(self[:-1])

    def of(self, images: Array) -> Array:
        fitted = refit(images, (self.images, self.channels * self.planes, self.height, self.width))
        pixels = fitted.transpose(0, 2, 3, 1).reshape(self.images, -1, self.channels, self.planes)
        return (pixels if self.planes == 1 else pixels.transpose(0, 3, 1, 2)).reshape(self.rows, self.channels)

    def as_images(self, table: Array) -> Array:
        if self.planes == 1:
            return table.reshape(self.images, self.height, self.width, self.channels).transpose(0, 3, 1, 2)
        return table.reshape(self).transpose(0, 4, 1, 2, 3).reshape(self.images, -1, self.height, self.width)


Side: TypeAlias = Pixels | Samples


class Bins(NamedTuple):
    #: For each box, in one column: which image it is on, and whether it is no padding.
    image: Array
    is_real: Array
    down: Side
    across: Side

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.down.starts.shape, self.across.starts.shape[1]

    @property
    def visits(self) -> Array:
        return jnp.where(self.is_real, self.down.visits * self.across.visits, 0)

    def _visit(self, number: Array, table: Table) -> Visit:
        width = jnp.maximum(self.across.visits, 1)
        y, counts_y, weight_y = (a[:, :, None, None] for a in self.down.at(lax.div(number, width)))
        x, counts_x, weight_x = (a[:, None, :, None] for a in self.across.at(lax.rem(number, width)))
        counts = counts_y & counts_x & (number < self.visits)[..., None, None]
        dtype = index_dtype(table.rows + 1)
        plane = cast(self.image, dtype)[..., None, None] * table.planes
        plane += lax.iota(dtype, table.planes).reshape(*self.shape[1:], 1) if table.planes > 1 else 0
        row = jnp.where(counts, (plane * table.height + y) * table.width + x, table.rows)
        return Visit(y, x, row, counts, weight_y * weight_x)

    def fold(self, table: Table, step: Callable[[State, Visit], State], state: State) -> State:
        """Makes all the visits of these boxes, from top left to bottom right.

        Each is worked out a round ahead, or XLA would do that again for each channel. It crashes on a barrier here.
        """

        def one_round(number: Array, carried: tuple[State, Visit]) -> tuple[State, Visit]:
            return step(*carried), self._visit(number + 1, table)

        first = jnp.int32(0)
        return lax.fori_loop(first, self.visits.max(), one_round, (state, self._visit(first, table)))[0]

    def in_batches(self, channels: int, step: Callable[[State, Bins, Array | slice], State], state: State) -> State:
        """Gives `step` each batch, with its boxes' positions. One past the end stands for no box."""
        boxes, *bins = self.shape
        size = max(_BATCH // (math.prod(bins) * (channels + _CHANNELS_FOR_A_PIXEL)), 1)
        if boxes <= size:
            return step(state, self, slice(None))
        visits = self.visits[:, 0]
        order = jnp.pad(sorting_positions(-visits, 0), (0, -boxes % size), constant_values=boxes).reshape(-1, size)

        def batch(number: Array, state: State) -> State:
            positions = order[number]
            chosen = jax.tree.map(lambda array: take(array, positions, 0), self)
            return step(state, chosen._replace(is_real=chosen.is_real & (positions < boxes)[:, None]), positions)

        return lax.fori_loop(0, -(-(visits > 0).sum() // size), batch, state)
