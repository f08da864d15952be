"""Windows along one axis, of which pooling and resampling are made: each output element reads a few input elements.

An operator over several axes takes them one at a time. An element outside a window is never multiplied by zero, so
neither padding nor a NaN reaches a result that does not read it.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..backend import target
from ..dtypes import cast, lowest
from ..padded import Extent, Integer, index_dtype, take

#: Windows up to this wide are unrolled, which lets XLA fuse them.
MOST_UNROLLED = 12
#: Up to this many taps are a gather each. XLA fuses those, and is many times slower to reduce along a short axis.
_MOST_GATHERS = 4


def per_axis(values: int | Sequence[int], rank: int, name: str) -> tuple[int, ...]:
    """An argument that gives one int for all of the spatial axes, or one for each."""
    values = list(values) if isinstance(values, Sequence) else [values]
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must either be a single int, or a tuple of {rank} ints, but got {values}")
    return tuple(map(int, values * rank if len(values) == 1 else values))


def along(array: jax.Array, axis: int, ndim: int) -> jax.Array:
    """`array`, shaped so that its first axis broadcasts against `axis` of an array with `ndim` axes."""
    return array.reshape(array.shape + (1,) * (ndim - axis - array.ndim))


@dataclasses.dataclass(frozen=True, eq=False)
class Taps:
    """Windows of any kind. Row `i` of each array describes the window of output `i`."""

    axis: int
    #: The positions that are read, or None if there is one window, which is the whole axis.
    index: jax.Array | None
    #: Which of them count, or None for all.
    valid: jax.Array | None = None
    weights: jax.Array | None = None

    def _read(self, array: jax.Array) -> jax.Array:
        return jnp.expand_dims(array, self.axis) if self.index is None else take(array, self.index, self.axis)

    def _weighted(self, windows: jax.Array, otherwise: ArrayLike = 0) -> jax.Array:
        if self.weights is not None:
            windows = windows * along(cast(self.weights, windows.dtype), self.axis, windows.ndim)
        if self.valid is None:
            return windows
        return jnp.where(along(self.valid, self.axis, windows.ndim), windows, cast(otherwise, windows.dtype))

    def _column(self, place: int) -> Taps:
        index, valid, weights = (x if x is None else x[:, place, None] for x in (self.index, self.valid, self.weights))
        return Taps(self.axis, index, valid, weights)

    def sum(self, array: jax.Array) -> jax.Array:
        if self.index is not None and 1 < (width := self.index.shape[1]) <= _MOST_GATHERS:
            return functools.reduce(operator.add, (self._column(place).sum(array) for place in range(width)))
        windows = self._weighted(self._read(array))
        return windows.squeeze(self.axis + 1) if windows.shape[self.axis + 1] == 1 else windows.sum(self.axis + 1)

    def spread(self, array: jax.Array, capacity: int) -> jax.Array:
        """The transpose of `sum`. The padding of `array` must hold zeros."""
        windows = self._weighted(jnp.expand_dims(array, self.axis + 1))
        shape = (*array.shape[: self.axis], capacity, *array.shape[self.axis + 1 :])
        if self.index is None:
            return jnp.broadcast_to(windows.squeeze(self.axis), shape)
        return jnp.zeros(shape, array.dtype).at[(*[slice(None)] * self.axis, self.index)].add(windows, mode="clip")

    def max(self, array: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each window's maximum, and the label of its first maximum or its last NaN. Labels rise along the axis."""
        windows, axis = self._weighted(self._read(array), lowest(array.dtype)), self.axis + 1
        labels, highest = self._read(jnp.broadcast_to(labels, array.shape)), target().extremes(windows, axis, True)
        none = jnp.iinfo(labels.dtype).max
        first = self._weighted(jnp.where(windows == highest, labels, none), none).min(axis)
        last_nan = jnp.where(windows != windows, labels, -1).max(axis)
        return highest.squeeze(axis), jnp.where(last_nan < 0, first, last_nan)


def between(starts: jax.Array, ends: Integer, width: int, axis: int, step: int = 1) -> Taps:
    """Windows that hold at most `width` of the positions from a start up to an end. Negative ones do not count."""
    index = starts[:, None] + step * lax.iota(starts.dtype, width)
    return Taps(axis, index, (index >= 0) & (index < jnp.asarray(ends)[..., None]))


def whole(x: Extent, axis: int) -> Taps:
    return Taps(axis, None, x.positions(axis).reshape(1, -1) < x.sizes[axis] if x.is_padded(axis) else None)


@dataclasses.dataclass(frozen=True)
class Window:
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def starts(self, count: int) -> jax.Array:
        return lax.iota(index_dtype(count * self.stride + self.span), count) * self.stride - self.padding

    def over(self, x: Extent, axis: int, count: int) -> Sliding | Taps:
        if self.kernel <= MOST_UNROLLED:
            return Sliding(self, x, axis, count)
        return between(self.starts(count), x.sizes[axis], self.kernel, axis, self.dilation)


@dataclasses.dataclass(frozen=True, eq=False)
class Sliding:
    """`count` narrow windows at a constant stride. They do what `Taps` do, with slices in place of a gather."""

    window: Window
    x: Extent
    axis: int
    count: int

    def _pad(self, array: jax.Array, value: ArrayLike, low: int, length: int, interior: int = 0) -> jax.Array:
        high = length - low - (array.shape[self.axis] - 1) * (interior + 1) - 1
        config = [(low, high, interior) if axis == self.axis else (0, 0, 0) for axis in range(array.ndim)]
        return lax.pad(array, cast(value, array.dtype), config)

    def slices(self, array: jax.Array, outside: ArrayLike) -> list[jax.Array]:
        """For each place in the window, the element there in every window."""
        window, reach = self.window, (self.count - 1) * self.window.stride + 1
        array = self.x.where_real(array, outside, along=self.axis)
        array = self._pad(array, outside, window.padding, reach + window.span - 1)
        offsets = range(0, window.span, window.dilation)
        return [lax.slice_in_dim(array, offset, offset + reach, window.stride, self.axis) for offset in offsets]

    def unslice(self, parts: Sequence[jax.Array], capacity: int) -> jax.Array:
        """The transpose of `slices`."""
        window = self.window
        lows = range(-window.padding, window.span - window.padding, window.dilation)
        length = max(capacity, window.span)
        placed = (self._pad(part, 0, low, length, window.stride - 1) for part, low in zip(parts, lows))
        return lax.slice_in_dim(functools.reduce(operator.add, placed), 0, capacity, axis=self.axis)

    def sum(self, array: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, self.slices(array, 0))

    def spread(self, array: jax.Array, capacity: int) -> jax.Array:
        return self.unslice([array] * self.window.kernel, capacity)

    def max(self, array: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        (best, found), *others = zip(self.slices(array, lowest(array.dtype)), self.slices(labels, -1))
        for value, label in others:
            is_better = (value > best) | (value != value) | (found < 0)
            best, found = jnp.maximum(best, value), jnp.where(is_better, label, found)
        return best, found
