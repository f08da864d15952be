"""Functions that cut up or assemble dynamic tensors. PyTorch's own would read the sizes."""

import functools
import itertools
from collections.abc import Sequence

import torch

from ...layout.shapes import wrap_dim
from ...record.sizes_as_ints import when_dynamic
from ...sizes import bounds, unwrapped
from ...torch_internals.symbolic import check
from .broadcasting import common_shape, expanded

Tensor = torch.Tensor


def is_one(size: int) -> bool:
    return unwrapped(size) == 1


@when_dynamic(torch.chunk, Tensor.chunk)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    """A short dimension gives fewer chunks than were asked for, so the size is read unless that cannot happen."""
    if type(chunks) is not int or chunks < 1 or not input.dim() or type(unwrapped(size := input.size(dim))) is int:
        return NotImplemented
    if unwrapped(size % chunks) != 0 and (bounds(size)[0] or 0) <= chunks * (chunks - 1):
        return NotImplemented
    each = (size + chunks - 1) // chunks
    return input.split_with_sizes([*[each] * (chunks - 1), size - each * (chunks - 1)], dim)


@when_dynamic(torch.tensor_split, Tensor.tensor_split)
def tensor_split(input: Tensor, sections: int, dim: int = 0) -> Sequence[Tensor]:
    if type(sections) is not int or sections < 1 or not input.dim():
        return NotImplemented
    each, spare = input.size(dim) // sections, input.size(dim) % sections
    edges = [i * each + torch.sym_min(i, spare) for i in range(sections + 1)]
    return tuple(torch.ops.aten.slice(input, dim, start, end) for start, end in itertools.pairwise(edges))


def _split_evenly(dim: int, least_rank: int, input: Tensor, sections: int) -> Sequence[Tensor]:
    if type(sections) is not int or sections < 1 or input.dim() < least_rank:
        return NotImplemented
    dim = min(dim, input.dim() - 1)
    check(input.size(dim) % sections < 1, RuntimeError, f"the size of dimension {dim} is not divisible by {sections}")
    return tensor_split(input, sections, dim)


for _name, _dim, _rank in (("vsplit", 0, 2), ("hsplit", 1, 1), ("dsplit", 2, 3)):
    when_dynamic(getattr(torch, _name), getattr(Tensor, _name))(functools.partial(_split_evenly, _dim, _rank))


@when_dynamic(torch.block_diag)
def block_diag(*blocks: Tensor) -> Tensor:
    if any(block.dim() > 2 for block in blocks):
        return NotImplemented
    matrices = [torch.atleast_2d(block) for block in blocks]
    edges = list(itertools.accumulate((matrix.size(1) for matrix in matrices), initial=0))
    rows = [
        torch.cat(
            [matrix.new_zeros(matrix.size(0), start), matrix, matrix.new_zeros(matrix.size(0), edges[-1] - end)], 1
        )
        for matrix, (start, end) in zip(matrices, itertools.pairwise(edges))
    ]
    return torch.cat(rows)


@when_dynamic(torch.take_along_dim, Tensor.take_along_dim)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1).gather(0, indices.reshape(-1))
    if input.dim() != indices.dim() or not input.dim():
        return NotImplemented
    check(indices.dtype == torch.int64, RuntimeError, f"take_along_dim(): indices must be int64, got {indices.dtype}")
    dim = wrap_dim(dim, input.dim())
    others = [[1 if d == dim else size for d, size in enumerate(x.shape)] for x in (input, indices)]
    sizes = [-1 if d == dim else size for d, size in enumerate(common_shape(*others))]
    return expanded(input, sizes).gather(dim, expanded(indices % input.size(dim), sizes))


@when_dynamic(torch.masked_select, Tensor.masked_select)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """As indexing, whose derivative reads no size."""
    if mask.dtype != torch.bool or mask.device != input.device:
        return NotImplemented
    shape = common_shape(input.shape, mask.shape)
    return expanded(input, shape)[expanded(mask, shape)]


@when_dynamic(torch.trace, Tensor.trace)
def trace(input: Tensor) -> Tensor:
    """Before torch 2.13, its derivative asks for plain sizes."""
    return input.diagonal().sum() if input.dim() == 2 and input.requires_grad else NotImplemented
