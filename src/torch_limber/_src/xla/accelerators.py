"""JAX's own kernels for CUDA and TPU. They are imported when needed, which spares everyone else a quarter second."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from .target import Attend, Target


class Cuda(Target):
    """From Ampere on, as Triton needs."""

    def fused_attention(self, dtype: np.dtype, is_square: bool, width: int) -> Attend | None:
        """The kernel has one set of segments, for the queries and the keys."""
        return _triton_attention if dtype.name in ("bfloat16", "float16") and is_square and width in (64, 128) else None


class Tpu(Target):
    def fused_attention(self, dtype: np.dtype, is_square: bool, width: int) -> Attend | None:
        return _mosaic_attention if dtype.name == "bfloat16" and width in (64, 128, 256) else None


def _triton_attention(qkv: Sequence[Array], segments: Sequence[Array], is_causal: bool, scale: float) -> Array:
    from jax.experimental.pallas.ops.gpu import attention

    q, k, v = (x.swapaxes(1, 2) for x in qkv)
    return attention.mha(q, k, v, segments[1], sm_scale=scale, causal=is_causal).swapaxes(1, 2)


def _mosaic_attention(qkv: Sequence[Array], segments: Sequence[Array], is_causal: bool, scale: float) -> Array:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    return flash.flash_attention(*qkv, segment_ids=flash.SegmentIds(*segments), causal=is_causal, sm_scale=scale)
