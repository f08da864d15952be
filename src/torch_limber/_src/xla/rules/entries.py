"""Reading and adding to a dense tensor at a sparse tensor's indices, which have a row for each of its first axes.

The check is a call of its own. A program without one can add to a large table where it lies: see Note [Donation].
"""

from collections.abc import Sequence

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...sizes import Size
from ..checks import ensure
from ..dtypes import cast, highest, widened
from ..padded import Extent, Padded, index_dtype, take
from ..rule import Array, Length, Lengths, rule
from .ordering import sorting_positions
from .sorting import SORTING


def _rows_are_exact(indices: Form) -> dict[str, list[int]]:
    return {"indices": [0]}


@rule(forms=lambda: [], exact=_rows_are_exact, weight=0)
def check_indices(indices: Padded, sizes: Lengths) -> None:
    limits = jnp.stack([cast(size, indices.dtype) for size in sizes])[:, None]
    is_inside = (indices.array >= 0) & (indices.array < limits)
    ensure(is_inside, IndexError, "an index of a sparse tensor is out of bounds", over=indices)


def _entry_form(x: Form, indices: Form) -> Form:
    return dense_form(x.dtype, (indices.sizes[1], *x.sizes[int(indices.sizes[0]) :]))


@rule(forms=_entry_form, exact=_rows_are_exact)
def read_at(x: Array, indices: Array) -> Array:
    return x.at[tuple(indices)].get(mode="clip", wrap_negative_indices=False)


@rule(forms=lambda x: dense_form(x.dtype, x.sizes), exact=_rows_are_exact)
def added_at(x: Array, indices: Padded, values: Array) -> Array:
    return _added(x, _places(indices), values)


def _places(indices: Padded) -> tuple[Array, ...]:
    """The padding lies outside any tensor."""
    return tuple(indices.filled(highest(indices.dtype), along=1))


def _added(x: Array, places: tuple[Array, ...], values: Array) -> Array:
    return (x.at[places].max if x.dtype == bool else x.at[places].add)(values, mode="drop", wrap_negative_indices=False)


def _summed(places: tuple[Array, ...], values: Array, out: Extent) -> Array:
    """A sum of 16 bits is rounded once."""
    return _added(jnp.zeros(out.capacities, wide := widened(out.dtype)), places, cast(values, wide))


@rule(forms=lambda values, sizes: dense_form(values.dtype, sizes), exact=_rows_are_exact)
def summed_at(indices: Padded, values: Array, sizes: Lengths, *, out: Extent) -> Array:
    return _summed(_places(indices), values, out)


@rule(forms=lambda dense, rows: dense_form(dense.dtype, (rows, dense.sizes[1])), exact=_rows_are_exact, weight=16)
def entries_times(indices: Padded, values: Array, dense: Array, rows: Length, inner: int, *, out: Extent) -> Array:
    """A sparse matrix times a dense one, along the sparse one's axis `inner`."""
    terms = cast(values, widened(out.dtype))[:, None] * take(dense, indices.array[inner], 0)
    return _summed((_places(indices)[1 - inner],), terms, out)


def _group_forms(indices: Form) -> list[Form]:
    return [dense_form(torch.int64, (1, indices.sizes[1])), dense_form(torch.int64, ())]


@rule(forms=_group_forms, exact=_rows_are_exact, weight=SORTING)
def entry_groups(indices: Padded, sizes: Lengths) -> tuple[Array, Array]:
    """Entries that coincide are a group. Gives each entry's group, numbered in row-major order, and their count."""
    keys = jnp.zeros_like(indices.array[0])
    for row, size in zip(indices.array, sizes, strict=True):
        keys = keys * size + row
    is_real = indices.positions(1)[0] < indices.sizes[1]
    keys = jnp.where(is_real, keys, highest(keys.dtype))
    ordered = take(keys, order := sorting_positions(keys, 0), 0)
    is_new = (ordered != jnp.roll(ordered, 1)).at[0].set(True) & is_real
    numbers = jnp.cumsum(is_new, dtype=index_dtype(len(keys)))
    return jnp.zeros_like(numbers).at[order].set(numbers - 1, unique_indices=True)[None], numbers[-1]


def _merged_forms(indices: Form, values: Form, count: Size) -> list[Form]:
    return [dense_form(indices.dtype, (indices.sizes[0], count)), dense_form(values.dtype, (count, *values.sizes[1:]))]


@rule(forms=_merged_forms, exact=_rows_are_exact, weight=2)
def merged_entries(
    indices: Array, values: Array, groups: Padded, count: Length, *, outs: Sequence[Extent]
) -> tuple[Array, Array]:
    """One entry for each group."""
    places = _places(groups)
    merged = jnp.zeros((outs[0].capacities[1], len(indices)), indices.dtype).at[places].set(indices.T, mode="drop")
    return merged.T[: outs[0].capacities[0]], _summed(places, values, outs[1])
