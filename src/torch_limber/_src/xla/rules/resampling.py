"""Interpolation to another size, one axis at a time, and its gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax import lax
from jax.typing import DTypeLike

from ...graph import Form
from ...layout.shapes import Shape, require_same
from ...sizes import Size, require
from ..dtypes import cast, is_float, widened
from ..padded import Extent, Integer, Padded
from ..rule import Array, Lengths, Scalar, aten, rule
from .windows import Taps, between

#: Up to this height plus width, the CPU resamples an image with the kernel that it has for channels-last.
_SMALL_IMAGE = 128


class _Stretch(NamedTuple):
    """One axis of an input `x`, and of the output `y`."""

    x: Extent
    y: Extent
    axis: int
    factor: Scalar | None
    align_corners: bool
    #: Whether the CPU's kernel copies, whatever the factor, where the sizes allow it.
    takes_shortcuts: Array | bool
    is_gradient: bool = False
    #: The factors of all the spatial axes.
    factors: Sequence[Scalar | None] = ()

    @property
    def sizes(self) -> tuple[Integer, Integer]:
        return self.x.sizes[self.axis], self.y.sizes[self.axis]

    @property
    def positions(self) -> Array:
        return lax.iota(jnp.int32, self.y.capacities[self.axis])

    def step(self, dtype: DTypeLike | None = None) -> Array:
        """How far the input moves for each output. The division is done wide, so that it rounds as the CPU's does."""
        old, new = (cast(size, jnp.float64) for size in self.sizes)
        step = jnp.where(new > 1, (old - 1) / (new - 1), 0) if self.align_corners else old / new
        if self.factor is not None and not self.align_corners:
            step = jnp.where(self.factor > 0, 1 / cast(self.factor, jnp.float64), step)
        return cast(step, dtype or _real(self.x.dtype))

    def sources(self) -> Array:
        step = self.step()
        positions = cast(self.positions, step.dtype)
        return step * positions if self.align_corners else step * (positions + 0.5) - 0.5

    def taps(self, index: Array, weights: Sequence[Array] = ()) -> Taps:
        """Windows that start at `index`, and repeat the input's edges."""
        index = cast(index, jnp.int32)[:, None] + lax.iota(jnp.int32, len(weights) or 1)
        return Taps(self.axis, jnp.clip(index, 0, self.sizes[0] - 1), None, jnp.stack(weights, 1) if weights else None)


def _real(dtype: DTypeLike) -> DTypeLike:
    return widened(dtype) if is_float(dtype) else jnp.float32


