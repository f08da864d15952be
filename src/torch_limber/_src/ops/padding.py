"""Padding a tensor at its edges: with a constant, or with its own elements."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..graph import Form, dense_form, form_of
from ..layout import Layout
from ..layout.layout import preserved, suggested_format
from ..layout.shapes import Shape
from ..sizes import Size, minimum, provably, require
from .dtypes import cast
from .padded import Extent, Padded, shifted
from .rule import Array, Lengths, Scalar, aten, rule


def _edges(ndim: int, pad: Sequence[Any]) -> Iterator[tuple[int, Any, Any]]:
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
