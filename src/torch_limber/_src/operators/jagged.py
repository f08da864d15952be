"""The few operators that PyTorch's jagged tensors need of a device, and the refusal of the older, strided ones."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..record.dispatch import decomposes, handles
from ..record.naming import NAME
from ..record.random_state import next_key
from ..record.recorder import apply
from ..torch_internals import jagged, registration
from ..torch_internals.symbolic import check
from ..xla.rules import jagged as rules
from .sparse.entries import read_at

aten = torch.ops.aten


def _with_row(x: Tensor, fill: float) -> Tensor:
    return torch.cat([x, x.new_full((1, *x.shape[1:]), fill)])


@decomposes(aten._jagged_to_padded_dense_forward.default)
def _padded(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Tensor:
    check(len(offsets) == len(max_lengths) == 1, RuntimeError, "only one jagged dimension is supported")
    [starts], [longest] = offsets, max_lengths
    rows = starts[:-1, None] + torch.arange(longest, device=values.device)
    if not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool):
        limits = torch.iinfo(values.dtype)
        padding_value = min(max(padding_value, limits.min), limits.max)
    return _with_row(values, padding_value)[torch.where(rows < starts[1:, None], rows, values.shape[0])]


@decomposes(aten._padded_dense_to_jagged_forward.default)
def _unpadded(dense: Tensor, offsets: Sequence[Tensor], total_L: int | None = None) -> Tensor:
    """Without a total, the number of rows is one that only the device knows."""
    check(len(offsets) == 1, RuntimeError, "only one jagged dimension is supported")
    starts, longest = offsets[0].long(), dense.shape[1]
    aten._assert_async.msg((starts.diff() <= longest).all(), "a sequence is longer than the padded tensor")
    if total_L is None:
        return dense[torch.arange(longest, device=dense.device) < starts.diff()[:, None]]
    positions = torch.arange(total_L, device=dense.device)
    owners = torch.searchsorted(starts, positions, right=True) - 1
    return read_at(dense, torch.stack([owners, positions - read_at(starts, owners[None])]))


# An operator of its own, so that autograd and `torch.compile` know it.
_SCHEMA = "Tensor query, Tensor key, Tensor value, Tensor query_spans, Tensor key_spans, int seed, float dropout_p"
torch.library.define(f"{NAME}::jagged_attention", f"({_SCHEMA}, bool is_causal, float? scale) -> Tensor")
_ATTENTION = getattr(torch.ops, NAME).jagged_attention.default
handles(_ATTENTION)(lambda *args: apply(rules.jagged_attention, *args))
torch.library.register_fake(_ATTENTION, lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:5])
    ctx.options = inputs[5:]


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *apply(rules.jagged_attention_backward, grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


def _attend(*args: Any) -> Tensor:
    *tensors, dropout_p, is_causal, scale = args
    check(0 <= dropout_p <= 1, RuntimeError, f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    return _ATTENTION(*tensors, next_key() if dropout_p else 0, float(dropout_p), is_causal, scale)


def _refuse_strided(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("limber has no nested tensors with a strided layout: pass layout=torch.jagged")


torch.library.register_autograd(_ATTENTION, _backward, setup_context=_save)
jagged.serve_attention(NAME, _attend)
jagged.refuse_strided_from_lists(NAME, _refuse_strided)
for _op in (aten._nested_tensor_from_tensor_list.default, aten._nested_view_from_buffer.default):
    handles(_op)(_refuse_strided)
    registration.register_kernel(_op, "AutogradPrivateUse1", _refuse_strided)  # below it, an error aborts the process
registration.register_kernel(aten._to_copy.default, "NestedTensorPrivateUse1", _refuse_strided)
