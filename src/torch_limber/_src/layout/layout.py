"""A layout, and every fact that derives from it.

A size may be an int, an expression or a `SymInt`. An unread size counts as at least 2, so the facts that hold by
construction need no value. Only a `SymInt` is ever read, and only for a stride that cannot be settled otherwise.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..sizes import Expr, SizeNode, equal, exact_quotient, expr, provably, to_torch, unwrapped
from ..sizes.parameters import is_formula

_CHANNELS_LAST_RANKS = {torch.channels_last: (3, 4), torch.channels_last_3d: (5,)}


def _innermost_first(rank: int, memory_format: torch.memory_format) -> list[int] | None:
    """The dimensions from the fastest to the slowest, or None if the format has no such rank."""
    if memory_format == torch.contiguous_format:
        return list(reversed(range(rank)))
    if memory_format not in _CHANNELS_LAST_RANKS:
        raise ValueError(f"{memory_format} is a request, not a layout: pass a contiguous or channels-last format")
    return [1, *range(rank - 1, 1, -1), 0] if rank in _CHANNELS_LAST_RANKS[memory_format] else None


def _is(size: Any, value: int) -> bool:
    return (size if type(size) is int else unwrapped(size)) == value


def _same_stride(a: Any, b: Any) -> bool:
    if isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt):
        pair = unwrapped(a), unwrapped(b)
        # Where one is a multiple of the other, they could meet only if an unread size were 0 or 1.
        if Expr in map(type, pair) and any(x == 0 or exact_quotient(y, x) is not None for x, y in (pair, pair[::-1])):
            return pair[0] == pair[1]
    elif a != b and (is_formula(a) or is_formula(b)):
        return provably(equal(a, b))
    return bool(a == b)


@dataclasses.dataclass(frozen=True, slots=True)
class Layout:
    """Where each element of a tensor lies in its storage, counted in elements."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0

    def __init__(self, sizes: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> None:
        if len(sizes) != len(strides):
            raise ValueError(f"a layout needs one stride for each size, got sizes {sizes} and strides {strides}")
        object.__setattr__(self, "sizes", tuple(sizes))
        object.__setattr__(self, "strides", tuple(strides))
        object.__setattr__(self, "offset", offset)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        """The layout that `tensor` reports, through its subclass's policy if it has one."""
        return cls(tensor.size(), tensor.stride(), tensor.storage_offset())

    @classmethod
    def dense(cls, sizes: Sequence[Any], memory_format: torch.memory_format = torch.contiguous_format) -> Layout:
        """The layout of a fresh tensor."""
        order = _innermost_first(len(sizes), memory_format)
        if order is None:
            ranks = " or ".join(map(str, _CHANNELS_LAST_RANKS[memory_format]))
            raise ValueError(f"{memory_format} needs rank {ranks}, got sizes {tuple(sizes)}")
        if any(type(size) is int and size < 0 for size in sizes):
            raise ValueError(f"sizes cannot be negative, got {tuple(sizes)}")
        return packed(sizes, order, keep_zeros=memory_format != torch.contiguous_format)

    @property
    def numel(self) -> Any:
        return math.prod(self.sizes)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        order = _innermost_first(len(self.sizes), memory_format)
        if memory_format == torch.contiguous_format and is_empty(self):
            return True
        return order is not None and self._is_packed(order)

    def is_non_overlapping_and_dense(self) -> bool:
        """Whether the elements fill a stretch of the storage exactly, in some order of the dimensions."""
        return is_empty(self) or self._is_packed(innermost_first(self))

    def is_strides_like(self, memory_format: torch.memory_format) -> bool:
        """Whether the strides are ordered as a channels-last format orders them, gaps or not."""
        order = _innermost_first(len(self.sizes), memory_format)
        if order is None or memory_format == torch.contiguous_format:
            return False
        sizes, strides = _in_numbers(self)
        least = strides[1]
        if least == 0:
            return False
        for dim in order:
            # A batch whose stride is the channels' own fits both formats, and PyTorch then says contiguous.
            if sizes[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
                return False
            least = strides[dim] * sizes[dim]
        return True

    def _is_packed(self, order: Sequence[int]) -> bool:
        expected = 1
        for dim in order:
            if not _is(self.sizes[dim], 1):
                if not _same_stride(self.strides[dim], expected):
                    return False
                expected = expected * self.sizes[dim]
        return True


def is_empty(layout: Layout) -> bool:
    return any(_is(size, 0) for size in layout.sizes)


def _in_numbers(layout: Layout) -> tuple[list[int], list[int]]:
    """Sizes and strides in plain ints, which stand to each other as the layout's own do."""
    sizes, strides = ([n if type(n) is int else unwrapped(n) for n in ns] for ns in (layout.sizes, layout.strides))
    unread = tuple(n for n in sizes + strides if type(n) is Expr)
    if not unread:
        return sizes, strides
    values: dict[Any, int] = {n: max(value, 2) for n, value in zip(unread, expr.typical_together(unread))}
    # Dimensions that are packed must stay so, even where the bounds leave a size no room to reach 2.
    size_at, stride = {stride: size for size, stride in zip(sizes, strides) if size != 1}, 1
    while (size := size_at.pop(stride, None)) is not None:
        values[stride * size] = values.get(stride, stride) * values.get(size, size)
        stride *= size
    return [values.get(n, n) for n in sizes], [values.get(n, n) for n in strides]


def innermost_first(layout: Layout) -> list[int]:
    """The dimensions by rising stride. Of two with one stride the shorter comes first, as in PyTorch's kernels."""
    sizes, strides = _in_numbers(layout)
    ranks = [size if stride and 0 not in sizes else size != 1 for size, stride in zip(sizes, strides)]
    return sorted(range(len(sizes)), key=lambda d: (strides[d], ranks[d], -d))


def packed(sizes: Sequence[Any], order: Sequence[int], keep_zeros: bool = False) -> Layout:
    """The dense layout whose dimensions run from fast to slow in `order`."""
    strides, stride = [0] * len(sizes), 1
    for dim in order:
        strides[dim] = stride
        if keep_zeros or not _is(sizes[dim], 0):
            stride = stride * sizes[dim]
    return Layout(sizes, strides)


def suggested_format(layout: Layout) -> torch.memory_format:
    """The memory format that PyTorch's kernels take a tensor to be in."""
    candidate = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(layout.sizes))
    return candidate if candidate and layout.is_strides_like(candidate) else torch.contiguous_format


def preserved(layout: Layout) -> Layout:
    """What `preserve_format` gives a copy: the same strides if they are dense, and otherwise the same order."""
    if layout.is_non_overlapping_and_dense():
        return Layout(layout.sizes, layout.strides)
    sizes, strides = _in_numbers(layout)
    order = list(reversed(range(len(sizes))))
    for i in range(1, len(order)):  # an insertion sort in which a broadcast dimension has no opinion
        for j in reversed(range(i)):
            a, b = order[j], order[i]
            if strides[a] and strides[b]:
                if strides[a] < strides[b]:
                    break
                if strides[a] > strides[b] or sizes[a] > sizes[b]:
                    order[j], order[i], i = b, a, j
    return packed(layout.sizes, order)


def extent(layout: Layout) -> Any:
    """How many elements a storage needs to hold the layout."""
    if is_empty(layout):
        return 0
    return layout.offset + 1 + sum((size - 1) * stride for size, stride in zip(layout.sizes, layout.strides))


def simplified(layout: Layout) -> Layout:
    """Drops the `max(size, 1)` that PyTorch writes into strides, which matters only when there are no elements."""

    def bare(atom: expr.Atom) -> expr.Size | None:
        return atom.args[0] if atom.op == "max" and atom.args[1] == 1 and atom.args[0] in layout.sizes else None

    return Layout(layout.sizes, [expr.rewrite(stride, bare) for stride in layout.strides], layout.offset)


def _answer(fact: Callable[[Layout], bool], _: SizeNode, sizes: list[SizeNode], strides: list[SizeNode]) -> SizeNode:
    layout = Layout(*([to_torch(node.expr, node.scope) for node in nodes] for nodes in (sizes, strides)))
    return SizeNode(fact(layout), None, bool)


for _name, _fact in {
    "is_contiguous": Layout.is_contiguous,
    "is_channels_last_contiguous_2d": lambda layout: layout.is_contiguous(torch.channels_last),
    "is_channels_last_contiguous_3d": lambda layout: layout.is_contiguous(torch.channels_last_3d),
    "is_channels_last_strides_2d": lambda layout: layout.is_strides_like(torch.channels_last),
    "is_channels_last_strides_3d": lambda layout: layout.is_strides_like(torch.channels_last_3d),
    "is_non_overlapping_and_dense": Layout.is_non_overlapping_and_dense,
}.items():
    setattr(SizeNode, _name, functools.partialmethod(lambda self, f, *args: _answer(f, self, *args), _fact))
