"""The structural steps that views and writes are made of."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..dtypes import cast, is_complex
from ..padded import Coordinates, Extent, Integer, Padded, Unmerged, index_dtype, merged, refit, regroup, shifted, take
from ..rule import Array, Length, Lengths, is_among, rule


@rule(weight=0)
def convert(x: Array) -> Array:
    return x


@rule(weight=0, only_moves=True)
def broadcast(x: Array, *, out: Extent) -> Array:
    return jnp.broadcast_to(x, out.capacities)


@rule(weight=0, only_moves=True)
def permute(x: Padded, axes: Sequence[int]) -> Padded:
    moved = x.permuted(axes)
    match x.hint:
        case Unmerged(parts, is_transposed):
            return Padded(moved.array, moved.sizes, Unmerged(parts, not is_transposed))
        case Coordinates(sizes, int(axis)):
            return Padded(moved.array, moved.sizes, Coordinates(sizes, axes.index(axis)))
    return moved


@rule(weight=0, only_moves=True)
def reshape(x: Padded, groups: Sequence[tuple[int, int]], *, out: Extent) -> Array | Padded:
    if groups == ((x.ndim - 1, 1), (1, 1)) and any(map(x.is_padded, range(1, x.ndim - 1))):
        return merged(x, out)
    if x.unmerged and not x.unmerged.is_transposed:
        rows = groups[0][1]
        if groups[0][0] == 1 and x.unmerged.has_rows(out.sizes[:rows]):
            return regroup(x.unmerged.parts, out, [*[(1, 1)] * rows, *groups[1:]])
    return regroup(x, out, groups)


@rule(weight=0, only_moves=True)
def extend(x: Padded, *, out: Extent) -> Array:
    return refit(x.filled(0), out.capacities)


@rule(weight=0)
def flip_signs(x: Array, conj: bool, neg: bool) -> Array:
    x = jnp.conj(x) if conj else x
    return -x if neg else x


@rule(weight=0, only_moves=True)
def window(x: Padded, starts: Lengths, steps: Lengths, *, out: Extent) -> Array | Padded:
    array, moved = x.array, [axis for axis, start in enumerate(starts) if start is not None]
    for axis in moved:
        array = shifted(array, starts[axis], out.capacities[axis], axis, steps[axis])
    match x.hint:
        case Coordinates(sizes, int(axis)) if moved == [axis] and out.is_one(axis) and type(starts[axis]) is int:
            return Padded(array, out.sizes, Coordinates((sizes[starts[axis]],)))
    return array


@rule(weight=0, only_moves=True)
def corner(x: Array, starts: Lengths, *, out: Extent) -> Array:
    return lax.dynamic_slice(x, starts, out.capacities, allow_negative_indices=False)


@rule(only_moves=True)
def update_window(x: Padded, new: Padded, starts: Lengths, steps: Lengths) -> Array:
    """Writes a box that holds the window. Where that is larger than the window, it keeps the old elements."""
    box, corner, masks = new.array, list(starts), []
    for axis, (start, step, size) in enumerate(zip(starts, steps, new.sizes)):
        is_whole = size is x.sizes[axis] and is_among(start, 0)
        if step is None and (is_whole or not new.is_padded(axis)):
            continue
        room = x.capacities[axis]
        length = min(new.capacities[axis], room) if step is None else room
        corner[axis] = min(start, room - length) if isinstance(start, int) else jnp.minimum(start, room - length)
        shift = corner[axis] - start
        index = (
            lax.broadcasted_iota(index_dtype(room), [length if a == axis else 1 for a in range(x.ndim)], axis) + shift
        )
        if step is not None:
            masks.append(index % step == 0)
            index //= step
        masks.append((index >= 0) & (index < size))
        box = shifted(box, shift, length, axis) if step is None else take(box, index.ravel(), axis)
    box, corner = refit(box, list(map(min, box.shape, x.capacities))), [cast(start, jnp.int64) for start in corner]
    if masks:
        old = lax.dynamic_slice(x.array, corner, box.shape, allow_negative_indices=False)
        box = jnp.where(functools.reduce(operator.and_, masks), box, old)
    return lax.dynamic_update_slice(x.array, box, corner, allow_negative_indices=False)


def _addresses(view: Extent, start: Integer, steps: Sequence[Integer]) -> jax.Array:
    offsets = (cast(view.positions(axis), jnp.int64) * step for axis, step in enumerate(steps))
    return jnp.broadcast_to(sum(offsets, start), view.capacities)


@rule(weight=4, only_moves=True)
def gather_strided(x: Array, start: Length, steps: Lengths, *, out: Extent) -> Array:
    return take(x, _addresses(out, start, steps), 0)


@rule(weight=8, only_moves=True)
def scatter_strided(x: Array, new: Padded, start: Length, steps: Lengths) -> Array:
    return x.at[new.where_real(_addresses(new, start, steps), len(x))].set(new.array, mode="drop")


@rule(weight=0)
def bitcast(x: Array, *, out: Extent) -> Array:
    """A wider dtype consumes the last axis, and a narrower one adds an axis."""
    shape = x.shape[:-1] if out.dtype.itemsize > x.dtype.itemsize else x.shape
    added = (-1,) * (out.dtype.itemsize < x.dtype.itemsize)
    parts = jnp.stack([x.real, x.imag], -1) if is_complex(x.dtype) else x.astype(jnp.uint8) if x.dtype == bool else x
    target = jnp.finfo(out.dtype).dtype if is_complex(out.dtype) else jnp.uint8 if out.dtype == bool else out.dtype
    parts = parts.reshape(*shape, -1).view(target)
    if is_complex(out.dtype):
        parts = lax.complex(parts[..., ::2], parts[..., 1::2])
    return parts.reshape((*shape, *added))
