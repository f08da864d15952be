"""What limber needs of PyTorch's jagged subclass, which does most of the work by itself."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import patches, patching, registration


def serve_attention(name: str, attend: Callable[..., Tensor]) -> None:
    """`attend` gets the tokens as [1, heads, tokens, width], the starts and ends of both sides, and the options."""

    def attention(
        usual: Callable[..., Tensor],
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        from torch.nested._internal import nested_tensor, sdpa

        if query.device.type != name or query.dim() != 4 or getattr(query, "_ragged_idx", 1) != 2:
            return usual(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        query, key, value, attn_mask = sdpa._autocast(query, key, value, attn_mask)
        sdpa._validate_sdpa_input(query, key, value, attn_mask, dropout_p, is_causal, scale)
        if query.shape[:2] != key.shape[:2] or query.shape[3] != key.shape[3] or key.shape[:3] != value.shape[:3]:
            raise RuntimeError(f"attention cannot combine {query.shape}, {key.shape} and {value.shape}")
        tokens = (x.values()[None] for x in (query, key, value))
        result = attend(*tokens, _spans(query), _spans(key), dropout_p, is_causal, scale)[0].transpose(0, 1)
        lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
        view = nested_tensor.nested_view_from_values_offsets_lengths
        return view(result.contiguous(), query.offsets(), query.lengths(), **lengths).transpose(1, 2)

    patching.apply(patches.JAGGED_ATTENTION, jagged_scaled_dot_product_attention=patching.around(attention))


def _spans(x: Any) -> Tensor:
    starts = x.offsets()[:-1]
    return torch.stack([starts, x.offsets()[1:] if x.lengths() is None else starts + x.lengths()]).long()


def refuse_strided_from_lists(name: str, refuse: Callable[[], NoReturn]) -> None:
    """A list of CPU tensors reaches no kernel of the device that the call asks for."""
    op, key = torch.ops.aten._nested_tensor_from_tensor_list.default, torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    def select(keys: torch.DispatchKeySet, tensors: Any, dtype: Any = None, layout: Any = None, *rest: Any) -> Tensor:
        if rest and rest[0] is not None and rest[0].type == name:
            refuse()
        return op.redispatch(keys & below, tensors, dtype, layout, *rest)

    registration.register_kernel(op, key.name, select, with_keyset=True)
