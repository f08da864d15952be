"""Arrays whose axes have a static capacity and a run-time size. Elements past the size are garbage, NaN included.

An empty axis has the capacity 1, so a rule never meets an array without elements unless it asks for exact sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from . import float8
from .dtypes import cast

Along: TypeAlias = int | Iterable[int] | None
#: An int, or a weakly typed traced scalar where it differs from run to run.
Integer: TypeAlias = int | jax.Array


def index_dtype(capacity: int) -> type:
    return jnp.int32 if capacity < 2**31 else jnp.int64


@dataclasses.dataclass(frozen=True, eq=False)
class Extent:
    """The dtype, sizes and capacities of an array."""

    dtype: np.dtype
    sizes: tuple[Integer, ...]
    capacities: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def is_padded(self, axis: int) -> bool:
        return not isinstance(size := self.sizes[axis], int) or size != self.capacities[axis]

    def is_one(self, axis: int) -> bool:
        return isinstance(size := self.sizes[axis], int) and size == 1

    def axes(self, along: Along = None) -> list[int]:
        along = range(self.ndim) if along is None else [along] if isinstance(along, int) else along
        return [axis % self.ndim for axis in along]

    def count(self, along: Along = None) -> Integer:
        """The number of real elements along some axes, or along all."""
        return functools.reduce(operator.mul, (self.sizes[axis] for axis in self.axes(along)), 1)

    def positions(self, axis: int) -> jax.Array:
        """0, 1, 2, ... along one axis, shaped to broadcast against the array."""
        axis %= self.ndim
        shape = [capacity if a == axis else 1 for a, capacity in enumerate(self.capacities)]
        return lax.broadcasted_iota(index_dtype(math.prod(self.capacities)), shape, axis)

    def flat_positions(self, along: Along = None) -> jax.Array:
        """Each element's row-major index among the real elements of some axes, or of all."""
        index = jnp.zeros((1,) * self.ndim, index_dtype(math.prod(self.capacities)))
        for axis in self.axes(along):
            index = index * self.sizes[axis] + self.positions(axis)
        return index

    def mask(self, along: Along = None) -> jax.Array | None:
        """Which elements are real, shaped to broadcast against the array. None if those axes have no padding."""
        masks = [self.positions(axis) < self.sizes[axis] for axis in self.axes(along) if self.is_padded(axis)]
        return functools.reduce(operator.and_, masks) if masks else None

    def where_real(self, array: jax.Array, otherwise: ArrayLike, along: Along = None) -> jax.Array:
        """`array`, which broadcasts against this extent, with `otherwise` in place of the padding."""
        mask = self.mask(along)
        if mask is None:
            return array
        shape = jnp.broadcast_shapes(mask.shape, array.shape)  # as `jnp.where` does, in a third of the time to trace
        mask, array, other = (_broadcast(x, shape) for x in (mask, array, cast(otherwise, array.dtype)))
        return float8.moved(functools.partial(lax.select, mask), array, other)


def _broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Padded(Extent):
    array: jax.Array
    #: What the rule that made the array also knew about it, and a later one may use to save work.
    hint: Hint

    def __init__(self, array: jax.Array, sizes: Sequence[Integer], hint: Hint = None) -> None:
        super().__init__(array.dtype, tuple(sizes), array.shape)
        object.__setattr__(self, "array", array)
        object.__setattr__(self, "hint", hint)

    @property
    def unmerged(self) -> Unmerged | None:
        return self.hint if isinstance(self.hint, Unmerged) else None

    def is_within(self, size: Integer) -> bool:
        """Whether each real element is known to be a position on an axis of this size."""
        return isinstance(self.hint, Coordinates) and all(
            limit is size or (type(limit) is type(size) is int and limit <= size) for limit in self.hint.sizes
        )

    def sums(self, axis: int, dtype: DTypeLike) -> jax.Array:
        """The sums along an axis, which stays with the size 1."""
        if isinstance(self.hint, Summed) and self.hint.axis == axis:
            return cast(self.hint.sums, dtype)
        return jnp.sum(self.astype(dtype).filled(0, along=axis), axis, keepdims=True)

    def filled(self, value: ArrayLike, along: Along = None) -> jax.Array:
        """The array with `value` in the padding of some axes, or of all."""
        return self.where_real(self.array, value, along)

    def like(self, array: jax.Array) -> Padded:
        """Another array with the same sizes."""
        return Padded(array, self.sizes)

    def astype(self, dtype: DTypeLike) -> Padded:
        return self if dtype == self.dtype else self.like(cast(self.array, dtype))

    def permuted(self, axes: Sequence[int]) -> Padded:
        return Padded(jnp.transpose(self.array, axes), [self.sizes[axis] for axis in axes])

    def reducible(self, axes: Sequence[int]) -> tuple[Padded, tuple[int, ...]]:
        """An array and axes that reduce to the same result, sparing the gather that merged this one's rows."""
        if self.unmerged and not self.unmerged.is_transposed and tuple(axes) == (0,):
            return self.unmerged.parts, tuple(range(self.unmerged.parts.ndim - 1))
        return self, tuple(axes)

    def flattened(self) -> Padded:
        """One axis, with the real elements first and in row-major order."""
        flat = Extent(self.dtype, (self.count(),), (math.prod(self.capacities),))
        return Padded(regroup(self, flat, [(self.ndim, 1)]), flat.sizes)


