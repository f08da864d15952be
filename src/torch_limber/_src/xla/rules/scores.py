"""What attention computes between its queries and its keys, whole or block by block.

The blockwise form (Rabe and Staats, 2021; Dao et al., 2022) holds the scores of one block at a time, so its memory is
linear in the lengths. Its loops end at the true lengths, and at the diagonal where attention is causal.
"""

import dataclasses
import functools
import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..dtypes import cast, widened
from ..padded import Extent, Integer, Padded
from ..rule import Array, Scalar
from .sampling import is_kept

#: Up to this many pairs of a query and a key, the scores are held whole.
MOST_PAIRS = 1 << 20
#: A block is about this long, and a multiple of an accelerator's tile.
_BLOCK, _TILE = 512, 128
_QUERIES, _KEYS = 2, 3


def product(formula: str, a: Array, b: Array, heads: int) -> Array:
    """A product for each of `heads` key heads. The query heads that share one are treated as a single longer one."""
    a, b = (x.reshape(len(x), heads, -1, x.shape[-1]) for x in (cast(a, b.dtype), b))
    return jnp.einsum(formula, a, b, preferred_element_type=widened(b.dtype))


def scale_for(query: Padded, scale: Scalar | None) -> Scalar:
    width = query.sizes[3]
    if scale is not None:
        return scale
    return 1 / math.sqrt(max(width, 1)) if isinstance(width, int) else lax.rsqrt(cast(width, widened(query.dtype)))


def masked(scores: Array, mask: Array | None) -> Array:
    if mask is None:
        return scores
    return scores + (
        jnp.where(mask, 0, cast(-np.inf, scores.dtype)) if mask.dtype == bool else cast(mask, scores.dtype)
    )


class Dropout(NamedTuple):
    key: Scalar
    p: Scalar


class Block(NamedTuple):
    """A stretch of the queries or of the keys."""

    start: Array
    positions: Array
    #: The last block is moved back to fit in its array. What it then shares with the one before is not its own.
    is_own: Array

    def of(self, x: Array, axis: int = 2) -> Array:
        if x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.start, len(self.positions), axis, allow_negative_indices=False)

    def added(self, total: Array, part: Array) -> Array:
        new = self.of(total) + jnp.where(self.is_own[:, None], part, 0)
        return lax.dynamic_update_slice_in_dim(total, new, self.start, 2, allow_negative_indices=False)


class _Blocks:
    def __init__(self, x: Extent, length: int) -> None:
        self._size, self._capacity = x.sizes[2], x.capacities[2]
        even = math.ceil(self._capacity / math.ceil(self._capacity / length))
        self._length = min(math.ceil(even / _TILE) * _TILE, self._capacity)

    def __getitem__(self, index: Array) -> Block:
        start = jnp.minimum(index * self._length, self._capacity - self._length)
        positions = start + lax.iota(np.int32, self._length)
        return Block(start, positions, (positions >= index * self._length) & (positions < self._size))

    def count(self, end: Integer | None = None) -> Array:
        """How many blocks reach the true length, or `end` if that comes first."""
        size = cast(self._size if end is None else jnp.minimum(self._size, end), np.int32)
        return (size + self._length - 1) // self._length

    def index_of(self, position: Array) -> Array:
        return cast(position, np.int32) // self._length


class _Row(NamedTuple):
    """For each of a block's queries: its highest score, and the sum of the exponentials of the scores less that."""

    highest: Array
    total: Array

    def extended(self, scores: Array) -> tuple["_Row", Array, Array]:
        """Also gives the scores' exponentials, and the factor by which all earlier ones have shrunk."""
        highest = jnp.maximum(self.highest, scores.max(3, keepdims=True))
        shift = _or_zero(highest)
        weights, shrunk = jnp.exp(scores - shift), jnp.exp(self.highest - shift)
        return _Row(highest, self.total * shrunk + weights.sum(3, keepdims=True)), weights, shrunk

    def finished(self) -> "_Row":
        """A query for which every key is masked gets weights of 0."""
        return _Row(_or_zero(self.highest), jnp.where(self.total == 0, 1, self.total))


def _or_zero(highest: Array) -> Array:
    return jnp.where(highest == -np.inf, 0, highest)


