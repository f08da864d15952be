"""Sampling an image or a volume at the points of a grid."""

import enum
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import Shape, require_same
from ...sizes import require
from ..dtypes import cast, widened
from ..padded import Integer, Padded, index_dtype
from ..rule import Array, aten, rule
from .resampling import cubic_weights


class _Mode(enum.IntEnum):
    LINEAR = 0
    NEAREST = 1
    CUBIC = 2


class _Outside(enum.IntEnum):
    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


def _brought_inside(x: Array, size: Array, outside: int, align_corners: bool) -> Array:
    if outside == _Outside.REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        laps, rest = jnp.divmod(abs(x - low), jnp.maximum(span, 1))
        x = low + jnp.where(laps % 2 == 0, rest, span - rest)
    return x if outside == _Outside.ZEROS else jnp.where(x > 0, jnp.where(x < size - 1, x, size - 1), 0)


def _neighbours(x: Array, size: Array, mode: int, outside: int, align_corners: bool) -> list[tuple[Array, Array | int]]:
    """Along one axis, the positions around a coordinate from -1 to 1, each with its weight."""
    x = (x + 1) * ((size - 1) / 2) if align_corners else (x + 1) * (size / 2) - 0.5
    if mode == _Mode.CUBIC:
        weights = enumerate(cubic_weights(x - jnp.floor(x)), -1)
        return [(_brought_inside(jnp.floor(x) + i, size, outside, align_corners), weight) for i, weight in weights]
    x = _brought_inside(x, size, outside, align_corners)
    below = jnp.floor(x)
    return [(jnp.round(x), 1)] if mode == _Mode.NEAREST else [(below, 1 - (x - below)), (below + 1, x - below)]


def _sampled(
    image: Array, grid: Array, sizes: Sequence[Integer], mode: int, outside: int, align_corners: bool
) -> Array:
    batch, channels, *capacities = image.shape
    rows, points = jnp.moveaxis(image, 1, -1).reshape(batch, -1, channels), grid.reshape(batch, -1, grid.shape[-1])
    options = mode, outside, align_corners
    axes = [_neighbours(points[..., i], cast(size, grid.dtype), *options) for i, size in enumerate(reversed(sizes))]
    total: Array | int = 0
    for corner in itertools.product(*reversed(axes)):
        index, is_inside = jnp.zeros((), index_dtype(math.prod(capacities))), jnp.asarray(True)
        for (position, _), size, capacity in zip(corner, sizes, capacities):
            index = index * capacity + cast(position, index.dtype)
            is_inside = is_inside & (position >= 0) & (position < size)
        values = jnp.take_along_axis(rows, index[..., None], 1, mode="clip")
        weight = jnp.asarray(math.prod(weight for _, weight in corner))
        total += jnp.where(is_inside[..., None], values, 0) * weight[..., None]
    return jnp.moveaxis(total, -1, 1).reshape(batch, channels, *grid.shape[1:-1])


def _sampled_sizes(x: Form, grid: Form, interpolation_mode: int) -> Shape:
    message = f"grid_sampler(): the grid {grid} does not fit the input {x}"
    require(x.ndim == grid.ndim and x.ndim in (4, 5) and x.dtype == grid.dtype, message)
    require_same((grid.sizes[0], grid.sizes[-1]), (x.sizes[0], x.ndim - 2), message)
    if x.ndim == 5 and interpolation_mode == _Mode.CUBIC:  # the CPU is asked, since only newer releases have this
        point = torch.zeros(1, 1, 1, 1, 3, device="cpu")
        torch.grid_sampler(point, point, interpolation_mode, _Outside.ZEROS, False)
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"grid_sampler() is not implemented for {x.dtype}")
    for size in x.sizes[2:]:
        require(size > 0, f"grid_sampler(): expected input to have non-empty spatial dimensions, but got {x}")
    return (*x.sizes[:2], *grid.sizes[1:-1])


def _sampled_form(x: Form, grid: Form, interpolation_mode: int) -> Form:
    return dense_form(x.dtype, _sampled_sizes(x, grid, interpolation_mode))


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d, forms=_sampled_form, weight=16)
def grid_sampler(x: Padded, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Array:
    image, grid = (cast(array, widened(x.dtype)) for array in (x.array, grid))
    return _sampled(image, grid, x.sizes[2:], interpolation_mode, padding_mode, align_corners)


def _gradient_forms(
    grad: Form, x: Form, grid: Form, interpolation_mode: int, output_mask: Sequence[bool]
) -> list[Form | None]:
    sizes = _sampled_sizes(x, grid, interpolation_mode)
    require_same(grad.sizes, sizes, f"Expected a gradient of sizes {list(sizes)}, but got {grad}")
    return [dense_form(x.dtype, x.sizes) if output_mask[0] else None, dense_form(x.dtype, grid.sizes)]


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, forms=_gradient_forms, weight=32)
def grid_sampler_backward(
    grad: Padded,
    x: Padded,
    grid: Padded,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
    output_mask: Sequence[bool],
) -> tuple[Array, ...]:
    g, image, points = (cast(operand.filled(0), widened(x.dtype)) for operand in (grad, x, grid))
    options = (x.sizes[2:], interpolation_mode, padding_mode, align_corners)
    return jax.vjp(lambda image, points: _sampled(image, points, *options), image, points)[1](g)[not output_mask[0] :]
