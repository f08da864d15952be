"""Pooling over the last two or three axes: with sliding, adaptive or fractional windows, and back again."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form, dense_form, form_of
from ...layout.layout import suggested_format
from ...layout.shapes import Shape, require_same
from ...sizes import Size, minimum, require
from ...torch_internals.operators import Packet
from ..checks import ensure
from ..dtypes import cast, is_float, widened
from ..padded import Extent, Integer, Padded, index_dtype, refit, regroup
from ..rule import Array, Length, aten, rule
from .windows import Sliding, Taps, Window, along, between, per_axis, whole

_WINDOW = ["kernel_size", "stride", "padding", "dilation", "ceil_mode"]


def _check_image(x: Form, rank: int, integers: Sequence[torch.dtype] = ()) -> None:
    require(x.ndim - rank in (1, 2), f"Expected a {rank + 1}D or {rank + 2}D (batch mode) tensor to pool, but got {x}")
    if not (x.dtype.is_floating_point or x.dtype in integers):
        raise NotImplementedError(f"this pooling is not implemented for {x.dtype}")
    for size in x.sizes[-rank:]:
        require(size > 0, f"Expected the input to have non-zero size for non-batch dimensions, but got {x}")


def _form_like(x: Form, lengths: Sequence[Size], is_max_pool: bool = False) -> Form:
    """Of the CPU's kernels for volumes, only plain max pooling keeps the channels last."""
    keeps_format = x.ndim == len(lengths) + 2 and (x.ndim == 4 or is_max_pool)
    memory_format = suggested_format(x.layout) if keeps_format else torch.contiguous_format
    return dense_form(x.dtype, (*x.sizes[: -len(lengths)], *lengths), memory_format)


def _with_indices(form: Form) -> list[Form]:
    return [form, form_of(torch.int64, form.layout)]


def _gradient_form(grad: Form, x: Form, lengths: Sequence[Size], is_max_pool: bool = False) -> Form:
    sizes = (*x.sizes[: -len(lengths)], *lengths)
    require_same(grad.sizes, sizes, f"Expected a gradient of sizes {list(sizes)}, but got {grad}")
    require(grad.dtype == x.dtype, f"expected dtype {x.dtype} for the gradient, but got {grad.dtype}")
    return _form_like(x, x.sizes[-len(lengths) :], is_max_pool)