@dataclasses.dataclass
class Blockwise:
    """Attention on tensors of sizes [batch, heads, length, width]."""

    query: Padded
    key: Padded
    value: Padded
    mask: Array | None
    is_causal: bool
    scale: Scalar | None
    dropout: Dropout | None = None
    block_length: ClassVar[int] = _BLOCK

    def __post_init__(self) -> None:
        self._q, self._k, self._v = (x.filled(0, along=(2, 3)) for x in (self.query, self.key, self.value))
        self._queries, self._keys = _Blocks(self.query, self.block_length), _Blocks(self.key, self.block_length)
        self._heads, self._dtype = self.key.capacities[1], widened(self.query.dtype)
        self._scale = cast(scale_for(self.query, self.scale), self._dtype)
        if self.mask is not None:
            self.mask = lax.expand_dims(self.mask, range(4 - self.mask.ndim))

    def _zeros(self, length: int, width: int) -> Array:
        return jnp.zeros((*self._q.shape[:2], length, width), self._dtype)

    def _by_query(self, formula: str, a: Array, b: Array) -> Array:
        return product(formula, a, b, self._heads).reshape(*a.shape[:3], -1)

    def _scores(self, rows: Block, columns: Block) -> Array:
        scores = self._by_query("bhqd,bhkd->bhqk", rows.of(self._q), columns.of(self._k)) * self._scale
        scores = masked(scores, None if self.mask is None else columns.of(rows.of(self.mask, _QUERIES), _KEYS))
        return jnp.where(rows.is_own[:, None] & columns.is_own & self._sees(rows, columns), scores, -np.inf)

    def _sees(self, rows: Block, columns: Block) -> Array | bool:
        return columns.positions <= rows.positions[:, None] if self.is_causal else True

    def _dropped(self, rows: Block, columns: Block, x: Array) -> Array:
        """The very elements go that `dropout` would take from all the weights at once."""
        if self.dropout is None:
            return x
        index = cast(self.query.flat_positions((0, 1)), np.int64) * self.query.sizes[2] + rows.positions[:, None]
        keep = 1 - self.dropout.p
        kept = is_kept(self.dropout.key, index * self.key.sizes[2] + columns.positions, keep)
        return x * jnp.where(kept, 1 / cast(keep, x.dtype), 0)

    def _key_blocks(self, rows: Block) -> tuple[Array, Array]:
        """Where the blocks of keys begin and end that some queries may see."""
        return jnp.int32(0), self._keys.count(rows.positions[-1] + 1 if self.is_causal else None)

    def _empty_row(self, rows: Block) -> _Row:
        zeros = self._zeros(len(rows.positions), 1)
        return _Row(zeros - np.inf, zeros)

    def result(self) -> tuple[Array, Array]:
        """And the log-sum-exp of each query's scores."""

        def attend(rows: Block, index: Array, state: tuple[_Row, Array]) -> tuple[_Row, Array]:
            columns = self._keys[index]
            row, weights, shrunk = state[0].extended(self._scores(rows, columns))
            mixed = self._by_query("bhqk,bhkd->bhqd", self._dropped(rows, columns, weights), columns.of(self._v))
            return row, state[1] * shrunk + mixed

        def for_queries(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
            rows = self._queries[index]
            start = self._empty_row(rows), self._zeros(len(rows.positions), self._v.shape[3])
            row, mixed = lax.fori_loop(*self._key_blocks(rows), functools.partial(attend, rows), start)
            highest, total = row.finished()
            return rows.added(results[0], mixed / total), rows.added(results[1], highest + jnp.log(total))

        start = self._zeros(self._q.shape[2], self._v.shape[3]), self._zeros(self._q.shape[2], 1)
        mixed, log_total = lax.fori_loop(np.int32(0), self._queries.count(), for_queries, start)
        return mixed, log_total[..., 0]

    def _row(self, rows: Block) -> _Row:
        """Found again, since a log-sum-exp loses the sum beside a large negative mask."""

        def extend(index: Array, row: _Row) -> _Row:
            return row.extended(self._scores(rows, self._keys[index]))[0]

        return lax.fori_loop(*self._key_blocks(rows), extend, self._empty_row(rows)).finished()

    def gradients(self, grad: Padded, result: Array, of_mask: bool = False) -> list[Array]:
        """Of the query, the key and the value, and of the mask if that is asked for."""
        g = grad.filled(0, along=(2, 3))
        expected = jnp.sum(grad.where_real(cast(g, self._dtype) * result, 0, along=(2, 3)), 3, keepdims=True)

        def visit(rows: Block, row: _Row, index: Array, totals: list[Array]) -> list[Array]:
            columns = self._keys[index]
            weights = jnp.exp(self._scores(rows, columns) - row.highest) * (1 / row.total)
            slopes = self._dropped(rows, columns, self._by_query("bhqd,bhkd->bhqk", rows.of(g), columns.of(self._v)))
            slopes = weights * (slopes - rows.of(expected))
            scaled, used = (cast(x, g.dtype) for x in (slopes * self._scale, self._dropped(rows, columns, weights)))
            return [
                rows.added(totals[0], self._by_query("bhqk,bhkd->bhqd", scaled, columns.of(self._k))),
                columns.added(totals[1], product("bhqd,bhqk->bhdk", rows.of(self._q), scaled, self._heads).mT),
                columns.added(totals[2], product("bhqd,bhqk->bhdk", rows.of(g), used, self._heads).mT),
                *(self._added_to_mask(total, rows, columns, slopes) for total in totals[3:]),
            ]

        def for_queries(index: Array, totals: list[Array]) -> list[Array]:
            rows = self._queries[index]
            step = functools.partial(visit, rows, self._row(rows))
            return lax.fori_loop(*self._key_blocks(rows), step, totals)

        arrays = [self._q, self._k, self._v, *([self.mask] if of_mask and self.mask is not None else [])]
        start = [jnp.zeros(x.shape, self._dtype) for x in arrays]
        return lax.fori_loop(np.int32(0), self._queries.count(), for_queries, start)

    def _added_to_mask(self, total: Array, rows: Block, columns: Block, slopes: Array) -> Array:
        shared = [axis for axis, length in enumerate(total.shape) if length == 1]
        part = self.query.where_real(slopes, 0, along=(0, 1)).sum(shared, keepdims=True)
        corner = [jnp.int32(0), jnp.int32(0), rows.start, columns.start]  # along a shared axis a start is clamped to 0
        return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, part.shape) + part, corner)
