"""Scaled dot-product attention and its gradient, on tensors of sizes [batch, heads, length, width]."""

import functools
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form, form_of
from ...layout.layout import packed, preserved
from ...layout.shapes import require_same
from ...layout.views import expand
from ...sizes import require, require_equal
from ..dtypes import cast, widened
from ..padded import Extent, Padded
from ..rule import Array, Axis, Scalar, aten, rule
from .fused_attention import Fused
from .products import CONTRACTION
from .scores import MOST_PAIRS, Blockwise, Dropout, masked, product, scale_for

#: The order of the strides of the CPU's gradients, innermost first.
_LENGTH_MAJOR = (3, 1, 2, 0)


def _softmax_or_zero(scores: Array, axis: int) -> tuple[Array, Array]:
    """The softmax and its log-sum-exp. Both are 0 for a row in which every score is masked."""
    highest = jnp.max(scores, axis, keepdims=True)
    highest = jnp.where(highest == -jnp.inf, 0, highest)
    weights = jnp.exp(scores - highest)
    total = jnp.sum(weights, axis, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return weights * (1 / total), highest + jnp.log(total)


@rule(aten._safe_softmax, sizes=lambda x: x.sizes, weight=3)
def safe_softmax(x: Padded, dim: Axis, *, out: Extent) -> Array:
    return _softmax_or_zero(x.astype(out.dtype).astype(widened(out.dtype)).filled(-jnp.inf, along=dim), dim)[0]


def _check(query: Form, key: Form, value: Form, dropout_p: float, attn_mask: Form | None) -> None:
    message = f"attention cannot combine the query {query}, the key {key} and the value {value}"
    require(query.ndim == 4 and query.dtype.is_floating_point and query.dtype == key.dtype == value.dtype, message)
    require(dropout_p == 0, "this attention operator does not support dropout")
    require_same(key.sizes, value.sizes, message)
    require_same(query.sizes[::3], key.sizes[::3], message)
    if query.sizes[1] != key.sizes[1]:
        require_equal(query.sizes[1] % key.sizes[1], 0, message)
    if attn_mask:
        require(
            attn_mask.dtype in (torch.bool, torch.float32, query.dtype), f"the mask {attn_mask} has the wrong dtype"
        )
        expand(attn_mask.layout, (*query.sizes[:3], key.sizes[2]))


def _exact(query: Form, key: Form, attn_mask: Form | None) -> dict[str, Collection[int]]:
    """Heads that share their keys are counted off in groups."""
    if query.sizes[1] == key.sizes[1]:
        return {}
    heads: dict[str, Collection[int]] = {name: [1] for name in ("query", "key", "value", "grad", "result")}
    heads["logsumexp"] = [1]
    return heads | dict.fromkeys(("attn_mask", "attn_bias"), [-3] if attn_mask and attn_mask.ndim > 2 else [])


def _weights(
    query: Padded, key: Padded, attn_mask: Array | None, is_causal: bool, scale: Scalar | None
) -> tuple[Array, Array]:
    """The gradient computes these in just the same way, so within one program XLA does it once."""
    scores = product("bhqd,bhkd->bhqk", query.filled(0, along=3), key.filled(0, along=3), key.capacities[1])
    scores = masked(scores.reshape(*query.capacities[:3], -1) * scale_for(query, scale), attn_mask)
    keys = key.positions(2).ravel()
    if is_causal:
        scores = jnp.where(keys <= query.positions(2), scores, -jnp.inf)
    return _softmax_or_zero(jnp.where(keys < key.sizes[2], scores, -jnp.inf) if key.is_padded(2) else scores, 3)


def _is_long(query: Padded, key: Padded) -> bool:
    return query.capacities[2] * key.capacities[2] > MOST_PAIRS


def _result_forms(query: Form) -> list[Form]:
    sums = form_of(torch.promote_types(query.dtype, torch.float32), packed(query.sizes[:3], (1, 2, 0)))
    return [form_of(query.dtype, preserved(query.layout)), sums]


_attention_rule = functools.partial(rule, check=_check, exact=_exact, precision="matmul", weight=4 * CONTRACTION)


@_attention_rule(aten._scaled_dot_product_flash_attention_for_cpu, forms=_result_forms, unused=["dropout_p"])
def attention(
    query: Padded, key: Padded, value: Padded, is_causal: bool, attn_mask: Array | None, scale: Scalar | None
) -> tuple[Array, Array]:
    if fused := Fused.of(query, key, value, attn_mask, is_causal, scale):
        return fused.result()
    if _is_long(query, key):
        return Blockwise(query, key, value, attn_mask, is_causal, scale).result()
    weights, log_total = _weights(query, key, attn_mask, is_causal, scale)
    mixed = product("bhqk,bhkd->bhqd", weights, value.filled(0, along=2), key.capacities[1])
    return mixed.reshape(query.capacities), log_total[..., 0]


def _gradient_forms(grad: Form, query: Form, key: Form, value: Form) -> list[Form]:
    require_same(grad.sizes, query.sizes, f"Expected a gradient of the same sizes as the query {query}, but got {grad}")
    return [form_of(x.dtype, packed(x.sizes, _LENGTH_MAJOR)) for x in (query, key, value)]


@_attention_rule(
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    forms=_gradient_forms,
    unused=["dropout_p"],
)
def attention_backward(
    grad: Padded,
    query: Padded,
    key: Padded,
    value: Padded,
    result: Array,
    logsumexp: Array,
    is_causal: bool,
    attn_mask: Array | None,
    scale: Scalar | None,
) -> list[Array]:
    if fused := Fused.of(query, key, value, attn_mask, is_causal, scale):
        return fused.gradients(grad, result, logsumexp)
    if _is_long(query, key):
        return Blockwise(query, key, value, attn_mask, is_causal, scale).gradients(grad, result)
    heads, g = key.capacities[1], grad.filled(0, along=(2, 3))
    weights = query.where_real(_weights(query, key, attn_mask, is_causal, scale)[0], 0, along=2)
    slopes = product("bhqd,bhkd->bhqk", g, value.filled(0, along=(2, 3)), heads).reshape(weights.shape)
    expected = jnp.sum(grad.where_real(cast(g, weights.dtype) * result, 0, along=(2, 3)), 3, keepdims=True)
    slopes = weights * (slopes - expected) * scale_for(query, scale)
    return [
        product("bhqk,bhkd->bhqd", slopes, key.filled(0, along=2), heads).reshape(query.capacities),
        # With the large operand second, XLA transposes the small result and not the weights.
        product("bhqd,bhqk->bhdk", query.filled(0, along=2), cast(slopes, g.dtype), heads).mT,
        product("bhqd,bhqk->bhdk", g, cast(weights, g.dtype), heads).mT,
    ]


def _general_forms(query: Form, value: Form) -> list[Form]:
    sums = dense_form(torch.promote_types(query.dtype, torch.float32), query.sizes[:3])
    return [dense_form(query.dtype, (*query.sizes[:3], value.sizes[3])), sums, *[dense_form(torch.int64, ())] * 2]


_general_rule = functools.partial(
    rule,
    exact=lambda query, key, attn_bias: _exact(query, key, attn_bias),
    constants=lambda dropout_p: {"has_dropout": dropout_p > 0},
    precision="matmul",
    weight=4 * CONTRACTION,
)


@_general_rule(forms=_general_forms)
def general_attention(
    seed: Scalar,
    query: Padded,
    key: Padded,
    value: Padded,
    attn_bias: Array | None,
    dropout_p: Scalar,
    is_causal: bool,
    scale: Scalar | None,
    has_dropout: bool = False,
) -> tuple[Array, ...]:
    """With dropout, a mask that learns, or values of another width. It hands its seed on to the gradient."""
    dropout = Dropout(seed, dropout_p) if has_dropout else None
    return (
        *Blockwise(query, key, value, attn_bias, is_causal, scale, dropout).result(),
        cast(seed, jnp.int64),
        jnp.int64(0),
    )


def _general_gradient_forms(
    query: Form, key: Form, value: Form, attn_bias: Form | None, grad_input_mask: Sequence[bool]
) -> list[Form | None]:
    """With the strides that the CPU's formula gives them: it transposes the key."""
    of_key = form_of(key.dtype, packed(key.sizes, (2, 3, 1, 0) if key.sizes[1] == query.sizes[1] else (3, 2, 1, 0)))
    of_mask = dense_form(attn_bias.dtype, attn_bias.sizes) if attn_bias and grad_input_mask[3] else None
    return [dense_form(query.dtype, query.sizes), of_key, dense_form(value.dtype, value.sizes), of_mask]


@_general_rule(
    aten._scaled_dot_product_efficient_attention_backward,
    forms=_general_gradient_forms,
    unused=["logsumexp", "philox_offset"],
)
def general_attention_backward(
    grad: Padded,
    query: Padded,
    key: Padded,
    value: Padded,
    attn_bias: Array | None,
    result: Array,
    philox_seed: Array,
    dropout_p: Scalar,
    grad_input_mask: Sequence[bool],
    is_causal: bool,
    scale: Scalar | None,
    has_dropout: bool = False,
) -> list[Array]:
    dropout = Dropout(philox_seed, dropout_p) if has_dropout else None
    blockwise = Blockwise(query, key, value, attn_bias, is_causal, scale, dropout)
    return blockwise.gradients(grad, result, of_mask=grad_input_mask[3])
