"""Arithmetic on shapes that many operators share, with PyTorch's errors."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from ..sizes import Expr, Size, Undecided, exact_quotient, product, require, require_equal
from .layout import Layout

Shape: TypeAlias = tuple[Size, ...]


def wrap_dim(dim: int, rank: int) -> int:
    """`dim` counted from the front. A scalar accepts 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def wrap_dims(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """The dimensions of a reduction, where None and the empty list mean all of them."""
    if isinstance(dims, int):
        dims = [dims]
    wrapped = tuple(wrap_dim(dim, rank) for dim in dims or range(rank))
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dims}")
    return wrapped if rank else ()


def broadcast(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                if isinstance(size, Expr) or isinstance(result[dim], Expr):
                    raise Undecided(size - result[dim])  # either may turn out to be 1
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b ({size}) "
                    f"at non-singleton dimension {dim}"
                )
    return tuple(result)


def require_same(a: Sequence[Size], b: Sequence[Size], message: str, kind: type[Exception] = RuntimeError) -> None:
    if len(a) != len(b):
        raise kind(message)
    for one, other in zip(a, b):
        require_equal(one, other, message, kind)


def checked_dense(sizes: Sequence[Size], memory_format: torch.memory_format | None = None) -> Layout:
    """The layout of a new tensor, with the errors of PyTorch's factories."""
    for size in sizes:
        require(size >= 0, f"Trying to create tensor with negative dimension {size}: {list(sizes)}")
    if memory_format == torch.preserve_format:
        raise RuntimeError("unsupported memory format Preserve")
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        rank = 4 if memory_format == torch.channels_last else 5
        require(len(sizes) == rank, f"required rank {rank} tensor to use {str(memory_format)[6:]} format")
    return Layout.dense(sizes, memory_format or torch.contiguous_format)


def inferred(sizes: Sequence[Size], numel: Size) -> Shape:
    """`sizes` with its -1 worked out, for a reshape of `numel` elements."""
    message = f"shape '{list(sizes)}' is invalid for input of size {numel}"
    if sizes.count(-1) > 1:
        raise RuntimeError("only one dimension can be inferred")
    for size in sizes:
        require(size == -1 or size >= 0, f"invalid shape dimension {size}")
    known = product(size for size in sizes if size != -1)
    if -1 not in sizes:
        require_equal(known, numel, message)
        return tuple(sizes)
    if known == 0:
        raise RuntimeError(f"cannot reshape tensor of {numel} elements into shape {list(sizes)}: -1 is ambiguous")
    missing = exact_quotient(numel, known)
    if missing is None:
        raise Undecided if isinstance(numel, Expr) or isinstance(known, Expr) else RuntimeError(message)
    return tuple(missing if size == -1 else size for size in sizes)


def regrouping(old: Sequence[Size], new: Sequence[Size]) -> tuple[tuple[int, int], ...]:
    """How a reshape pairs up: for each group, how many old axes turn into how many new ones. No size is 0 or 1."""
    groups, i, j = [], 0, 0
    while i < len(old):
        ends = ((a, b) for a in range(i + 1, len(old) + 1) for b in range(j + 1, len(new) + 1))
        a, b = next(((a, b) for a, b in ends if product(old[i:a]) == product(new[j:b])), (len(old), len(new)))
        groups.append((a - i, b - j))
        i, j = a, b
    return tuple(groups)
