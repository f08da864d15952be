"""The fused operators that `MultiheadAttention` and `TransformerEncoder` call when no gradient is needed."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ...record.dispatch import decomposes, handles
from ...torch_internals import tensors

aten = torch.ops.aten
Tensor = torch.Tensor
_MASKS_KEYS = 1


@decomposes(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projected = map(F.linear, (query, key, value), weight.split(width), bias.split(width))
    q, k, v = (x.unflatten(2, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _MASKS_KEYS else mask).bool(), -torch.inf)
    weights = scores.softmax(3)
    mixed = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return mixed, None if not need_weights else weights.mean(1) if average_attn_weights else weights


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, *arguments: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps), norms, mlp = (
        arguments[:5],
        arguments[5:8],
        arguments[8:12],
        arguments[12:16],
    )
    mask, mask_type = (*arguments[16:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *mlp[:2])), *mlp[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


class _Ragged(Tensor):
    """Stands in for the nested tensor that an encoder passes through its layers: a padded batch, and its padding."""

    batch: Tensor
    is_padding: Tensor

    @classmethod
    def of(cls, batch: Tensor, is_padding: Tensor) -> _Ragged:
        ragged = torch.empty(0, device="meta").as_subclass(cls)
        ragged.batch, ragged.is_padding = batch, is_padding
        return ragged

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_padding = next(x.is_padding for x in tensors.tree_leaves((args, kwargs)) if isinstance(x, cls))
        args, kwargs = tensors.tree_map(lambda x: x.batch if isinstance(x, cls) else x, (args, kwargs or {}))
        if func is Tensor.to_padded_tensor:
            return args[0].masked_fill(is_padding[..., None], args[1]).contiguous()
        if func is F.multi_head_attention_forward:
            kwargs["key_padding_mask"] = is_padding
        return tensors.tree_map(lambda x: cls.of(x, is_padding) if isinstance(x, Tensor) else x, func(*args, **kwargs))


@handles(aten._nested_tensor_from_mask_left_aligned.default)
def _is_left_aligned(_: Tensor, is_real: Tensor) -> bool:
    return bool((is_real[:, 1:] <= is_real[:, :-1]).all())


@handles(aten._nested_tensor_from_mask.default)
def _nest(batch: Tensor, is_real: Tensor, mask_check: bool = True) -> Tensor:
    return _Ragged.of(batch, ~is_real)