def _nearest(stretch: _Stretch, centre: float = 0.0) -> Taps:
    def found(dtype: DTypeLike) -> Array:
        return jnp.floor(cast((cast(stretch.positions, dtype) + centre) * stretch.step(dtype), jnp.float32))

    (old, new), quick = stretch.sizes, found(jnp.float32)
    if not centre:
        quick = jnp.where(new == old, stretch.positions, jnp.where(new == 2 * old, stretch.positions // 2, quick))
    return stretch.taps(jnp.where(stretch.takes_shortcuts, quick, found(_real(stretch.x.dtype))))


def _split(stretch: _Stretch, sources: Array) -> tuple[Array, Array]:
    index = jnp.minimum(jnp.floor(sources), stretch.sizes[0] - 1)
    return index, jnp.clip(sources - index, 0, 1)


def _linear(stretch: _Stretch) -> Taps:
    old, new = stretch.sizes
    index, t = _split(stretch, jnp.where(old == new, stretch.positions, jnp.maximum(stretch.sources(), 0)))
    return stretch.taps(index, [1 - t, t])


def _keys(x: Array, a: float) -> Array:
    """Keys' cubic filter, at distances up to 2."""
    return jnp.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)


def cubic_weights(t: Array) -> list[Array]:
    """For the four elements around a point that lies `t` past the second."""
    return [_keys(distance, -0.75) for distance in (1 + t, t, 1 - t, 2 - t)]


def _cubic(stretch: _Stretch) -> Taps:
    x, y = stretch[:2]
    is_copy = stretch.is_gradient & (x.sizes[2] == y.sizes[2]) & (x.sizes[3] == y.sizes[3])
    index, t = _split(stretch, jnp.where(is_copy, stretch.positions, stretch.sources()))
    return stretch.taps(index - 1, cubic_weights(t))


def _antialiased(radius: int, response: Callable[[Array], Array], stretch: _Stretch) -> Taps:
    """A filter that widens as the output shrinks."""
    x, y, axis, factor = stretch[:4]
    step = stretch.step()
    spread, centres = jnp.maximum(step, 1), step * (cast(stretch.positions, step.dtype) + 0.5)
    starts, ends = (cast(centres + side * radius * spread + 0.5, jnp.int32) for side in (-1, 1))
    width = x.capacities[axis]
    if not y.is_padded(axis) and isinstance(factor, float | None):
        longest = max(width / max(y.sizes[axis] - 1, 1), 1 / factor if factor and factor > 0 else 1)
        width = min(width, 2 * math.ceil(radius * max(longest, 1)) + 1)
    taps = between(jnp.maximum(starts, 0), jnp.minimum(ends, x.sizes[axis]), width, axis)
    assert taps.index is not None and taps.valid is not None
    distances = abs(cast(taps.index, step.dtype) - centres[:, None] + 0.5) / spread
    weights = jnp.where(taps.valid & (distances < radius), response(distances), 0)
    total = weights.sum(1, keepdims=True)
    weights = weights / jnp.where(total == 0, 1, total)
    is_own, is_kept = taps.index == stretch.positions[:, None], x.sizes[axis] == y.sizes[axis]
    return Taps(axis, taps.index, jnp.where(is_kept, is_own, taps.valid), jnp.where(is_kept, 1, weights))


def _by_area(stretch: _Stretch) -> Taps:
    """As OpenCV's `INTER_AREA`. An image that grows along either axis is blended from two neighbours along both."""
    x, y, axis, factor = stretch[:4]
    is_copy = (x.sizes[2] == y.sizes[2]) & (x.sizes[3] == y.sizes[3])
    steps = [stretch._replace(axis=own, factor=by).step(jnp.float64) for own, by in enumerate(stretch.factors, 2)]
    step, old = jnp.where(is_copy, 1, steps[axis - 2]), x.sizes[axis]
    start = step * cast(stretch.positions, step.dtype)
    end, first = jnp.minimum(start + step, old), jnp.minimum(jnp.floor(start), old - 1)
    width = x.capacities[axis]
    if not y.is_padded(axis) and isinstance(factor, float | None):
        width = min(width, math.ceil(max(width / max(y.sizes[axis], 1), 1 / factor if factor else 1)) + 1)
    index = first[:, None] + lax.iota(step.dtype, width)
    covered = jnp.minimum(end[:, None], index + 1) - jnp.maximum(start[:, None], index)
    shares = jnp.where(covered > 1e-3, covered, 0) / (end - start)[:, None]
    past = jnp.where(first < old - 1, jnp.maximum(stretch.positions + 1 - (first + 1) / step, 0) % 1, 0)[:, None]
    blend = jnp.where(index == first[:, None], 1 - past, jnp.where(index == first[:, None] + 1, past, 0))
    weights = jnp.where(jnp.minimum(*steps) < 1, blend, shares)
    return Taps(axis, cast(jnp.minimum(index, old - 1), jnp.int32), weights > 0, cast(weights, _real(x.dtype)))


def _check(x: Form, output_size: Sequence[Size]) -> None:
    require(x.ndim == len(output_size) + 2, f"cannot resample the input {x} to the sizes {output_size}")
    for size in (*x.sizes[1:], *output_size):
        require(size > 0, f"Input and output sizes should be greater than 0, but got {x} and {output_size}")


def _input_sizes(grad: Form, output_size: Sequence[Size], input_size: Sequence[Size]) -> Shape:
    expected = (*input_size[:2], *output_size)
    require_same(grad.sizes, expected, f"Expected a gradient of sizes {list(expected)}, but got {grad}")
    return tuple(input_size)


def _has_channels_last(x: Form) -> dict[str, bool]:
    formats = (torch.channels_last, torch.channels_last_3d)
    is_wide = not isinstance(x.sizes[1], int) or x.sizes[1] > 3
    return {"has_channels_last": x.ndim > 3 and is_wide and any(map(x.layout.is_contiguous, formats))}


def _interpolation(name: str, taps_for: Callable[[_Stretch], Taps]) -> None:
    def all_taps(
        x: Extent,
        y: Extent,
        factors: Sequence[Scalar | None],
        align_corners: bool,
        takes_shortcuts: Array | bool,
        is_gradient: bool = False,
    ) -> list[Taps]:
        options = align_corners, takes_shortcuts, is_gradient
        given = factors[:1] if x.ndim == 3 else factors[2 - x.ndim :]
        return [taps_for(_Stretch(x, y, axis, factor, *options, given)) for axis, factor in enumerate(given, 2)]

    @rule(
        getattr(aten, name).default,
        check=_check,
        sizes=lambda x, output_size: (*x.sizes[:2], *output_size),
        constants=_has_channels_last,
        weight=4,
    )
    def forward(
        x: Padded,
        output_size: Lengths,
        align_corners: bool,
        scales: Scalar | None,
        scales_d: Scalar | None,
        scales_h: Scalar | None,
        scales_w: Scalar | None,
        has_channels_last: bool,
        *,
        out: Extent,
    ) -> Array:
        takes_shortcuts = has_channels_last or (x.ndim == 4 and sum(output_size) <= _SMALL_IMAGE)
        array = x.array
        for taps in reversed(all_taps(x, out, (scales, scales_d, scales_h, scales_w), align_corners, takes_shortcuts)):
            array = taps.sum(array if taps.weights is None else cast(array, _real(x.dtype)))
            array = (
                jnp.clip(jnp.floor(array + 0.5), 0, 255) if is_float(array.dtype) and x.dtype == jnp.uint8 else array
            )
        return array

    if not hasattr(aten, f"{name}_backward"):
        return

    @rule(getattr(aten, f"{name}_backward").default, sizes=_input_sizes, weight=6)
    def backward(
        grad: Padded,
        output_size: Lengths,
        input_size: Lengths,
        align_corners: bool,
        scales: Scalar | None,
        scales_d: Scalar | None,
        scales_h: Scalar | None,
        scales_w: Scalar | None,
        *,
        out: Extent,
    ) -> Array:
        array = grad.astype(widened(grad.dtype)).filled(0, along=range(2, grad.ndim))
        for taps in all_taps(out, grad, (scales, scales_d, scales_h, scales_w), align_corners, True, True):
            array = taps.spread(array, out.capacities[taps.axis])
        return array


MODES: dict[str, Callable[[_Stretch], Taps]] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, centre=0.5) for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, 1, lambda x: 1 - x),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, 2, functools.partial(_keys, a=-0.5)),
}
if hasattr(aten, "_upsample_lanczos2d_aa"):
    MODES["_upsample_lanczos2d_aa"] = functools.partial(_antialiased, 3, lambda x: jnp.sinc(x) * jnp.sinc(x / 3))
if hasattr(aten, "_upsample_inter_area2d"):
    MODES["_upsample_inter_area2d"] = _by_area
for _name, _taps_for in MODES.items():
    _interpolation(_name, _taps_for)
