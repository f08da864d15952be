"""Attention through the target's own kernel, which takes no dropout, and no mask but one of booleans."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..backend import target
from ..dtypes import cast
from ..padded import Padded, refit
from ..rule import Array, Scalar
from ..target import Attention, AttentionKernel
from .scores import scale_for

#: With fewer queries or keys, the plain form is as quick, and compiles sooner.
_SHORTEST = 128


class Fused(NamedTuple):
    kernel: AttentionKernel
    asked: Attention
    #: What the query has been multiplied by, where the scale is an argument. A kernel's own is a constant.
    factor: Array | None

    @classmethod
    def of(
        cls, query: Padded, key: Padded, value: Padded, mask: Array | None, is_causal: bool, scale: Scalar | None
    ) -> Fused | None:
        """None if the target has no kernel for this call."""
        batch, _, queries, width = query.capacities
        kernel = target().attention_kernel(query.dtype, width, mask is not None)
        is_plain = not query.is_padded(3) and (mask is None or mask.dtype == bool)
        if kernel is None or not is_plain or min(queries, key.capacities[2]) < _SHORTEST:
            return None
        q, k, v = (_in_blocks(x, kernel) for x in (query, key, value))
        scale, factor = scale_for(query, scale), None
        if not (isinstance(scale, int | float) and scale > 0):  # the usual scale gives the factor 1, and no rounding
            scale, factor = width**-0.5, cast(scale * width**0.5, jnp.float32)
            q = cast(q * factor, q.dtype)
        if mask is not None:
            mask = lax.expand_dims(mask, range(4 - mask.ndim))
            mask = jnp.broadcast_to(mask, (*mask.shape[:2], queries, key.capacities[2]))
            mask = refit(mask, (*mask.shape[:2], q.shape[2], k.shape[2]))
        lengths = (jnp.full(batch, x.sizes[2], jnp.int32) for x in (query, key))
        return cls(kernel, Attention(q, k, v, mask, next(lengths), next(lengths), is_causal, float(scale)), factor)

    def result(self) -> tuple[Array, Array]:
        """And the log-sum-exp of each query's scores."""
        return self.kernel.forward(self.asked)

    def gradients(self, grad: Padded, result: Array, log_total: Array) -> list[Array]:
        """A query that is padding gets a log-sum-exp so high that all its weights are 0."""
        result, g = (_in_blocks(x, self.kernel) for x in (grad.like(result), grad))
        log_total = refit(grad.where_real(log_total[..., None], 1e30, along=2)[..., 0], g.shape[:3])
        of_query, *others = self.kernel.backward(self.asked, result, log_total, g)
        return [of_query if self.factor is None else of_query * self.factor, *others]


def _in_blocks(x: Padded, kernel: AttentionKernel) -> Array:
    batch, heads, length, width = x.capacities
    return refit(x.filled(0, along=2), (batch, heads, math.ceil(length / kernel.block) * kernel.block, width))
