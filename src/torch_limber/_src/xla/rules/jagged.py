"""Attention within each of some sequences that lie end to end, in tensors of sizes [1, heads, tokens, width]."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp

from ...graph import Form, dense_form
from ..dtypes import cast, highest
from ..padded import Padded, take
from ..rule import Array, Scalar, rule
from .products import CONTRACTION
from .scores import Block, Blockwise, Dropout


@dataclasses.dataclass
class _Jagged(Blockwise):
    """Each query sees a run of keys, so a block of queries visits only the blocks that its runs reach."""

    #: For each query, where its keys begin and end.
    first: Array = dataclasses.field(kw_only=True)
    end: Array = dataclasses.field(kw_only=True)
    block_length = 128

    def _sees(self, rows: Block, columns: Block) -> Array:
        first, end = (rows.of(x, 0)[:, None] for x in (self.first, self.end))
        return (first <= columns.positions) & (columns.positions < end)

    def _key_blocks(self, rows: Block) -> tuple[Array, Array]:
        first, end = rows.of(self.first, 0), rows.of(self.end, 0)
        start = jnp.where(first < end, first, self.key.capacities[2]).min()
        return self._keys.index_of(start), self._keys.count(end.max())


def _sequences(tokens: Padded, spans: Padded) -> tuple[Array, Array, Array]:
    """For each token its sequence, its place in that, and whether it belongs to any."""
    (starts, ends), positions = spans.filled(highest(spans.dtype), along=1), tokens.positions(2).ravel()
    owner = jnp.maximum(jnp.searchsorted(starts, positions, side="right") - 1, 0)
    place = positions - take(starts, owner, 0)
    return owner, place, (place >= 0) & (positions < take(ends, owner, 0)) & (positions < tokens.sizes[2])


def _prepared(
    inputs: Sequence[Padded], spans: Sequence[Padded], is_causal: bool, scale: Scalar | None, dropout: Dropout | None
) -> tuple[_Jagged, Array]:
    """Also what the values that are not finite add to the result. In a product they would reach other sequences."""
    (owner, place, is_query), (key_owner, _, is_key) = map(_sequences, inputs[:2], spans)
    first, end = (take(side, owner, 0) for side in spans[1].array)
    end = jnp.where(is_query, jnp.minimum(end, first + place + 1) if is_causal else end, 0)
    q, k, v = (jnp.where(real[:, None], x.array, 0) for x, real in zip(inputs, (is_query, is_key, is_key)))
    wild = jnp.zeros((*v.shape[:2], spans[1].capacities[1], v.shape[3]), v.dtype)
    wild = take(wild.at[:, :, key_owner].add(jnp.where(jnp.isfinite(v), 0, v)), owner, 2)
    arrays = map(Padded.like, inputs, (q, k, jnp.where(jnp.isfinite(v), v, 0)))
    query, key, value = arrays
    attention = _Jagged(query, key, value, None, is_causal, scale, dropout, first=first, end=end)
    return attention, jnp.where(is_query[:, None], wild, 0)


_jagged_rule = functools.partial(
    rule,
    exact=lambda: {"query_spans": [0], "key_spans": [0]},
    constants=lambda dropout_p: {"has_dropout": dropout_p > 0},
    precision="matmul",
    weight=4 * CONTRACTION,
)


def _result_forms(query: Form, value: Form) -> Form:
    return dense_form(query.dtype, (*query.sizes[:3], value.sizes[3]))


@_jagged_rule(forms=_result_forms)
def jagged_attention(
    query: Padded,
    key: Padded,
    value: Padded,
    query_spans: Padded,
    key_spans: Padded,
    seed: Scalar,
    dropout_p: Scalar,
    is_causal: bool,
    scale: Scalar | None,
    has_dropout: bool = False,
) -> Array:
    """A side's spans are two rows: where each sequence starts, and where it ends."""
    dropout = Dropout(seed, dropout_p) if has_dropout else None
    attention, wild = _prepared((query, key, value), (query_spans, key_spans), is_causal, scale, dropout)
    result = attention.result()[0]
    return result + cast(wild, result.dtype)


@_jagged_rule(forms=lambda query, key, value: [dense_form(x.dtype, x.sizes) for x in (query, key, value)])
def jagged_attention_backward(
    grad: Padded,
    result: Array,
    query: Padded,
    key: Padded,
    value: Padded,
    query_spans: Padded,
    key_spans: Padded,
    seed: Scalar,
    dropout_p: Scalar,
    is_causal: bool,
    scale: Scalar | None,
    has_dropout: bool = False,
) -> list[Array]:
    dropout = Dropout(seed, dropout_p) if has_dropout else None
    attention, _ = _prepared((query, key, value), (query_spans, key_spans), is_causal, scale, dropout)
    return attention.gradients(grad.like(jnp.where((attention.end > 0)[:, None], grad.array, 0)), result)
