"""Padding a tensor at its edges: with a constant, or with its own elements."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form, dense_form, form_of
from ...layout import Layout
from ...layout.layout import preserved, suggested_format
from ...layout.shapes import Shape, require_same
from ...sizes import Size, maximum, minimum, provably, require
from ..dtypes import cast, widened
from ..padded import Extent, Integer, Padded, shifted
from ..rule import Array, Lengths, Scalar, aten, rule
from .windows import Taps

Amount = TypeVar("Amount", Size, Integer)


def _edges(ndim: int, pad: Sequence[Amount]) -> Iterator[tuple[int, Amount, Amount]]:
    """Each padded axis, with what is added before it and after it."""
    return zip(reversed(range(ndim)), pad[::2], pad[1::2])


def _padded_sizes(x: Form, pad: Sequence[Size]) -> Shape:
    sizes = list(x.sizes)
    for axis, before, after in _edges(x.ndim, pad):
        sizes[axis] += before + after
    return tuple(sizes)


def _constant_form(x: Form, pad: Sequence[Size]) -> Form:
    require(len(pad) % 2 == 0, f"Length of pad must be even but instead it equals {len(pad)}")
    require(len(pad) <= 2 * x.ndim, f"Length of pad should be no more than twice the number of dimensions of {x}")
    for axis, before, after in _edges(x.ndim, pad):
        require(
            x.sizes[axis] + minimum(before, 0) + minimum(after, 0) >= 0, f"the padding {pad} crops more than {x} has"
        )
    sizes = _padded_sizes(x, pad)
    if all(provably(amount <= 0) for amount in pad):  # the CPU then clones a slice
        return form_of(x.dtype, preserved(Layout(sizes, x.layout.strides)))
    return dense_form(x.dtype, sizes, suggested_format(x.layout))


@rule(aten.constant_pad_nd, forms=_constant_form)
def constant_pad(x: Padded, pad: Lengths, value: Scalar, *, out: Extent) -> Array:
    array, value = x.array, cast(value, x.dtype)
    config = [(0, 0, 0)] * x.ndim
    for axis, before, after in _edges(x.ndim, pad):
        if not isinstance(before, int):
            source = out.positions(axis) - before
            moved = shifted(array, -before, out.capacities[axis], axis)
            array = jnp.where((source >= 0) & (source < x.sizes[axis]), moved, value)
        elif before or not isinstance(after, int) or after > 0:
            array = x.where_real(array, value, along=axis)
            config[axis] = (before, out.capacities[axis] - x.capacities[axis] - before, 0)
    return lax.pad(array, value, config)


def _reflected(positions: Array, size: Integer) -> Array:
    return size - 1 - abs(size - 1 - abs(positions))


def _replicated(positions: Array, size: Integer) -> Array:
    return jnp.clip(positions, 0, size - 1)


def _from_edges(name: str, rank: int, source: Callable[[Array, Integer], Array]) -> None:
    def all_taps(x: Extent, y: Extent, padding: Sequence[Integer]) -> Iterator[Taps]:
        for axis, before, _ in _edges(x.ndim, padding):
            yield Taps(axis, source(y.positions(axis).reshape(-1, 1) - before, x.sizes[axis]))

    def form_like(x: Form, sizes: Shape) -> Form:
        keeps_format = x.ndim == rank + 2
        return dense_form(x.dtype, sizes, suggested_format(x.layout) if keeps_format else torch.contiguous_format)

    def padded_form(x: Form, padding: Sequence[Size]) -> Form:
        require(len(padding) == 2 * rank, f"padding size is expected to be {2 * rank}, but got: {len(padding)}")
        message = f"Expected {rank + 1}D or {rank + 2}D tensor with non-zero dimensions but for the batch, got {x}"
        require(x.ndim - rank in (1, 2), message)
        if x.dtype == torch.bool:
            raise NotImplementedError(f"{name} is not implemented for {x.dtype}")
        sizes = _padded_sizes(x, padding)
        for size in x.sizes[-rank - 1 :]:
            require(size > 0, message)
        for axis, *amounts in _edges(x.ndim, padding):
            require(sizes[axis] > 0, f"the input {x} is too small for the padding {padding}")
            if source is _reflected:
                require(maximum(*amounts) < x.sizes[axis], f"Padding {padding} should be less than the sizes of {x}")
        return form_like(x, sizes)

    def gradient_form(grad: Form, x: Form, padding: Sequence[Size]) -> Form:
        sizes = padded_form(x, padding).sizes
        require_same(grad.sizes, sizes, f"Expected a gradient of sizes {list(sizes)}, but got {grad}")
        return form_like(x, x.sizes)

    @rule(getattr(aten, name), forms=padded_form, weight=2)
    def forward(x: Padded, padding: Lengths, *, out: Extent) -> Array:
        return functools.reduce(lambda array, taps: taps.sum(array), all_taps(x, out, padding), x.array)

    @rule(getattr(aten, f"{name}_backward"), forms=gradient_form, weight=4)
    def backward(grad: Padded, x: Padded, padding: Lengths) -> Array:
        array = grad.astype(widened(grad.dtype)).filled(0, along=range(-rank, 0))
        for taps in all_taps(x, grad, padding):
            array = taps.spread(array, x.capacities[taps.axis])
        return array


for _rank in (1, 2, 3):
    _from_edges(f"reflection_pad{_rank}d", _rank, _reflected)
    _from_edges(f"replication_pad{_rank}d", _rank, _replicated)
