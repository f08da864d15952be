"""A tape as the runtime sees it: a key, the numbers that the key leaves out, and what has to come out."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph.fragment import Argument, Node, Pattern, Term
from ..graph.tape import SLOT_BITS, Call

_LATE, _NUMBERS = operator.attrgetter("late"), operator.attrgetter("fragment.numbers")


class Key(NamedTuple):
    patterns: tuple[Pattern, ...]
    edges: tuple[tuple[int, ...], ...]
    precision: str


class Count(NamedTuple):
    """Where a graph finds one of its symbols."""

    position: int
    bound: Term | None
    #: The symbols whose capacities must suffice before this one can be believed, as bits.
    needs: int


class Graph:
    """All that the runs of one key have in common."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.structures = [pattern.structure for pattern in key.patterns]
        #: A run's numbers are those of each fragment, and then the scalars of each call.
        pieces = [s.numbers for s in self.structures] + [s.late for s in self.structures]
        self.kinds = "".join(pieces)
        self.starts = list(itertools.accumulate(map(len, pieces), initial=0))
        self._late_format = self.kinds[self.starts[len(self.structures)] :]
        self.node_count = sum(len(structure.nodes) for structure in self.structures)

    def numbers(self, calls: Sequence[Call]) -> bytes:
        return b"".join(self.pieces(calls))

    def pieces(self, calls: Sequence[Call]) -> tuple[bytes, bytes]:
        """The numbers of the fragments and of the scalars, for all the graph's calls or for the first few."""
        late = list(itertools.chain.from_iterable(map(_LATE, calls)))
        return b"".join(map(_NUMBERS, calls)), struct.pack(self._late_format[: len(late)], *late)

    def position_of(self, number: int) -> int:
        """The call that a number belongs to."""
        return (int(np.searchsorted(self.starts, number, side="right")) - 1) % len(self.structures)

    @functools.cached_property
    def counts(self) -> list[Count]:
        found: list[Count] = []
        needs: list[int] = []
        for position, (pattern, edges) in enumerate(zip(self.key.patterns, self.key.edges)):
            own = _symbols_in(pattern)
            needs.append(functools.reduce(int.__or__, (needs[e >> SLOT_BITS] for e in edges if e >= 0), own))
            for node in pattern.structure.nodes:
                if node.rule == "count":
                    bound = dict(node.arguments)["bound"]
                    found.append(Count(position, bound.value, needs[-1]))
        return found

    @functools.cached_property
    def first_uses(self) -> dict[int, int]:
        """For each leaf, the first call that takes it."""
        uses = [(~edge, position) for position, edges in enumerate(self.key.edges) for edge in edges if edge < 0]
        return dict(reversed(uses))

    @functools.cached_property
    def leaf_dtypes(self) -> dict[int, Any]:
        inputs = (
            pair for edges, structure in zip(self.key.edges, self.structures) for pair in zip(edges, structure.inputs)
        )
        return {~edge: spec.dtype for edge, spec in inputs if edge < 0}

    def ancestors(self, positions: Sequence[int]) -> list[int]:
        """These calls and all that they depend on, in order."""
        wanted = set(positions)
        for position in reversed(range(len(self.structures))):
            if position in wanted:
                wanted.update(edge >> SLOT_BITS for edge in self.key.edges[position] if edge >= 0)
        return sorted(wanted)


def flat_arguments(node: Node) -> Iterator[Argument]:
    pending = [argument for _, argument in node.arguments]
    while pending:
        argument = pending.pop()
        if argument.kind == "many":
            pending += argument.value
        else:
            yield argument


@functools.lru_cache(maxsize=1 << 12)
def _symbols_in(pattern: Pattern) -> int:
    def bits(item: Any) -> int:
        if not isinstance(item, tuple):
            return 0
        if len(item) == 2 and item[0] == "symbol" and isinstance(item[1], int):
            return 1 << item[1]
        return functools.reduce(int.__or__, map(bits, item), 0)

    return bits(pattern.structure)
