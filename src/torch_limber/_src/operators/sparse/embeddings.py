"""The sparse gradient of a bag of embeddings. That of a plain embedding is PyTorch's own."""

import torch
from torch import Tensor

from ...record.dispatch import decomposes
from ...record.recorder import apply
from ...xla.rules import bags
from .entries import Entries

aten = torch.ops.aten
_MAX = 2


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
    rows, values = apply(bags.bag_entries, grad, indices, offset2bag, bag_size, mode, per_sample_weights)
    if padding_idx >= 0:
        is_kept = indices != padding_idx
        rows, values = rows[:, is_kept], values[is_kept]
    return Entries(rows, values, (int(num_weights), grad.shape[1]), False).tensor()  # the forward pass has checked them
