"""The small programs that all graphs share, and the capacities that let one's results be the next one's inputs.

In a cut that runs in pieces, a size's capacity follows from its value alone. A steady size is a constant. Any other is
an argument, and so is every number that is not a size: a piece is compiled once for each rung of a coarse ladder.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from ... import debug
from ...graph.key import Graph, Key
from ...graph.pattern import Computed, Node, Operand, Pattern, Spec, Variable
from ...graph.trace import SLOT_BITS
from ...sites import Site
from ...xla import backend
from ...xla.dtypes import JAX_DTYPE
from ...xla.lowering import LEAST_DONATION
from ...xla.plan import Capacities, Grouping, Plan
from ...xla.program import Program
from ..cache import loaded
from . import capacity
from .seen import SeenCounts

_MOST_PIECES, _MOST_VARIANTS, _MOST_ARGUMENTS = 1 << 12, 64, 64
#: A stretch is compiled once it has come this often, and would have saved this share of its compile's cost...
LEAST_USES, LEAST_PAID = 6, 1 / 400
#: ...and this share of all launches in that time. A rarer one never is, so a loop stops compiling.
_LEAST_SHARE = 1 / 25
_DTYPE = {theirs: ours for ours, theirs in JAX_DTYPE.items()}


def room(size: float) -> int:
    return capacity.coarse(max(size, 4)) + (debug.mode == "poison")


@functools.lru_cache(maxsize=1 << 10)
def counts_at(_site: Site) -> SeenCounts:
    """Pieces know a count by its line, since they have no graph in common."""
    return SeenCounts(1)


def rooms(numbers: np.ndarray, is_size: np.ndarray, sizes: frozenset[int], steady: frozenset[int]) -> np.ndarray:
    """For each number its capacity, negated if it is a constant; and 0 if it is not a size."""
    found = np.where(is_size, -numbers, 0)
    for size in sizes if debug.mode == "poison" else sizes - steady:
        found[found == -size] = room(size)
    return found


class Variant:
    """A piece at certain capacities."""

    def __init__(self, piece: Piece, rooms: bytes, symbols: tuple[int, ...]) -> None:
        self._piece, self._rooms, self._symbols = piece, rooms, symbols
        #: By the leaves that each consumes.
        self.programs: dict[tuple[int, ...], Program] = {}
        #: The arrays for recent runs' numbers.
        self.arguments: dict[bytes, list[jax.Array]] = {}
        self.is_earned = piece.length == 1
        self._uses, self._least, self._since = 0, LEAST_USES, 0

    def earn(self, clock: int) -> bool:
        """Notes a use, at a time that is counted in launches."""
        saved = self._uses * (self._piece.length - 1)
        if self._uses >= self._least and saved < _LEAST_SHARE * (clock - self._since):
            self._uses, self._least, saved = 0, 8 * self._least, 0  # or else it would pass one day by chance
        self._since = self._since if self._uses else clock
        self._uses += 1
        self.is_earned = self._uses > self._least and saved * capacity.LAUNCH >= LEAST_PAID * self._piece.price
        return self.is_earned

    @functools.cached_property
    def _plan(self) -> Plan:
        piece = self._piece
        rooms = np.frombuffer(self._rooms, np.int64)[piece.order]
        grouping = Grouping(piece.graph, np.maximum(-rooms, 0), rooms >= 0, np.arange(len(rooms)))
        capacities = Capacities(dict(zip(grouping.sized, grouping.sizes(rooms))), self._symbols)
        patience = capacity.patience(capacities.work(grouping), piece.graph.node_count)
        return Plan(grouping, capacities, piece.returns, {}, patience=patience)

    @functools.cached_property
    def reusable(self) -> dict[int, int]:
        """The large leaves, each with an output that could take over its buffer."""
        plan, graph = self._plan, self._piece.graph
        free = {slot: plan.output(slot) for slot in plan.outputs}
        found = {}
        for leaf, position in sorted(graph.first_uses.items()):
            array = plan.allocated(graph.patterns[position].inputs[graph.edges[position].index(~leaf)], position)
            slot = next((slot for slot, output in free.items() if output == array), None)
            if slot is not None and array.size * array.dtype.itemsize >= LEAST_DONATION:
                found[leaf] = slot
                del free[slot]
        return found

    def build(self, donated: tuple[int, ...]) -> Program:
        """Also replaces a draft."""
        replacements = {leaf: self.reusable[leaf] for leaf in donated}
        patience = math.inf if donated in self.programs else self._plan.patience
        self.programs[donated] = loaded.build(self._plan._replace(replacements=replacements, patience=patience))
        return self.programs[donated]

    def staged(self, numbers: bytes) -> list[jax.Array]:
        if len(self.arguments) >= _MOST_ARGUMENTS:
            del self.arguments[next(iter(self.arguments))]
        grouping = self._plan.grouping
        values = np.frombuffer(numbers, np.int64)[self._piece.order[grouping.leaders]]
        return self.arguments.setdefault(numbers, [backend.put(values.view(dtype)) for dtype in grouping.dtypes])


class Piece:
    """One call, or a stretch of calls, with the results that are needed from it."""

    def __init__(self, key: Key, returns: tuple[int, ...]) -> None:
        self.graph, self.returns = Graph(key), returns
        self.length = sum(not pattern.is_count for pattern in self.graph.patterns)
        self.price = capacity.compile_cost(self.graph.node_count)
        self.variants: dict[tuple[bytes, tuple[int, ...]], Variant] = {}

    @functools.cached_property
    def order(self) -> np.ndarray:
        """Indexes numbers that come call by call, so that they come as a graph has them."""
        starts, calls = self.graph.starts, len(self.graph.patterns)
        parts = (range(starts[part], starts[part + 1]) for call in range(calls) for part in (call, calls + call))
        return np.argsort([number for part in parts for number in part])

    def variant(self, rooms: bytes, symbols: tuple[int, ...]) -> Variant:
        if len(self.variants) >= _MOST_VARIANTS:
            del self.variants[next(iter(self.variants))]
        alike = (found for key, found in self.variants.items() if key[1] == symbols and _serves(key[0], rooms))
        return self.variants.setdefault((rooms, symbols), next(alike, None) or Variant(self, rooms, symbols))


def _serves(rooms: bytes, wanted: bytes) -> bool:
    """Whether a variant differs only by arguments for constants. A length may equal a width by chance."""
    pairs = zip(memoryview(rooms).cast("q"), memoryview(wanted).cast("q"))
    return all(have == want or (want < 0 and have == room(-want)) for have, want in pairs)


piece = functools.lru_cache(maxsize=_MOST_PIECES)(Piece)


def _of_nodes(calls: Sequence[tuple[Spec, Node]], numbers: int = 0) -> Variant:
    """The piece that applies each node to a leaf of its own. Only its `numbers` are left to run time."""
    patterns = tuple([Pattern.of((leaf,), (node,), (1,), "q" * numbers, "") for leaf, node in calls])
    places = range(len(calls))
    key = Key(patterns, tuple([(~i,) for i in places]), ((),) * len(calls))
    return Piece(key, tuple([i << SLOT_BITS for i in places])).variant(bytes(8 * numbers), ())


@functools.lru_cache(maxsize=_MOST_PIECES)
def refitting(changes: Sequence[tuple[np.dtype, tuple[int, ...], tuple[int, ...]]]) -> Variant:
    """The piece that takes arrays from one shape to another."""
    calls = [
        (Spec(_DTYPE[dtype], old), Node("extend", (("x", Operand(0, old)),), (Spec(_DTYPE[dtype], new),)))
        for dtype, old, new in changes
    ]
    return _of_nodes(calls)


@functools.lru_cache(maxsize=_MOST_PIECES)
def corner(dtype: np.dtype, shape: tuple[int, ...], capacities: tuple[int, ...]) -> Variant:
    """The piece that cuts a box out of an array. Its numbers are the box's starts."""
    starts = tuple([Computed(Variable("number", axis)) for axis in range(len(shape))])
    node = Node("corner", (("x", Operand(0, shape)), ("starts", starts)), (Spec(_DTYPE[dtype], capacities),))
    return _of_nodes([(Spec(_DTYPE[dtype], shape), node)], len(shape))
