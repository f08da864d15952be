"""The sparse gradient of a bag of embeddings. That of a plain embedding is PyTorch's own."""

import torch
from torch import Tensor

from ...record.dispatch import decomposes
from .entries import Entries, read_at

aten = torch.ops.aten
_MEAN, _MAX = 1, 2


@decomposes(aten._embedding_bag_backward.default)
def _bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if not sparse:
        return NotImplemented
    if scale_grad_by_freq or mode == _MAX:
        raise RuntimeError("embedding_bag: a sparse gradient supports neither scale_grad_by_freq nor the mode 'max'")
    values = read_at(grad / bag_size[:, None] if mode == _MEAN else grad, offset2bag[None])
    values = values if per_sample_weights is None else values * per_sample_weights[:, None]
    values = values.masked_fill(offset2bag[:, None] < 0, 0)
    is_kept = slice(None) if padding_idx < 0 else indices != padding_idx
    rows = indices[is_kept].to(torch.int64, copy=True)[None]  # which the forward pass has checked
    return Entries(rows, values[is_kept], (int(num_weights), grad.shape[1]), False).tensor()