def _windows(
    rank: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
    **_: Any,
) -> list[Window]:
    given = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding, "dilation": dilation}
    windows = list(map(Window, *(per_axis(value, rank, name) for name, value in given.items())))
    for window in windows:
        require(
            min(window.kernel, window.stride, window.dilation) > 0, f"sizes should be greater than zero in {window}"
        )
        require(0 <= window.padding <= window.kernel // 2, f"pad should be at most half of kernel size in {window}")
    return windows


def _slid(rank: int, x: Form, ceil_mode: bool, **arguments: Any) -> Shape:
    """How many windows fit along each axis."""
    is_max = "dilation" in arguments
    _check_image(x, rank, [torch.int64, *[torch.int32, torch.int16, torch.int8, torch.uint8] * is_max])
    require(x.sizes[-rank - 1] > 0, f"Expected the input to have channels, but got {x}")
    require(arguments.get("divisor_override") != 0, "divisor must be not zero")
    lengths = []
    for size, window in zip(x.sizes[-rank:], _windows(rank, **arguments)):
        if rank == 3 and not is_max:
            require(size >= window.kernel, f"the input {x} is smaller than the kernel size")
        count = (size + 2 * window.padding - window.span + (window.stride - 1) * ceil_mode) // window.stride + 1
        lengths.append(minimum(count, (size + window.padding - 1) // window.stride + 1) if ceil_mode else count)
        require(lengths[-1] > 0, f"Given the input {x}, the calculated output size is too small")
    return tuple(lengths)


def _sliding_constants(rank: int, x: Form, **arguments: Any) -> dict[str, list[Window | None]]:
    """None stands for a window that is the whole axis, whose length can then change without a compile."""
    pairs = zip(x.sizes[-rank:], _windows(rank, **arguments))
    return {"windows": [None if (w.kernel, w.span, w.padding) == (size, size, 0) else w for size, w in pairs]}


def _sliding(x: Extent, y: Extent, windows: Sequence[Window | None]) -> list[Sliding | Taps]:
    axes = enumerate(windows, x.ndim - len(windows))
    return [window.over(x, axis, y.capacities[axis]) if window else whole(x, axis) for axis, window in axes]


def _maxima(x: Padded, axes: Sequence[Sliding | Taps]) -> tuple[Array, Array]:
    values, indices = x.array, x.flat_positions([taps.axis for taps in axes])
    for taps in reversed(axes):
        values, indices = taps.max(values, indices)
    return values, indices


def _averages(x: Padded, axes: Sequence[Sliding | Taps], divisor: Integer) -> Array:
    total = functools.reduce(lambda array, taps: taps.sum(array), axes, cast(x.array, widened(x.dtype)))
    divisor = cast(divisor, total.dtype)
    return total / divisor if is_float(x.dtype) else lax.div(total, jnp.broadcast_to(divisor, total.shape))


def _shared_out(grad: Padded, out: Extent, axes: Sequence[Sliding | Taps], divisor: Integer) -> Array:
    dtype = widened(grad.dtype)
    shares = grad.where_real(cast(grad.array, dtype) / cast(divisor, dtype), 0, along=[taps.axis for taps in axes])
    return functools.reduce(lambda array, taps: taps.spread(array, out.capacities[taps.axis]), axes, shares)


def _divisor(
    x: Extent, y: Extent, windows: Sequence[Window | None], count_include_pad: bool, given: Length | None
) -> Integer:
    if given is not None:
        return given
    divisor: Integer = 1
    for axis, window in enumerate(windows, x.ndim - len(windows)):
        if window is None:
            divisor = divisor * x.sizes[axis]
            continue
        starts, margin = window.starts(y.capacities[axis]), window.padding * count_include_pad
        counts = jnp.minimum(starts + window.kernel, x.sizes[axis] + margin) - jnp.maximum(starts, -margin)
        divisor = divisor * along(counts, axis, x.ndim)
    return divisor


def _scattered(values: Padded, indices: Padded, out: Extent, rank: int, add: bool) -> Array:
    """Puts each value where its index says, in a plane of `rank` axes."""
    lead, plane = out.capacities[:-rank], range(out.ndim - rank, out.ndim)
    channels, capacity = lead[-1], math.prod(out.capacities[-rank:])
    total = math.prod(lead) * capacity
    # One flat index, with the channels last as a convolution has them, is by far the quickest for XLA to scatter by.
    index = cast(indices.array, index_dtype(total))
    image = indices.positions(0).astype(index.dtype) if len(lead) > 1 else 0
    places = (image * capacity + index) * channels + indices.positions(len(lead) - 1)
    places = indices.where_real(jnp.where((index >= 0) & (index < capacity), places, total), total)
    places, updates = (jnp.moveaxis(array, len(lead) - 1, -1).ravel() for array in (places, values.array))
    place = jnp.zeros(total, values.dtype).at[places]
    flat = (place.add if add else place.set)(updates, mode="drop", wrap_negative_indices=False)
    if not any(map(out.is_padded, plane)):
        return jnp.moveaxis(flat.reshape(*lead[:-1], *out.capacities[-rank:], channels), -1, len(lead) - 1)
    joined = Padded(flat.reshape(*lead[:-1], capacity, channels).mT, (*out.sizes[:-rank], out.count(plane)))
    return regroup(joined, out, [(1, 1)] * len(lead) + [(1, rank)])


def _adaptive(x: Extent, y: Extent, rank: int) -> tuple[list[Sliding | Taps], Integer]:
    """The windows along each axis, and the number of elements in each."""
    axes: list[Sliding | Taps] = []
    divisor: Integer = 1
    for axis in range(x.ndim - rank, x.ndim):
        size, count, capacity = x.sizes[axis], y.sizes[axis], x.capacities[axis]
        taps: Sliding | Taps
        if y.is_one(axis):
            taps, counts = whole(x, axis), size
        elif not (x.is_padded(axis) or y.is_padded(axis)) and capacity % y.capacities[axis] == 0:
            counts = width = capacity // y.capacities[axis]
            taps = Window(width, width).over(x, axis, y.capacities[axis])
        else:
            positions, parts = lax.iota(jnp.int64, y.capacities[axis]), jnp.maximum(count, 1)
            starts, ends = positions * size // parts, ((positions + 1) * size + parts - 1) // parts
            width = capacity if y.is_padded(axis) else min(capacity, capacity // y.capacities[axis] + 2)
            taps, counts = between(starts, ends, width, axis), along(ends - starts, axis, x.ndim)
        axes.append(taps)
        divisor = divisor * counts
    return axes, divisor


def _adapted(rank: int, x: Form, output_size: Sequence[Size]) -> Form:
    _check_image(x, rank)
    require(len(output_size) == rank, f"output_size must have {rank} elements, but got {output_size}")
    for size in output_size:
        require(size >= 0, f"elements of output_size must be greater than or equal to 0, but got {output_size}")
    return _form_like(x, output_size)


class _PerPlane(Taps):
    """Windows that differ from plane to plane: `index` has two more axes in front, for the batch and the channels."""

    def _read(self, array: Array) -> Array:
        assert self.index is not None
        index = jnp.expand_dims(self.index, [*range(2, self.axis), *range(self.axis + 2, array.ndim + 1)])
        return jnp.take_along_axis(jnp.expand_dims(array, self.axis + 1), index, self.axis, mode="clip")


def _fractional(x: Extent, y: Extent, axis: int, kernel: int, sample: Array) -> Taps:
    room, last, positions = x.sizes[axis] - kernel, y.sizes[axis] - 1, y.positions(axis).ravel()
    step = cast(cast(room, jnp.float64) / jnp.maximum(last, 1), sample.dtype)
    starts = cast((positions + sample) * step, jnp.int32) - cast(sample * step, jnp.int32)
    return _PerPlane(axis, jnp.where(positions == last, room, starts)[..., None] + jnp.arange(kernel))


def _pooling(rank: int) -> None:
    def op(name: str) -> Packet:
        return getattr(aten, name.format(f"{rank}d"))

    def sliding_form(**arguments: Any) -> Form:
        return _form_like(arguments["x"], _slid(rank, **arguments), "dilation" in arguments)

    def sliding_gradient_form(**arguments: Any) -> Form:
        return _gradient_form(arguments["grad"], arguments["x"], _slid(rank, **arguments))

    def gradient_form(grad: Form, x: Form, indices: Form | None = None, dilation: Sequence[int] | None = None) -> Form:
        _check_image(x, rank)
        if indices:
            require_same(indices.sizes, grad.sizes, f"Expected indices that match the gradient {grad}, got {indices}")
            require(indices.dtype == torch.int64, f"Expected indices of dtype int64, but got {indices}")
        return _gradient_form(grad, x, grad.sizes[-rank:], dilation is not None)

    def sliding_constants(**arguments: Any) -> dict[str, list[Window | None]]:
        return _sliding_constants(rank, **arguments)

    sliding = functools.partial(rule, constants=sliding_constants, unused=_WINDOW, weight=3)

    @sliding(op("max_pool{}_with_indices"), forms=lambda **given: _with_indices(sliding_form(**given)))
    def max_pool(x: Padded, windows: Sequence[Window | None], *, outs: Sequence[Extent]) -> tuple[Array, Array]:
        return _maxima(x, _sliding(x, outs[0], windows))

    @sliding(op("avg_pool{}"), forms=sliding_form)
    def avg_pool(
        x: Padded,
        count_include_pad: bool,
        divisor_override: Length | None,
        windows: Sequence[Window | None],
        *,
        out: Extent,
    ) -> Array:
        return _averages(x, _sliding(x, out, windows), _divisor(x, out, windows, count_include_pad, divisor_override))

    @sliding(op("avg_pool{}_backward"), forms=sliding_gradient_form)
    def avg_pool_backward(
        grad: Padded,
        x: Padded,
        count_include_pad: bool,
        divisor_override: Length | None,
        windows: Sequence[Window | None],
    ) -> Array:
        divisor = _divisor(x, grad, windows, count_include_pad, divisor_override)
        return _shared_out(grad, x, _sliding(x, grad, windows), divisor)

    def adaptive_form(x: Form, output_size: Sequence[Size]) -> Form:
        return _adapted(rank, x, output_size)

    @rule(op("_adaptive_avg_pool{}"), forms=adaptive_form, unused=["output_size"], weight=3)
    def adaptive_avg_pool(x: Padded, *, out: Extent) -> Array:
        return _averages(x, *_adaptive(x, out, rank))

    @rule(op("_adaptive_avg_pool{}_backward"), forms=gradient_form, weight=3)
    def adaptive_avg_pool_backward(grad: Padded, x: Padded) -> Array:
        return _shared_out(grad, x, *_adaptive(x, grad, rank))

    @rule(
        op("adaptive_max_pool{}"),
        forms=lambda x, output_size: _with_indices(adaptive_form(x, output_size)),
        unused=["output_size"],
        weight=3,
    )
    def adaptive_max_pool(x: Padded, *, outs: Sequence[Extent]) -> tuple[Array, Array]:
        return _maxima(x, _adaptive(x, outs[0], rank)[0])

    @rule(
        *map(
            op, ("max_pool{}_with_indices_backward", "adaptive_max_pool{}_backward", "fractional_max_pool{}_backward")
        ),
        forms=gradient_form,
        unused=[*_WINDOW, "output_size"],
        weight=4,
    )
    def max_pool_backward(grad: Padded, x: Padded, indices: Padded) -> Array:
        return _scattered(grad.astype(widened(grad.dtype)), indices, x, rank, add=True)

    def fractional_forms(x: Form, kernel_size: Sequence[int], output_size: Sequence[int], samples: Form) -> list[Form]:
        sizes = _adapted(rank, x, output_size).sizes
        message = f"fractional pooling cannot fit {output_size} windows of {kernel_size} in {x}"
        for size, kernel, count in zip(x.sizes[-rank:], per_axis(kernel_size, rank, "kernel_size"), output_size):
            require(kernel > 0 and count + kernel - 1 + (rank == 3) <= size, message)
        message = f"the random samples {samples} do not match the input {x}"
        require(samples.ndim == 3 and samples.dtype == x.dtype, message)
        require_same(samples.sizes[1:], (x.sizes[-rank - 1], rank), message)
        require(samples.sizes[0] >= (x.sizes[0] if x.ndim == rank + 2 else 1), message)
        return _with_indices(dense_form(x.dtype, sizes))

    @rule(op("fractional_max_pool{}"), forms=fractional_forms, unused=["output_size"], weight=6)
    def fractional_max_pool(
        x: Padded, kernel_size: Sequence[int], samples: Array, *, outs: Sequence[Extent]
    ) -> tuple[Array, Array]:
        added, y = (1,) * (rank + 2 - x.ndim), outs[0]
        x, y = (
            Padded(x.array.reshape(added + x.capacities), added + x.sizes),
            Extent(y.dtype, added + y.sizes, added + y.capacities),
        )
        samples = refit(samples, (*x.capacities[:2], rank))
        samples = samples[..., ::-1] if rank == 2 else samples  # an image's first sample is for its width
        kernels = enumerate(per_axis(kernel_size, rank, "kernel_size"))
        return _maxima(x, [_fractional(x, y, 2 + i, kernel, samples[..., i, None]) for i, kernel in kernels])

    def unpooled_form(x: Form, indices: Form, output_size: Sequence[Size], stride: Sequence[int] = ()) -> Form:
        require(indices.dtype == torch.int64, f"elements in indices should be type int64 but got: {indices.dtype}")
        require_same(indices.sizes, x.sizes, f"Expected indices of the same shape as the input {x}, but got {indices}")
        require(all(step > 0 for step in stride), f"strides should be greater than zero, but got {stride}")
        form = _adapted(rank, x, output_size)
        require(x.sizes[-rank - 1] > 0, f"Expected the input to have channels, but got {x}")
        return form

    @rule(op("max_unpool{}"), forms=unpooled_form, unused=[*_WINDOW, "output_size"], weight=4)
    def max_unpool(x: Padded, indices: Padded, *, out: Extent) -> Array:
        is_inside = (indices.array >= 0) & (indices.array < out.count(range(-rank, 0)))
        ensure(is_inside, RuntimeError, "Found an invalid max index for the output's size", over=indices)
        return _scattered(x, indices, out, rank, add=False)


_pooling(2)
_pooling(3)
