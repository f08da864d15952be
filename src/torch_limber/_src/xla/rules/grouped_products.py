"""Products of matrices whose rows are sorted into groups, as tokens are by expert.

A loop takes a tile of one group's rows at a time. So the work follows the rows, and an empty group costs nothing.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from ...graph import Form, dense_form
from ...sizes import require_equal
from ..checks import ensure
from ..dtypes import cast, highest, widened
from ..padded import Extent, Integer, Padded, refit
from ..rule import Array, rule
from ..target import dot
from .products import CONTRACTION

#: A shorter tile takes as long, since its matrix has to be read. A taller one is no quicker for each row.
_SHORTEST_TILE, _TALLEST_TILE = 8, 256
_CONTRACTION_DIFFERS = "contraction dimension of mat_a and mat_b must match"


class _Tiles:
    def __init__(self, ends: Padded, rows: Integer, capacity: int) -> None:
        before = jnp.pad(ends.array, (1, 0))[:-1]
        ensure(ends.array >= before, RuntimeError, "the offsets of a grouped product must not fall", over=ends)
        ends = ends.like(jnp.minimum(ends.array, cast(rows, ends.dtype)))
        self._ends, self._total = ends.filled(highest(ends.dtype)), ends.filled(0).max()
        # Each group wastes less than one tile, so with tiles of an average group the work is at most doubled.
        self.height = min(max(capacity // len(self._ends), _SHORTEST_TILE), _TALLEST_TILE, capacity)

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
    return _Tiles(ends, a.sizes[0], a.capacities[0]).fold(visit, zeros, a.array, b.array)
