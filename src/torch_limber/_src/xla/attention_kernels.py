"""JAX's attention kernels for CUDA and TPU. They are imported when needed, which spares others a quarter second.

JAX's public functions differentiate by running the forward kernel again. These take what the forward pass has saved.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .target import Attention


class Cudnn:
    """Its work follows the true lengths."""

    block = 16

    def forward(self, asked: Attention) -> tuple[Array, Array]:
        result, log_total = self._call("_dot_product_attention_fwd_p", asked, is_training=True)
        result = result.swapaxes(1, 2)
        if asked.mask is None:
            return result, log_total
        is_blind = log_total < _hidden(asked) / 2
        return jnp.where(is_blind[..., None], 0, result), jnp.where(is_blind, 0, log_total)

    def backward(self, asked: Attention, result: Array, log_total: Array, grad: Array) -> Sequence[Array]:
        saved = log_total, result.swapaxes(1, 2), grad.swapaxes(1, 2)
        return [x.swapaxes(1, 2) for x in self._call("_dot_product_attention_bwd_p", asked, *saved)]

    @staticmethod
    def _call(primitive: str, asked: Attention, *saved: Array, **options: bool) -> Sequence[Array]:
        from jax._src.cudnn import fused_attention_stablehlo as cudnn

        dtype, kinds = asked.query.dtype, cudnn.MaskType
        unused = jnp.zeros(0, dtype)
        bias = unused if asked.mask is None else jnp.where(asked.mask, 0, jnp.asarray(_hidden(asked), dtype))
        lengths = jnp.maximum(asked.queries, 1), jnp.maximum(asked.keys, 1)
        return getattr(cudnn, primitive).bind(
            *(x.swapaxes(1, 2) for x in (asked.query, asked.key, asked.value)),
            *(bias, *lengths, *[unused] * 4, *saved),
            scale=asked.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(asked.mask is not None, False),
            mask_type=kinds.PADDING_CAUSAL if asked.is_causal else kinds.PADDING,
            layout=cudnn.AttentionLayout.BTNH.value,
            sliding_window_length=None,
            **options,
        )


def _hidden(asked: Attention) -> float:
    """What is added to a masked score. It is finite, since cuDNN may make NaN of a row of infinities."""
    return max(float(jnp.finfo(asked.query.dtype).min), -(2.0**41))


class Mosaic:
    """It masks the padding, and does not skip it."""

    block = 128
    _LONGEST_BLOCK = 512

    def forward(self, asked: Attention) -> tuple[Array, Array]:
        flash, operands, options = self._parts(asked)
        with jax.enable_x64(False):  # the kernels are written for JAX's default types
            result, (*_, total, highest) = flash._flash_attention_fwd(*operands, *options)
        return result, highest + jnp.log(total)

    def backward(self, asked: Attention, result: Array, log_total: Array, grad: Array) -> Sequence[Array]:
        flash, operands, options = self._parts(asked)
        with jax.enable_x64(False):
            saved = *operands, result, jnp.ones_like(log_total), log_total
            of_query, *others = flash._flash_attention_bwd(*options, saved, grad)[:3]
        batch, heads, *rest = asked.key.shape
        return [of_query, *(x.reshape(batch, heads, -1, *rest).sum(2, jnp.float32) for x in others)]

    def _parts(self, asked: Attention) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
        from jax.experimental.pallas.ops.tpu import flash_attention as flash

        query, key, value, _, queries, keys, is_causal, scale = asked
        rows, columns = (math.gcd(x.shape[2], self._LONGEST_BLOCK) for x in (query, key))
        names = (field for field in flash.BlockSizes.__dataclass_fields__ if field != "block_b")
        blocks = flash.BlockSizes(block_b=1, **{name: rows if "block_q" in name else columns for name in names})
        segments = flash.SegmentIds(_is_padding(query, queries), _is_padding(key, keys))
        key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
        return flash, (query, key, value, None, segments), (False, is_causal, scale, blocks, False)


def _is_padding(x: Array, lengths: Array) -> Array:
    """A query sees the keys of its own segment, and the padding is one of its own."""
    return (lax.broadcasted_iota(jnp.int32, (len(x), x.shape[2]), 1) >= lengths[:, None]).astype(jnp.int32)
