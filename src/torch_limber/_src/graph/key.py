"""A tape as the runtime sees it: a key, and the numbers that the key leaves out."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..sites import Site
from .block import Block, InnerCall, Pattern
from .node import Computed, Term
from .slots import Edge, Slot, position_of, slot_at
from .tape import Call

_FRAGMENT, _EDGES, _LATE, _NUMBERS, _BLOCK, _SYMBOLS = map(
    operator.attrgetter, ("fragment", "edges", "late", "fragment.numbers", "block", "symbols")
)


class Key(NamedTuple):
    """For each call: what it computes, where its inputs come from, and which of the graph's symbols it uses."""

    blocks: tuple[Block, ...]
    edges: tuple[tuple[Edge, ...], ...]
    symbols: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, calls: Sequence[Call]) -> Key:
        fragments = list(map(_FRAGMENT, calls))
        return cls(tuple(map(_BLOCK, fragments)), tuple(map(_EDGES, calls)), tuple(map(_SYMBOLS, fragments)))

    def flattened(self) -> tuple[Key, dict[Slot, Slot] | None]:
        """The key with each block's calls in its place, and the slot that each value then has, if any has moved."""
        if Block not in map(type, self.blocks):
            return self, None
        calls: list[tuple[Pattern, tuple[Edge, ...], tuple[int, ...]]] = []
        slots: dict[Slot, Slot] = {}
        for position, (block, edges, symbols) in enumerate(zip(*self)):
            first, inputs = slot_at(len(calls)), tuple([slots.get(edge, edge) for edge in edges])
            if isinstance(block, Pattern):  # most are, and this halves the time
                calls.append((block, inputs, symbols))
            for call in () if isinstance(block, Pattern) else block.calls:
                inner = tuple([inputs[~edge] if edge < 0 else first + edge for edge in call.edges])
                calls.append((call.pattern, inner, call.symbols and tuple([symbols[i] for i in call.symbols])))
            for old, inner_slot in enumerate(block.outputs, slot_at(position)):
                slots[old] = first + inner_slot
        return Key(*zip(*calls)), slots


class Count(NamedTuple):
    """Where a graph finds one of its symbols."""

    position: int
    bound: Term | None
    #: The symbols whose capacities must suffice before this one can be believed, as bits.
    needs: int


class Graph:
    """All that the runs of one key have in common. The key is a flattened one."""

    def __init__(self, key: Key) -> None:
        self.key, self.edges, self.symbols = key, key.edges, key.symbols
        self.patterns: tuple[Pattern, ...] = key.blocks  # type: ignore[assignment]
        #: A run's numbers are those of each fragment, and then the scalars of each call.
        parts = [pattern.numbers for pattern in self.patterns] + [pattern.late for pattern in self.patterns]
        self.kinds = "".join(parts)
        self.starts = list(itertools.accumulate(map(len, parts), initial=0))
        self.first_late = self.starts[len(self.patterns)]
        self._late_format = self.kinds[self.first_late :]
        #: Each call's operator and line in the first run. They name kernels in a profile, and are no part of any key.
        self.sources: Sequence[tuple[str, Site]] = ()

    def __repr__(self) -> str:
        return repr(Block(list(map(InnerCall, self.patterns, self.edges, self.symbols)), ())).rpartition("\n")[0]

    def numbers(self, calls: Sequence[Call]) -> tuple[bytes, bytes]:
        """The numbers of the fragments and of the scalars, for all the graph's calls or for the first few."""
        late = list(itertools.chain.from_iterable(map(_LATE, calls)))
        return b"".join(map(_NUMBERS, calls)), struct.pack(self._late_format[: len(late)], *late)

    def position_of(self, number: int) -> int:
        """The call that a number belongs to."""
        return (int(np.searchsorted(self.starts, number, side="right")) - 1) % len(self.patterns)

    @functools.cached_property
    def is_size(self) -> np.ndarray:
        return np.frombuffer(self.kinds.encode(), "S1") == b"s"

    @functools.cached_property
    def is_float(self) -> np.ndarray:
        return np.frombuffer(self.kinds.encode(), "S1") == b"d"

    @functools.cached_property
    def float_places(self) -> np.ndarray:
        return np.flatnonzero(self.is_float)

    @functools.cached_property
    def node_count(self) -> int:
        return sum(len(pattern.nodes) for pattern in self.patterns)

    @functools.cached_property
    def bulk(self) -> int:
        return sum([pattern.bulk for pattern in self.patterns])

    @functools.cached_property
    def counts(self) -> list[Count]:
        if not any(pattern.is_count for pattern in set(self.patterns)):
            return []
        found: list[Count] = []
        needs: list[int] = []
        for position, (pattern, edges, symbols) in enumerate(zip(self.patterns, self.edges, self.symbols)):
            own = sum(1 << symbol for symbol in set(symbols))
            needs.append(functools.reduce(int.__or__, (needs[position_of(e)] for e in edges if e >= 0), own))
            if pattern.is_count:
                bound = dict(pattern.nodes[0].arguments)["bound"]
                found.append(Count(position, bound.term if isinstance(bound, Computed) else None, needs[-1]))
        return found

    @functools.cached_property
    def first_uses(self) -> dict[int, int]:
        """For each leaf, the first call that takes it."""
        uses = [(~edge, position) for position, edges in enumerate(self.edges) for edge in edges if edge < 0]
        return dict(reversed(uses))

    @functools.cached_property
    def leaf_dtypes(self) -> dict[int, torch.dtype]:
        inputs = (pair for edges, pattern in zip(self.edges, self.patterns) for pair in zip(edges, pattern.inputs))
        return {~edge: spec.dtype for edge, spec in inputs if edge < 0}
