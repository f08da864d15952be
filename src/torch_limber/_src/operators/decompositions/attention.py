"""The choice between the attention operators and PyTorch's formula. For short sequences it is the CPU's."""

import torch

from ...record.dispatch import call, decomposes
from ...record.random_state import next_key
from ...record.recorder import apply
from ...record.tensor import LimberTensor
from ...replay.calls import composite
from ...sizes import Size, typical, unwrapped
from ...sizes.parameters import is_formula
from ...torch_internals import settings
from ...torch_internals.symbolic import check
from ...torch_internals.watchers import FORMULA, watcher
from ...xla.rules import attention
from ...xla.rules.scores import MOST_PAIRS
from ..shortcut import is_unwatched, saved_if

aten = torch.ops.aten
Tensor = torch.Tensor
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
_GENERAL = aten._scaled_dot_product_efficient_attention.default


def _sizes(x: Tensor) -> tuple[Size, ...]:
    return x._form.sizes if type(x) is LimberTensor else tuple(map(unwrapped, x.shape))


def _last_stride(x: Tensor) -> Size:
    return x._form.layout.strides[-1] if type(x) is LimberTensor else unwrapped(x.stride(-1))


def _fit_together(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Sizes count as equal only where that is proved. The formula is right in every other case."""
    q, k, v = map(_sizes, (query, key, value))
    if not (len(q) == len(k) == len(v) == 4 and k[:3] == v[:3] and q[::3] == k[::3] and 0 not in q + k + v):
        return False
    shares_keys = enable_gqa and isinstance(q[1], int) and isinstance(k[1], int) and q[1] % k[1] == 0
    if mask is not None:
        sizes = zip(reversed(_sizes(mask)), (k[2], *reversed(q[:3])))
        if not (2 <= mask.dim() <= 4 and all(have in (1, want) for have, want in sizes)):
            return False
    return q[1] == k[1] or shares_keys


def _fits_flash(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    if not _fit_together(query, key, value, mask, enable_gqa) or _sizes(key)[3] != _sizes(value)[3]:
        return False
    is_plain = mask is None or not (mask.requires_grad or mask.dim() == 3)
    return is_plain and _last_stride(query) == _last_stride(key) == _last_stride(value) == 1


def _fits_general(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    has_dtypes = query.is_floating_point() and query.dtype == key.dtype == value.dtype
    has_mask_dtype = mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype)
    return has_dtypes and has_mask_dtype and _fit_together(query, key, value, mask, enable_gqa)


def _is_long(query: Tensor, key: Tensor) -> bool:
    """A trace guards the answer. Where only the device knows a length, its bound decides."""
    pairs = query.size(-2) * key.size(-2)
    return bool((pairs if is_formula(unwrapped(pairs)) else typical(unwrapped(pairs))) > MOST_PAIRS)


@decomposes(_GENERAL)
def general_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """CUDA's operator, for its derivative formula. The CPU has none that takes dropout."""
    check(_fits_general(query, key, value, attn_bias, True), RuntimeError, "attention cannot combine these tensors")
    check(0 <= dropout_p <= 1, RuntimeError, f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    seed = next_key() if dropout_p else 0
    return apply(attention.general_attention, seed, query, key, value, attn_bias, dropout_p, is_causal, scale)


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
    check(dropout_p >= 0, RuntimeError, f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    has_flash, has_efficient = settings.attention_kernels()
    if dropout_p == 0 and has_flash and _fits_flash(query, key, value, attn_mask, enable_gqa):
        if is_unwatched(query, key, value, attn_mask):
            return call(_FLASH, query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
        if attn_mask is not None:  # the CPU turns one of booleans into floats
            attn_mask = saved_if(attn_mask.dtype != torch.bool, attn_mask)
        return _FLASH(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    rank = query.dim()
    if not (2 <= rank == key.dim() == value.dim() <= 4 and _is_long(query, key)) or watcher(FORMULA):
        return NotImplemented
    if not (has_flash or has_efficient) or (attn_mask is not None and (is_causal or attn_mask.dim() > rank)):
        return NotImplemented
    q, k, v = (x[(None,) * (4 - rank)] for x in (query, key, value))
    if not _fits_general(q, k, v, attn_mask, enable_gqa):
        return NotImplemented
    # The CPU takes the formula here. That saves neither its result nor an operand, but for a view of some values.
    is_free = is_unwatched(q, k, v, attn_mask)
    q, k, v, attn_mask = (x if x is None else saved_if(is_free, x) for x in (q, k, v, attn_mask))  # type: ignore[assignment]
    result = _GENERAL(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]
    return saved_if(is_free, result)[(0,) * (4 - rank)]
