"""What a cut has to compute, and what it asks of each way to do that."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import jax
import numpy as np

from ..graph import Failure, Tape, Value
from ..graph.key import Graph
from ..graph.tape import sources
from ..sites import Site
from ..xla.program import Program

#: The first check that failed, and each count that was found.
Outcome: TypeAlias = tuple[Failure | None, list[int]]
_OUTPUTS = operator.attrgetter("outputs")


class Job:
    """A closed tape in the words of its graph, in which each block's calls stand in its place."""

    def __init__(self, tape: Tape, graph: Graph, slots: Mapping[int, int] | None) -> None:
        self.tape, self.graph = tape, graph
        #: Gives the graph's slot for one of the tape's.
        self.slot: Callable[[int], int] = int if slots is None else slots.__getitem__
        self.packed = b"".join(graph.numbers(tape.calls))
        self.numbers = np.frombuffer(self.packed, np.int64)
        self.leaves = list(tape.leaves)
        #: The values that a storage still holds.
        self.outputs: dict[int, Value] = {}
        #: Whether a program that was started early has turned out to be the one for this job.
        self.used_early_run = False
        self._needed_elsewhere: set[Value] = set()

    def find_outputs(self, in_use: Sequence[Tape]) -> None:
        """`in_use` are other tapes, whose leaves must survive."""
        slot, made = self.slot, itertools.chain.from_iterable(map(_OUTPUTS, self.tape.calls))
        self.outputs = {slot(v.slot): v for v in made if (storage := v.owner()) and storage.value is v}
        self._needed_elsewhere.update(*(other.leaves for other in in_use))

    @functools.cached_property
    def released(self) -> dict[int, int]:
        """The leaves that the tape overwrote and nothing else needs, each with the slot of what replaces it."""
        leaves, successors = self.tape.leaves, {id(value.owner): slot for slot, value in self.outputs.items()}
        overwritten = (old for _, old, _ in self.tape.writes if old in leaves and old not in self._needed_elsewhere)
        return {~leaves[old]: successors[id(old.owner)] for old in overwritten if id(old.owner) in successors}

    @functools.cached_property
    def sizes(self) -> frozenset[int]:
        return frozenset(self.numbers[self.graph.is_size].tolist())

    @functools.cached_property
    def sources(self) -> list[tuple[str, Site]]:
        """For each of the graph's calls, its operator's name and the user's line."""
        return sources(self.tape.calls)


class Attempt(Protocol):
    """One try at a job. If a count overflows there is another."""

    #: The capacity of each symbol.
    rooms: Sequence[int]
    #: Whether it has neither a check to fail nor a count to overflow.
    is_sure: bool
    #: All that it launches.
    programs: list[Program]

    @property
    def results(self) -> Mapping[int, jax.Array]:
        """By slot, once it has started."""

    def start(self) -> None:
        """Does not wait. If it is interrupted, the next call picks up where it was."""

    def has_passed(self) -> bool:
        """Whether no check can fail any more, if that can be told without waiting for all the work."""

    def wait(self) -> Outcome: ...

    def observe(self, counts: dict[int, int], is_kept: bool) -> None:
        """Learns the counts that can be believed. One that is not kept leaves the leaves as it found them."""
