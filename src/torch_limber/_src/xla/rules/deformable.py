"""A convolution whose kernel reads each of its points at an offset, which differs from pixel to pixel.

A loop takes the kernel's points one at a time, so no more than one sampled copy of the images is held.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...graph import Form, dense_form
from ...layout.shapes import Shape, require_same
from ...sizes import require
from ..dtypes import cast, widened
from ..padded import Extent, Padded, index_dtype, take
from ..rule import Array, rule
from .windows import Window

_CHANNELS = {"grad": [1], "x": [1], "weight": range(4), "offset": [1], "mask": [1]}


class _Point(NamedTuple):
    """One point of the kernel; or all of them, along a first axis."""

    #: Its row and column in the kernel.
    place: Array
    #: By group, by the channels that come in and by those that go out.
    weight: Array
    #: By image, row, column and group of offsets. An offset is a pair.
    offset: Array
    mask: Array | None


def _windows(
    kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Window]:
    return list(map(Window, kernel, stride, padding, dilation))


def _points(groups: int, weight: Array, offset: Array, mask: Array | None) -> _Point:
    outputs, inputs, rows, columns = weight.shape
    count, (images, _, *pixels) = rows * columns, offset.shape
    return _Point(
        jnp.stack(jnp.divmod(lax.iota(jnp.int32, count), columns), 1),
        weight.reshape(groups, outputs // groups, inputs, count).transpose(3, 0, 2, 1),
        offset.reshape(images, -1, count, 2, *pixels).transpose(2, 0, 4, 5, 1, 3),
        None if mask is None else mask.reshape(images, -1, count, *pixels).transpose(2, 0, 3, 4, 1),
    )


def _term(pixels: Array, point: _Point, x: Extent, windows: Sequence[Window]) -> Array:
    """One point's share of the result, channels last. `pixels` is the images, channels last too."""
    images, rows, columns, offset_groups, _ = point.offset.shape
    table, sides = pixels.reshape(-1, pixels.shape[-1] // offset_groups), []
    dtype = index_dtype(len(table))
    for axis, (window, count) in enumerate(zip(windows, (rows, columns))):
        regular = (window.starts(count) + point.place[axis] * window.dilation).reshape(-1, *[1] * (2 - axis))
        where = cast(regular, pixels.dtype) + point.offset[..., axis]
        below = jnp.floor(where)
        sides.append([(below, 1 - (where - below)), (below + 1, where - below)])
    image, group = (lax.broadcasted_iota(dtype, point.offset.shape[:-1], axis) for axis in (0, 3))
    sampled: Array | int = 0
    for (row, down), (column, across) in itertools.product(*sides):
        is_inside = (row >= 0) & (row < x.sizes[2]) & (column >= 0) & (column < x.sizes[3])
        pixel = (image * x.capacities[2] + cast(row, dtype)) * x.capacities[3] + cast(column, dtype)
        values = take(table, pixel * offset_groups + group, 0)
        weight = jnp.where(is_inside, down * across, 0)
        sampled += jnp.where(is_inside[..., None], values, 0) * weight[..., None]
    sampled = jnp.asarray(sampled) if point.mask is None else sampled * point.mask[..., None]
    products = jnp.einsum("pgi,gio->pgo", sampled.reshape(-1, *point.weight.shape[:2]), point.weight)
    return products.reshape(images, rows, columns, -1)


def _result_sizes(
    x: Form, weight: Form, offset: Form, mask: Form | None, steps: Sequence[Sequence[int]], groups: Sequence[int]
) -> Shape:
    tensors = [x, weight, offset, *[mask] * (mask is not None)]
    for tensor in filter(None, tensors):
        require(tensor.ndim == 4, f"deform_conv2d expects 4D tensors, but got {tensor}")
        require(tensor.dtype == x.dtype, f"deform_conv2d expects one dtype, but got {x.dtype} and {tensor.dtype}")
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"deform_conv2d is not implemented for {x.dtype}")
    (stride, padding, dilation), (weight_groups, offset_groups) = steps, groups
    channels, (outputs, inputs, *kernel) = int(x.sizes[1]), map(int, weight.sizes)
    require(
        min(*kernel, *stride, *dilation) > 0,
        f"the kernel {kernel}, stride {stride} and dilation {dilation} must be positive",
    )
    require(min(padding) >= 0, f"the padding {padding} must not be negative")
    fits = min(*groups, channels, outputs) > 0 and inputs * weight_groups == channels and outputs % weight_groups == 0
    require(fits, f"the weight {weight} does not fit the input {x} in {weight_groups} groups")
    require(channels % offset_groups == 0, f"{channels} channels cannot be divided among {offset_groups} offset groups")
    windows = _windows(kernel, *steps)
    pixels = [(size + 2 * w.padding - w.span) // w.stride + 1 for size, w in zip(x.sizes[2:], windows)]
    for size in pixels:
        require(size > 0, f"Calculated output size too small: {pixels}")
    for name, given, numbers in (("offset", offset, 2), ("mask", mask, 1)):
        expected = [x.sizes[0], numbers * offset_groups * math.prod(kernel), *pixels]
        if given is not None:
            require_same(given.sizes, expected, f"{name} should have the sizes {expected}, but got {given}")
    return x.sizes[0], outputs, *pixels


def _result_form(
    x: Form, weight: Form, offset: Form, mask: Form | None, steps: Sequence[Sequence[int]], groups: Sequence[int]
) -> Form:
    return dense_form(x.dtype, _result_sizes(x, weight, offset, mask, steps, groups))


@rule(forms=_result_form, exact=lambda: _CHANNELS, precision="matmul", weight=64)
def deformed(
    x: Padded, weight: Array, offset: Array, mask: Array | None, steps: Sequence[Sequence[int]], groups: Sequence[int]
) -> Array:
    """`steps` are the stride, the padding and the dilation. `groups` are those of the weight and of the offsets."""
    dtype, windows = widened(x.dtype), _windows(weight.shape[2:], *steps)
    pixels = jnp.moveaxis(cast(x.array, dtype), 1, 3)
    points = _points(groups[0], *jax.tree.map(lambda array: cast(array, dtype), (weight, offset, mask)))
    zeros = jnp.zeros((*points.offset.shape[1:4], len(weight)), dtype)
    total, _ = lax.scan(lambda total, point: (total + _term(pixels, point, x, windows), None), zeros, points)
    return jnp.moveaxis(total, 3, 1)


def _gradient_forms(
    grad: Form,
    x: Form,
    weight: Form,
    offset: Form,
    mask: Form | None,
    steps: Sequence[Sequence[int]],
    groups: Sequence[int],
) -> list[Form | None]:
    sizes = _result_sizes(x, weight, offset, mask, steps, groups)
    require_same(grad.sizes, sizes, f"Expected a gradient of sizes {list(sizes)}, but got {grad}")
    return [form and dense_form(form.dtype, form.sizes) for form in (x, weight, offset, mask)]


@rule(forms=_gradient_forms, exact=lambda: _CHANNELS, precision="matmul", weight=128)
def deformed_backward(
    grad: Padded,
    x: Padded,
    weight: Padded,
    offset: Padded,
    mask: Padded | None,
    steps: Sequence[Sequence[int]],
    groups: Sequence[int],
) -> list[Array]:
    dtype, windows = widened(x.dtype), _windows(weight.capacities[2:], *steps)
    incoming, pixels = (jnp.moveaxis(tensor.astype(dtype).filled(0), 1, 3) for tensor in (grad, x))
    # An offset in the padding points off the image, so that it reads no pixel and passes on no gradient.
    offsets, masks = offset.astype(dtype).filled(-(1 << 24)), None if mask is None else mask.astype(dtype).filled(0)
    given = weight.astype(dtype).filled(0), offsets, masks
    points, back_to_given = jax.vjp(lambda *arrays: _points(groups[0], *arrays)[1:], *given)
    places = _points(groups[0], *given).place

    def one_point(total: Array, point: _Point) -> tuple[Array, tuple[Array, ...]]:
        _, back = jax.vjp(lambda p, parts: _term(p, _Point(point.place, *parts), x, windows), pixels, point[1:])
        of_pixels, of_parts = back(incoming)
        return total + of_pixels, of_parts

    total, of_points = lax.scan(one_point, jnp.zeros_like(pixels), _Point(places, *points))
    return [jnp.moveaxis(total, 3, 1), *jax.tree.leaves(back_to_given(of_points))]
