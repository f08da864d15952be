"""Advanced indexing, and the positions that a mask keeps."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax import lax

from ... import interrupts
from ...graph import Form, dense_form, form_of
from ...layout import Layout, views
from ...layout.shapes import Shape, broadcast
from ...sizes import Size
from ..backend import target
from ..checks import ensure
from ..dtypes import cast
from ..padded import Coordinates, Extent, Padded, index_dtype
from ..rule import Array, Length, aten, rule
from .creation import require_broadcastable

_OUT_OF_BOUNDS = "index is out of bounds for dimension {}"


def _coordinate_forms(x: Form, count: Size) -> list[Form]:
    return [dense_form(torch.int64, [count])] * x.ndim


@rule(forms=_coordinate_forms, weight=8)
def coordinates(x: Padded, count: Length, *, outs: Sequence[Extent]) -> list[Padded]:
    """For each axis, the coordinates of the `count` elements that are not zero. Any further ones are garbage."""
    found = _coordinates(x, outs[0].capacities[0])
    return [Padded(array, outs[0].sizes, Coordinates((size,))) for array, size in zip(found, x.sizes)]


def _coordinates(x: Padded, room: int) -> list[Array]:
    flat = target().kept_positions(x.astype(bool).filled(False).ravel(), room)
    found = []
    for capacity in reversed(x.capacities[1:]):
        found.append(lax.rem(flat, cast(capacity, flat.dtype)))
        flat = lax.div(flat, cast(capacity, flat.dtype))
    return [flat, *reversed(found)]


def _nonzero_form(x: Form, count: Size) -> Form:
    """Column-major, as on the CPU."""
    return form_of(torch.int64, views.t(Layout.dense([x.ndim, count])))


@rule(forms=_nonzero_form, weight=8)
def nonzero(x: Padded, count: Length, *, out: Extent) -> Padded:
    hint = Coordinates(x.sizes, axis=1 if x.ndim > 1 else None)
    return Padded(jnp.stack(_coordinates(x, out.capacities[0]), axis=1), out.sizes, hint)


def _first_result_axis(indices: Sequence[Form | None]) -> int:
    """Where the indices' own axes go: in their place if they are adjacent, and otherwise first."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    return used[0] if used[-1] - used[0] == len(used) - 1 else 0


def _indexed_sizes(x: Form, indices: Sequence[Form | None]) -> Shape:
    try:
        common = broadcast(*(index.sizes for index in indices if index is not None))
    except interrupts.unless_signalled(RuntimeError):
        shapes = ", ".join(str(list(index.sizes)) for index in indices if index is not None)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    rest = [size for axis, size in enumerate(x.sizes) if axis >= len(indices) or indices[axis] is None]
    first = _first_result_axis(indices)
    return (*rest[:first], *common, *rest[first:])


def _selector(x: Padded, indices: Sequence[Padded | None], drop_padding: bool) -> tuple[Array | slice, ...]:
    """A NumPy-style index. An entry that is padding points at garbage, or with `drop_padding` past the end."""
    present = [index for index in indices if index is not None]
    selector: list[Array | slice] = []
    for axis, index in enumerate(indices):
        if index is None:
            selector.append(slice(None))
            continue
        size, array = x.sizes[axis], cast(index.array, jnp.int64)
        if not index.is_within(size):
            array = jnp.where(array < 0, array + size, array)
            fine = (array >= 0) & (array < size)
            for other in present:  # an index that is broadcast against an empty one is never used
                fine = fine if other is index else fine | (other.count() == 0)
            ensure(fine, IndexError, _OUT_OF_BOUNDS.format(axis), over=index)
        array = index.where_real(array, x.capacities[axis]) if drop_padding else array
        selector.append(array.astype(index_dtype(x.capacities[axis])))
    return tuple(selector)


@rule(aten.index.Tensor, sizes=_indexed_sizes, weight=2)
def index(x: Padded, indices: Sequence[Padded | None]) -> Array:
    return x.array.at[_selector(x, indices, drop_padding=False)].get(mode="clip", wrap_negative_indices=False)


def _put_sizes(x: Form, indices: Sequence[Form | None], values: Form) -> Shape:
    target = _indexed_sizes(x, indices)
    message = f"shape mismatch: value tensor of shape {list(values.sizes)} cannot be broadcast to {list(target)}"
    require_broadcastable(values.sizes, target, message)
    return x.sizes


@rule(aten.index_put, sizes=_put_sizes, weight=4)
def index_put(x: Padded, indices: Sequence[Padded | None], values: Array, accumulate: bool) -> Array:
    place = x.array.at[_selector(x, indices, drop_padding=True)]
    update = place.set if not accumulate else place.max if x.dtype == bool else place.add
    return update(cast(values, x.dtype), mode="drop", wrap_negative_indices=False)
