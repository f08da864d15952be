"""The primitives behind `unique`, `bincount` and `repeat_interleave`. The frontend gives their results their sizes."""

import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form, dense_form
from ...sizes import Size
from ..checks import ensure
from ..dtypes import cast, widened
from ..padded import Extent, Padded, index_dtype, take
from ..rule import Array, Length, rule
from .ordering import ranked, sorted_elements, sorting_positions
from .sorting import SORTING, starts_of_runs


def _integers_for_rows(x: Form) -> Form:
    return dense_form(torch.int64, x.sizes[:1])


@rule(forms=lambda x: dense_form(x.dtype, x.sizes), weight=SORTING // 4)
def in_order(x: Padded) -> Array:
    return sorted_elements(x, 0)


@rule(forms=_integers_for_rows, weight=SORTING)
def row_order(x: Padded) -> Array:
    """The positions that sort the rows of a matrix, as words are sorted."""
    keys = ranked(x, 0)

    def by_column(done: Array, order: Array) -> Array:
        column = lax.dynamic_index_in_dim(keys, x.sizes[1] - 1 - done, 1, keepdims=False)
        return take(order, sorting_positions(take(column, order, 0), 0), 0)

    return lax.fori_loop(0, x.sizes[1], by_column, lax.iota(jnp.int32, len(keys)))


@rule(forms=lambda x: dense_form(torch.bool, x.sizes[:1]))
def new_rows(x: Padded) -> Array:
    """Which rows differ from the one before."""
    others = range(1, x.ndim)
    return jnp.any(x.where_real(starts_of_runs(x, 0), False, along=others), others)


@rule(forms=_integers_for_rows)
def run_lengths(x: Padded, end: Length) -> Array:
    """The lengths of the runs that start at `x`."""
    return jnp.where(x.positions(0) == x.sizes[0] - 1, end, jnp.roll(x.array, -1)) - x.array


@rule(forms=lambda x, order: _integers_for_rows(x), weight=8)
def run_numbers(x: Padded, order: Padded | None) -> Array:
    """For each row, the number of its run. `x` marks where runs start, once the rows are put in `order`."""
    numbers = lax.cumsum(cast(x.array, index_dtype(x.capacities[0]))) - 1
    if order is None:
        return numbers
    return jnp.zeros_like(numbers).at[order.filled(len(numbers))].set(numbers, mode="drop")


@rule(forms=lambda: dense_form(torch.int64, ()))
def bins_needed(x: Padded) -> Array:
    x = x.astype(jnp.int64)
    ensure(x.array >= 0, RuntimeError, "bincount only supports 1-d non-negative integral inputs.", over=x)
    return jnp.max(x.filled(-1)) + 1


@rule(forms=lambda size, dtype: dense_form(dtype, [size]), weight=4)
def tally(x: Padded, weights: Array | None, size: Length, *, out: Extent) -> Array:
    """How often each number occurs, or the sum of its weights. Those outside the result are left out."""
    dtype, capacity = widened(out.dtype), out.capacities[0]
    bins = jnp.zeros(capacity, dtype).at[x.astype(jnp.int64).filled(capacity)]
    return bins.add(1 if weights is None else cast(weights, dtype), mode="drop", wrap_negative_indices=False)


def _repeated_form(x: Form, size: Size) -> Form:
    return dense_form(x.dtype, [size])


@rule(forms=_repeated_form, weight=8)
def repeated_positions(x: Padded, size: Length, *, out: Extent) -> Array:
    """Each position of `x`, as many times as `x` says."""
    repeats, capacity = x.astype(jnp.int64).filled(0), out.capacities[0]
    ensure(repeats >= 0, RuntimeError, "repeats can not be negative")
    ensure(jnp.sum(repeats) == size, RuntimeError, "repeat_interleave: output_size is not the sum of the repeats")
    ends = jnp.zeros(capacity, index_dtype(len(repeats))).at[lax.cumsum(repeats)].add(1, mode="drop")
    return lax.cumsum(ends)
