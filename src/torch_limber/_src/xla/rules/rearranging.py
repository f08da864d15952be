"""Operators that move elements about: joining, repeating, flipping and rolling."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from ...graph import Form, form_of
from ...layout import Layout, views
from ...layout.shapes import Shape, checked_dense, require_same, wrap_dim
from ...sizes import Size
from ..dtypes import cast
from ..padded import Extent, Integer, Padded, refit, take
from ..rule import Array, Axis, Length, Lengths, aten, rule
from .softmax import same_sizes


def _joined_sizes(tensors: Sequence[Form], dim: int) -> Shape:
    # PyTorch lets a tensor of shape [0] join tensors of any shape.
    first, *others = [x for x in tensors if x.sizes != (0,)] or tensors
    dim = wrap_dim(dim, first.ndim) if first.sizes != (0,) else 0
    for other in others:
        message = f"Sizes of tensors must match except in dimension {dim}, got {first} and {other}"
        require_same(first.sizes[:dim] + first.sizes[dim + 1 :], other.sizes[:dim] + other.sizes[dim + 1 :], message)
    return (*first.sizes[:dim], sum(x.sizes[dim] for x in (first, *others)), *first.sizes[dim + 1 :])


def join(parts: Sequence[Padded], axis: int) -> Array:
    """Concatenates, leaving no padding between the parts."""
    if not any(part.is_padded(axis) for part in parts[:-1]):
        return lax.concatenate([part.array for part in parts], axis)
    shape = list(parts[0].capacities)
    shape[axis] = sum(part.capacities[axis] for part in parts)
    joined, start = refit(parts[0].array, shape), parts[0].sizes[axis]
    for part in parts[1:]:  # each part lands on the padding of the one before
        joined = lax.dynamic_update_slice_in_dim(joined, part.array, start, axis, allow_negative_indices=False)
        start = start + part.sizes[axis]
    return joined


@rule(aten.cat.default, sizes=_joined_sizes)
def cat(tensors: Sequence[Padded], dim: int, *, out: Extent) -> Array:
    parts = [x.astype(out.dtype) for x in tensors if x.ndim == out.ndim]
    return join(parts, dim % out.ndim)


def _stacked_sizes(tensors: Sequence[Form], dim: int) -> Shape:
    first, *others = tensors
    for other in others:
        require_same(first.sizes, other.sizes, f"stack expects each tensor to be equal size, got {first} and {other}")
    dim = wrap_dim(dim, first.ndim + 1)
    return (*first.sizes[:dim], len(tensors), *first.sizes[dim:])


@rule(aten.stack.default, sizes=_stacked_sizes)
def stack(tensors: Sequence[Array], dim: int, *, out: Extent) -> Array:
    return jnp.stack([cast(x, out.dtype) for x in tensors], dim)


def _form_around(view: Callable[..., Layout], grad: Form, sizes: Sequence[Size], *arguments: Size | None) -> Form:
    layout = checked_dense(sizes)
    wanted = view(layout, *arguments).sizes
    require_same(grad.sizes, wanted, f"expected a gradient of shape {list(wanted)}, got {list(grad.sizes)}")
    return form_of(grad.dtype, layout)


@rule(
    aten.select_backward,
    forms=lambda grad, input_sizes, dim, index: _form_around(views.select, grad, input_sizes, dim, index),
    unused=["input_sizes"],
)
def select_backward(grad: Array, dim: int, index: Length, *, out: Extent) -> Array:
    here = out.positions(dim) == index + out.sizes[dim] * (index < 0)
    return jnp.where(here, jnp.expand_dims(grad, dim), cast(0, out.dtype))


@rule(
    aten.slice_backward,
    forms=lambda grad, input_sizes, dim, start, end, step: _form_around(
        views.slice, grad, input_sizes, dim, start, end, step
    ),
    unused=["input_sizes", "end"],
)
def slice_backward(grad: Padded, dim: Axis, start: Length, step: Length, *, out: Extent) -> Array:
    start = start + out.sizes[dim] * (start < 0)
    if isinstance(start, int) and isinstance(step, int):
        edges = (min(max(start, 0), out.capacities[dim]), 0, min(step - 1, out.capacities[dim]))
        padding = [edges if axis == dim else (0, 0, 0) for axis in range(out.ndim)]
        return refit(lax.pad(grad.filled(0, along=dim), cast(0, out.dtype), padding), out.capacities)
    offsets = cast(out.positions(dim), jnp.int64) - jnp.maximum(start, 0)
    inside = (offsets >= 0) & (offsets % step == 0) & (offsets // step < grad.sizes[dim])
    return jnp.where(inside, take(grad.array, (offsets // step).ravel(), dim), cast(0, out.dtype))


def _repeated_sizes(x: Form, repeats: Sequence[Size]) -> Shape:
    return tuple(size * times for size, times in zip((1,) * (len(repeats) - x.ndim) + x.sizes, repeats))


def _cycled(x: Array, size: Integer, shift: Integer, out: Extent, axis: int) -> Array:
    positions = out.positions(axis).ravel()
    period = jnp.maximum(size, 1)
    return take(x, (positions + cast(shift % period, positions.dtype)) % period, axis)


@rule(aten.repeat, sizes=_repeated_sizes)
def repeat(x: Padded, repeats: Lengths, *, out: Extent) -> Array:
    added = out.ndim - x.ndim
    x = Padded(x.array.reshape((1,) * added + x.capacities), (1,) * added + x.sizes)
    array = x.array
    for axis, times in enumerate(repeats):
        if isinstance(times, int) and (times <= 1 or not x.is_padded(axis)):
            array = jnp.tile(array, [max(times, 1) if a == axis else 1 for a in range(x.ndim)])
        else:
            array = _cycled(array, x.sizes[axis], 0, out, axis)
    return array


def flipped(x: Padded, axes: Sequence[int]) -> Array:
    array = x.array
    for axis in axes:
        if x.is_padded(axis):
            array = take(array, x.sizes[axis] - 1 - x.positions(axis).ravel(), axis)
        else:
            array = lax.rev(array, [axis])
    return array


@rule(aten.flip, sizes=same_sizes)
def flip(x: Padded, dims: Sequence[int]) -> Array:
    return flipped(x, x.axes(dims)) if x.ndim else x.array


@rule(aten.roll, sizes=same_sizes)
def roll(x: Padded, shifts: Lengths, dims: Sequence[int]) -> Array:
    if not dims:
        flat = x.flattened()
        return take(flat.array, (x.flat_positions() - shifts[0]) % jnp.maximum(flat.sizes[0], 1), 0)
    array = x.array
    for shift, axis in zip(shifts, x.axes(dims)):
        static = isinstance(shift, int) and not x.is_padded(axis)
        array = jnp.roll(array, shift, axis) if static else _cycled(array, x.sizes[axis], -shift, x, axis)
    return array


@rule(aten.tril, sizes=same_sizes)
def tril(x: Padded, diagonal: Length) -> Array:
    return jnp.where(x.positions(-1) - x.positions(-2) <= cast(diagonal, jnp.int64), x.array, cast(0, x.dtype))


@rule(aten.triu, sizes=same_sizes)
def triu(x: Padded, diagonal: Length) -> Array:
    return jnp.where(x.positions(-1) - x.positions(-2) >= cast(diagonal, jnp.int64), x.array, cast(0, x.dtype))
