"""The choice between the one attention operator and PyTorch's formula, made as the CPU makes it."""

import functools

import torch

from ...record.dispatch import call, composite
from ...sizes import unwrapped
from ..shortcut import is_unwatched

aten = torch.ops.aten
Tensor = torch.Tensor
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default


def _fits_one_operator(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Sizes count as equal only where that is proved. The formula is right in every other case."""
    q, k, v = (tuple(map(unwrapped, x.shape)) for x in (query, key, value))
    if not (len(q) == len(k) == 4 and k == v and q[::3] == k[::3] and 0 not in q + k):
        return False
    shares_keys = enable_gqa and isinstance(q[1], int) and isinstance(k[1], int) and q[1] % k[1] == 0
    if mask is not None:
        sizes = zip(map(unwrapped, reversed(mask.shape)), (k[2], *reversed(q[:3])))
        if mask.requires_grad or mask.dim() not in (2, 4) or not all(have in (1, want) for have, want in sizes):
            return False
    return (q[1] == k[1] or shares_keys) and all(unwrapped(x.stride(3)) == 1 for x in (query, key, value))


@composite(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_allowed = dropout_p == 0 and torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` sets this for all devices
    if not (is_allowed and _fits_one_operator(query, key, value, attn_mask, enable_gqa)):
        return NotImplemented
    operator = functools.partial(call, _FLASH) if is_unwatched(query, key, value, attn_mask) else _FLASH
    return operator(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
