"""All that is known about a tensor apart from its elements."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch

from .. import caches, tuning
from ..layout import Layout
from ..layout.layout import extent
from ..sizes import Expr, Size, substitute

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
DTYPES = (
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *FLOAT8,
)


class Form:
    """A dtype and a layout. Forms are shared and hash by identity, so a repeated call is cheap to recognise."""

    __slots__ = ("__dict__", "conj", "description", "dtype", "is_signed", "layout", "ndim", "neg", "sizes", "symbolic")

    def __init__(self, dtype: torch.dtype, layout: Layout, conj: bool, neg: bool) -> None:
        if dtype not in DTYPES:
            raise TypeError(f"limber does not support {dtype}: convert to another dtype, or keep the tensor on the CPU")
        self.dtype, self.layout, self.conj, self.neg = dtype, layout, conj, neg
        self.sizes: tuple[Size, ...] = layout.sizes
        self.ndim, self.is_signed = len(self.sizes), conj or neg
        self.symbolic = Expr in map(type, (*layout.sizes, *layout.strides, layout.offset))
        #: What PyTorch has been told in order to make a tensor of this form, unless it is symbolic.
        self.description: tuple[object, ...] = ()

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.sizes)}"

    @functools.cached_property
    def numel(self) -> Size:
        return self.layout.numel

    @functools.cached_property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    @functools.cached_property
    def is_dense(self) -> bool:
        return self.layout.is_non_overlapping_and_dense()

    @functools.cached_property
    def is_contiguous(self) -> bool:
        return self.layout.is_contiguous()

    @functools.cached_property
    def base(self) -> Form:
        """The form of the value in a fresh storage for this tensor: dense, and at offset 0."""
        if self.is_dense and self.layout.offset == 0:
            return form_of(self.dtype, self.layout)
        return dense_form(self.dtype, [extent(self.layout)])

    @functools.cached_property
    def length_name(self) -> str:
        """The first size as text, if it is symbolic. Unlike the size, it is the same whatever its bounds."""
        return "".join([size.name for size in self.sizes[:1] if isinstance(size, Expr)])

    def with_layout(self, layout: Layout) -> Form:
        return form_of(self.dtype, layout, self.conj, self.neg)

    def substituted(self, facts: Mapping[int, Size]) -> Form:
        sizes, strides = ([substitute(n, facts) for n in ns] for ns in (self.layout.sizes, self.layout.strides))
        sizes = [max(size, 0) if isinstance(size, int) else size for size in sizes]
        return self.with_layout(Layout(sizes, strides, substitute(self.layout.offset, facts)))


_shared = caches.lru(tuning.MANY_ENTRIES)(Form)


def form_of(dtype: torch.dtype, layout: Layout, conj: bool = False, neg: bool = False) -> Form:
    return _shared(dtype, layout, conj, neg)


def dense_form(
    dtype: torch.dtype, sizes: Sequence[Size], memory_format: torch.memory_format = torch.contiguous_format
) -> Form:
    return form_of(dtype, Layout.dense(sizes, memory_format))
