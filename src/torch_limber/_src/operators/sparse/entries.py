"""A sparse tensor of any layout as a list of entries, which is what the operators compute with."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import tuning
from ...graph import Form, Value
from ...graph.access import covers
from ...record.naming import is_ours
from ...record.recorder import apply
from ...record.tensor import forms
from ...runtime import pending
from ...torch_internals import sparse
from ...torch_internals.sparse import COO, CSC, CSR
from ...xla.rules import entries as rules
from ..counting import size_of

#: The values that hold indices which are checked, and the sizes that they are checked against.
_checked: weakref.WeakKeyDictionary[Value, tuple[int, ...]] = weakref.WeakKeyDictionary()


def is_table(form: Form) -> bool:
    """A write to such a tensor shares no graph with a count. An overflow would need a copy of it to go back to."""
    return not form.symbolic and int(form.nbytes) >= tuning.LARGE_TABLE


def _whole_value(indices: Any) -> Value | None:
    """Its storage's value, if it is all of that with the same rows."""
    form, base = forms(indices, pending.current().tape)
    return indices._storage.value if form.layout == base.layout or (len(indices) == 1 and covers(base, form)) else None


def is_checked(indices: Tensor, sizes: Sequence[int]) -> bool:
    value = _whole_value(indices)
    return not len(indices) or (value is not None and _checked.get(value) == tuple(sizes[: len(indices)]))


def check(indices: Tensor, sizes: Sequence[int], is_known: bool = False) -> None:
    """Has the device check some indices, once. `is_known` says that they follow from others that it checks."""
    if not is_checked(indices, sizes):
        limits = tuple(sizes[: len(indices)])
        if not is_known:
            apply(rules.check_indices, indices, limits)
        if value := _whole_value(indices):
            _checked[value] = limits
            pending.current().on_failure(lambda: _checked.pop(value, None) and None)  # type: ignore[arg-type]


class Entries(NamedTuple):
    #: Of int64, with a row for each sparse axis. They are in range, or else a check fails.
    indices: Tensor
    values: Tensor
    sizes: tuple[int, ...]
    #: Whether the indices are in order, and no two are equal.
    is_coalesced: bool

    @classmethod
    def of(cls, x: Tensor) -> Entries:
        *structure, values = require_supported(x)
        if x.layout == COO:
            [indices] = structure
        else:
            starts, minor = (part.long() for part in structure)
            major = torch.searchsorted(starts, torch.arange(minor.shape[0], device=x.device), right=True) - 1
            indices = torch.stack([major, minor] if x.layout == CSR else [minor, major])
        check(indices, x.shape)
        return cls(indices, values, tuple(x.shape), x.is_coalesced() if x.layout == COO else x.layout == CSR)

    @property
    def rank(self) -> int:
        """How many axes are sparse."""
        return len(self.indices)

    def tensor(self, layout: torch.layout = COO, index_dtype: torch.dtype = torch.int64) -> Tensor:
        if layout == COO:
            check(self.indices, self.sizes, is_known=True)
            return sparse.from_parts([self.indices, self.values], self.sizes, COO, self.is_coalesced)
        if layout not in (CSR, CSC) or self.rank != 2:
            raise NotImplementedError(f"limber has no {layout} tensors of {self.rank} sparse dimensions: use COO")
        (major, minor), values, sizes, _ = (self if layout == CSR else self.permuted([1, 0])).coalesced()
        starts = torch.searchsorted(major.contiguous(), torch.arange(sizes[0] + 1, device=major.device))
        return sparse.from_parts(
            [starts.to(index_dtype), minor.to(index_dtype, copy=True), values], self.sizes, layout, True
        )

    def like(self, x: Tensor) -> Tensor:
        return self.tensor(x.layout, sparse.parts(x)[0].dtype)

    def keys(self) -> Tensor:
        """Each entry's row-major position."""
        keys = self.indices[0] if self.rank else self.indices.sum(0)
        for axis in range(1, self.rank):
            keys = keys * self.sizes[axis] + self.indices[axis]
        return keys

    def groups(self) -> tuple[Tensor, int]:
        """Each entry's place among those that differ, in order, as a row of indices; and how many differ."""
        work = pending.current()
        if work.tape.is_real and any(
            old.tape is not work.tape and is_table(old.form) for _, old, _ in work.tape.writes
        ):
            work.cut("a large table was written before a count", wait=False)
        indices = self.indices if self.rank else self.indices.sum(0, keepdim=True)
        places, count = apply(rules.entry_groups, indices, self.sizes[: self.rank] or (1,))
        return places, size_of(count, indices.shape[1], "coalesce")

    def coalesced(self) -> Entries:
        if self.is_coalesced:
            return self
        places, count = self.groups()
        indices, values = apply(rules.merged_entries, self.indices if self.rank else places, self.values, places, count)
        return Entries(indices if self.rank else indices[:0], values, self.sizes, True)

    def permuted(self, axes: Sequence[int]) -> Entries:
        """The sparse axes come first in `axes`, and any that it leaves out stay."""
        axes = [*axes, *range(len(axes), len(self.sizes))]
        front, back = axes[: self.rank], [axis - self.rank + 1 for axis in axes[self.rank :]]
        is_same = front == sorted(front)
        indices, values = self.indices, self.values if back == sorted(back) else self.values.permute(0, *back)
        if not is_same:
            indices = indices.flip(0) if self.rank == 2 else torch.stack([indices[axis] for axis in front])
        return Entries(indices, values, tuple([self.sizes[axis] for axis in axes]), self.is_coalesced and is_same)

    def dense(self) -> Tensor:
        return summed(self.indices, self.values, self.sizes)

    def found_in(self, other: Entries) -> tuple[Tensor, Tensor]:
        """For each entry, whether another tensor has one there, and its value or else zero."""
        other, keys = other.coalesced(), self.keys()
        places = torch.searchsorted(known := other.keys().contiguous(), keys.contiguous())[None]
        is_found = read_at(torch.cat([known, known.new_full([1], -1)]), places) == keys
        values = read_at(torch.cat([other.values, other.values.new_zeros(1, *other.values.shape[1:])]), places)
        return is_found, torch.where(is_found.view(-1, *[1] * (values.dim() - 1)), values, values.new_zeros(()))


def require_supported(x: Tensor) -> tuple[Tensor, ...]:
    """Gives its parts."""
    parts = sparse.parts(x)
    if x.layout not in (COO, CSR, CSC) or (x.layout != COO and parts[0].dim() > 1):
        raise NotImplementedError(f"limber computes with no batched or blocked {x.layout} tensor: use COO")
    if not is_ours(x.device):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found limber:0 and {x.device}")
    return parts


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Other values, at the same indices."""
    *old, _ = sparse.parts(x)
    structure = [part.clone(memory_format=torch.contiguous_format) for part in old]
    if x.layout == COO and is_checked(old[0], x.shape):
        check(structure[0], x.shape, is_known=True)
    return sparse.from_parts([*structure, values], x.shape, x.layout, x.layout == COO and x.is_coalesced())


def read_at(x: Tensor, indices: Tensor) -> Tensor:
    return apply(rules.read_at, x, indices) if len(indices) else x.expand(indices.shape[1], *x.shape).clone()


def summed(indices: Tensor, values: Tensor, sizes: Sequence[int]) -> Tensor:
    """A dense tensor in which each element is the sum of its entries. One of 16 bits is rounded once."""
    if not len(indices):
        return values.sum(0).to(values.dtype)
    return apply(rules.summed_at, indices, values, tuple(sizes))
