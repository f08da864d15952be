"""Reading and adding to a dense tensor at a sparse tensor's indices, which have a row for each of its first axes.

The check is a call of its own. A program without one can add to a large table where it lies: see Note [Donation].
"""

import jax.numpy as jnp

from ...graph import Form, dense_form
from ..checks import ensure
from ..dtypes import cast, highest
from ..padded import Padded
from ..rule import Array, Lengths, rule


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
    place = x.at[tuple(indices.filled(highest(indices.dtype), along=1))]
    return (place.max if x.dtype == bool else place.add)(values, mode="drop", wrap_negative_indices=False)