class Unmerged(NamedTuple):
    """A matrix whose rows are really several axes, as when a `[B, T, H]` tensor is given to a linear layer.

    Merging padded axes takes a gather, and splitting them again another. Rules that can work on `parts` do so, and XLA
    then drops the gathers as dead code.
    """

    #: The axes that make up the rows, and last the columns.
    parts: Padded
    is_transposed: bool = False

    def has_rows(self, sizes: Sequence[Integer]) -> bool:
        rows = self.parts.sizes[:-1]
        return len(rows) == len(sizes) and all(
            a is b or (type(a) is type(b) is int and a == b) for a, b in zip(rows, sizes)
        )


class Summed(NamedTuple):
    """The sums along an axis. With them a one-hot gradient over a vocabulary never has to be stored."""

    axis: int
    sums: jax.Array


class Coordinates(NamedTuple):
    """Positions on axes of these sizes, as a mask gives them. They need no check when they are used as an index."""

    sizes: tuple[Integer, ...]
    #: The array's axis that has a slice for each of the sizes. Without one, there is a single size.
    axis: int | None = None


Hint: TypeAlias = Unmerged | Summed | Coordinates | None


def merged(parts: Padded, out: Extent) -> Padded:
    """`parts` as the matrix `out`."""
    return Padded(regroup(parts, out, [(parts.ndim - 1, 1), (1, 1)]), out.sizes, Unmerged(parts))


def refit(array: jax.Array, capacities: Sequence[int]) -> jax.Array:
    """Pads or crops each axis at its end."""
    if array.shape == tuple(capacities):
        return array
    if float8.is_float8(array.dtype):
        return float8.moved(lambda codes: refit(codes, capacities), array)
    if any(have > want for have, want in zip(array.shape, capacities, strict=True)):
        array = lax.slice(array, [0] * array.ndim, list(map(min, array.shape, capacities)))
    padding = [(0, want - have, 0) for have, want in zip(array.shape, capacities)]
    return lax.pad(array, jnp.zeros((), array.dtype), padding) if any(high for _, high, _ in padding) else array


def take(array: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """Elements at a vector of positions along one axis. A position out of range gives garbage."""
    return jnp.take(array, index, axis, mode="clip")


def shifted(array: jax.Array, start: Integer, capacity: int, axis: int, step: Integer | None = None) -> jax.Array:
    """`capacity` elements along an axis, from `start` on. Those from outside the array are garbage."""
    length = array.shape[axis]
    if isinstance(start, int) and isinstance(step, int | None) and 0 <= start < length and (step or 1) > 0:
        taken = lax.slice_in_dim(array, start, min(length, start + capacity * (step or 1)), step or 1, axis)
        return refit(taken, [capacity if a == axis else n for a, n in enumerate(taken.shape)])
    if capacity == 1:
        return lax.dynamic_slice_in_dim(array, start, 1, axis, allow_negative_indices=False)
    return take(array, start + lax.iota(index_dtype(length), capacity) * (1 if step is None else step), axis)


def regroup(x: Padded, out: Extent, groups: Sequence[tuple[int, int]]) -> jax.Array:
    """A reshape. Each group says how many of `x`'s axes become how many of `out`'s.

    Padding on a group's first axis stays at the end and costs nothing. On another it takes one gather.
    """
    array, first_old, first_new = x.array, 0, 0
    for count_old, count_new in groups:
        old, new = range(first_old, first_old + count_old), range(first_new, first_new + count_new)
        before, after = array.shape[:first_new], array.shape[first_new + count_old :]
        part = Extent(x.dtype, out.sizes[new.start : new.stop], out.capacities[new.start : new.stop])
        array = array.reshape(*before, math.prod(x.capacities[axis] for axis in old), *after)
        if any(map(x.is_padded, old[1:])) or any(map(out.is_padded, new[1:])):
            array = take(array, _padded_index(x, old, part.flat_positions().ravel()), first_new)
        else:
            array = refit(array, (*before, math.prod(part.capacities), *after))
        array = array.reshape((*before, *part.capacities, *after))
        first_old, first_new = old.stop, new.stop
    return array


def _padded_index(x: Extent, axes: range, index: jax.Array) -> jax.Array:
    """Where, in the given axes flattened with their padding, the element with a row-major index lies."""
    place: Integer = 0
    stride = 1
    if any(map(x.is_padded, axes[1:])):
        for axis in reversed(axes[1:]):
            size = cast(jnp.maximum(x.sizes[axis], 1), index.dtype)
            place, index, stride = (
                place + lax.rem(index, size) * stride,
                lax.div(index, size),
                stride * x.capacities[axis],
            )
    return place + index * stride
