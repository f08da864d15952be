"""Products of matrices whose rows are sorted into groups, as tokens are by expert.

The rows are cut into tiles that each lie in one group. So the work follows the rows, and an empty group costs nothing.
A loop takes one tile at a time. Where loops are dear, one batched product takes all, each with a copy of its matrix.
XLA's own ragged product is no use there: on a GPU it multiplies every row by every matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ...graph import Form, dense_form
from ...sizes import require_equal
from ..backend import target
from ..checks import ensure
from ..dtypes import cast, highest, widened
from ..padded import Extent, Integer, Padded, refit, take
from ..rule import Array, rule
from ..target import dot
from .products import CONTRACTION

#: A shorter tile takes as long, since its matrix has to be read. A taller one is no quicker for each row.
_SHORTEST_TILE, _TALLEST_TILE = 8, 256
_CONTRACTION_DIFFERS = "contraction dimension of mat_a and mat_b must match"


class _Batch(NamedTuple):
    #: For each tile its group, its rows, and which of those are the group's own.
    groups: Array
    rows: Array
    is_own: Array
    #: For each row its place among those of all tiles, and whether it is in any group.
    places: Array
    is_used: Array

    def of(self, x: Array) -> Array:
        return jnp.where(self.is_own[..., None], take(x, self.rows, 0), 0)


class _Tiles:
    def __init__(self, ends: Padded, rows: Integer, capacity: int) -> None:
        before = jnp.pad(ends.array, (1, 0))[:-1]
        ensure(ends.array >= before, RuntimeError, "the offsets of a grouped product must not fall", over=ends)
        ends = ends.like(jnp.minimum(ends.array, cast(rows, ends.dtype)))
        self._ends, self._total = ends.filled(highest(ends.dtype)), ends.filled(0).max()
        # Each group wastes less than one tile, so with tiles of an average group the work is at most doubled.
        self._capacity, self._average = capacity, -(-capacity // len(self._ends))
        self.height = min(max(capacity // len(self._ends), _SHORTEST_TILE), _TALLEST_TILE, capacity)

    def all_at_once(self) -> _Batch:
        height, ends = self._average, jnp.minimum(self._ends, self._total)
        starts = jnp.pad(ends, (1, 0))[:-1]
        tiles_of_group = (ends - starts + height - 1) // height
        tile_ends = jnp.cumsum(tiles_of_group)
        #: From a row's index to its place among the rows of all tiles.
        shifts = (tile_ends - tiles_of_group) * height - starts
        tiles, rows = jnp.arange(min(2 * len(ends), self._capacity)), jnp.arange(self._capacity)
        groups, owners = ((x[:, None] >= limits[:-1]).sum(1) for x, limits in ((tiles, tile_ends), (rows, ends)))
        taken = (tiles * height - shifts[groups])[:, None] + jnp.arange(height)
        return _Batch(groups, taken, taken < ends[groups, None], rows + shifts[owners], rows < self._total)

    def with_spare_rows(self, x: Array) -> Array:
        return refit(x, (len(x) + self.height, x.shape[1]))

    def fold(self, visit: Callable[..., Array], result: Array, *matrices: Array) -> Array:
        """Calls `visit(result, group, start, is_own, *tiles)`. Rows that are not the group's own hold anything."""
        matrices = tuple(map(self.with_spare_rows, matrices))

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            start, result = state
            group = jnp.argmax(self._ends > start)
            stop = jnp.minimum(start + self.height, self._ends[group])
            is_own = lax.broadcasted_iota(start.dtype, (self.height, 1), 0) < stop - start
            tiles = (lax.dynamic_slice_in_dim(x, start, self.height) for x in matrices)
            return stop, visit(result, group, start, is_own, *tiles)

        return lax.while_loop(lambda state: state[0] < self._total, step, (jnp.zeros_like(self._total), result))[1]


def _rows_form(x: Form, weights: Form, ends: Form, inner: int) -> Form:
    require_equal(x.sizes[1], weights.sizes[1 + inner], _CONTRACTION_DIFFERS)
    require_equal(ends.sizes[0], weights.sizes[0], "matrix batch sizes have to match")
    return dense_form(x.dtype, (x.sizes[0], weights.sizes[2 - inner]))


@rule(forms=_rows_form, precision="matmul", weight=CONTRACTION)
def grouped_rows(x: Padded, weights: Padded, ends: Padded, inner: int, *, out: Extent) -> Array:
    """Each row times its group's matrix, along that matrix's axis `inner`. Rows past the last group give zeros."""
    tiles, matrices = _Tiles(ends, x.sizes[0], x.capacities[0]), weights.filled(0, along=1 + inner)
    if not target().has_cheap_loops:
        batch, axes = tiles.all_at_once(), (([2], [1 + inner]), ([0], [0]))
        products = lax.dot_general(batch.of(x.filled(0, along=1)), take(matrices, batch.groups, 0), axes)
        return jnp.where(batch.is_used[:, None], take(products.reshape(-1, products.shape[2]), batch.places, 0), 0)

    def visit(result: Array, group: Array, start: Array, is_own: Array, tile: Array) -> Array:
        product = jnp.where(is_own, cast(dot(tile, matrices[group], 1, inner), out.dtype), 0)
        return lax.dynamic_update_slice_in_dim(result, product, start, 0)

    zeros = jnp.zeros((x.capacities[0], weights.capacities[2 - inner]), out.dtype)
    return tiles.fold(visit, tiles.with_spare_rows(zeros), x.filled(0, along=1))


def _outer_form(a: Form, b: Form, ends: Form) -> Form:
    require_equal(a.sizes[0], b.sizes[0], _CONTRACTION_DIFFERS)
    return dense_form(a.dtype, (ends.sizes[0], a.sizes[1], b.sizes[1]))


@rule(forms=_outer_form, precision="matmul", weight=CONTRACTION)
def grouped_outer_sums(a: Padded, b: Padded, ends: Padded) -> Array:
    """`a.T @ b` over the rows of each group."""

    def visit(result: Array, group: Array, _start: Array, is_own: Array, *tiles: Array) -> Array:
        left, right = (jnp.where(is_own, tile, 0) for tile in tiles)
        return lax.dynamic_update_index_in_dim(result, result[group] + dot(left, right, 0, 0), group, 0)

    zeros = jnp.zeros((ends.capacities[0], a.capacities[1], b.capacities[1]), widened(a.dtype))
    tiles = _Tiles(ends, a.sizes[0], a.capacities[0])
    if target().has_cheap_loops:
        return tiles.fold(visit, zeros, a.array, b.array)
    batch = tiles.all_at_once()
    sums = jnp.einsum("tri,trj->tij", batch.of(a.array), batch.of(b.array), preferred_element_type=zeros.dtype)
    return zeros.at[batch.groups].add(sums, indices_are_sorted=True)
