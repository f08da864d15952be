"""The small programs that all graphs share.

A piece is one call, or a stretch of calls. A steady size is a constant of it. Any other size is an argument, and so is
every number that is not a size. So a piece is compiled once for each rung of a coarse ladder of capacities.

A heavy piece earns tighter programs. These crop their operands and pad their results, and so fit any other piece.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import jax
import numpy as np

from .. import caches, debug, tuning
from ..graph.key import Graph, Key
from ..graph.slots import Slot
from ..policy import budget, capacity
from ..policy.tightening import Proposals
from ..sites import Site
from ..xla.plan import Capacities, Grouping, Plan
from ..xla.program import Program
from .programs import Programs, Reason


class Piece:
    """Some calls, with the results that are needed from them."""

    def __init__(self, key: Key, returns: tuple[Slot, ...]) -> None:
        self.graph, self.returns = Graph(key), returns
        self.length = sum(not pattern.is_count for pattern in self.graph.patterns)
        self.variants: dict[tuple[bytes, tuple[int, ...], bool], Variant] = {}

    @functools.cached_property
    def order(self) -> np.ndarray:
        """Indexes numbers that come call by call, so that they come as a graph has them."""
        starts, calls = self.graph.starts, len(self.graph.patterns)
        parts = (range(starts[part], starts[part + 1]) for call in range(calls) for part in (call, calls + call))
        return np.argsort([number for part in parts for number in part])

    def variant(self, capacities: bytes, symbols: tuple[int, ...], is_exact: bool = False) -> Variant:
        """Takes the capacities of its numbers, as `capacity.of_numbers` gives them, and of its symbols."""
        alike = (found for key, found in self.variants.items() if key[1] == symbols and _serves(key[0], capacities))
        found = next((other for other in alike if other.ready and not is_exact), None)
        key = capacities, symbols, is_exact
        return caches.keep_latest(self.variants, key, found or Variant(self, capacities, symbols), tuning.MOST_VARIANTS)


def _serves(capacities: bytes, wanted: bytes) -> bool:
    """Whether a variant differs only by arguments for constants. A length may equal a width by chance."""
    pairs = zip(memoryview(capacities).cast("q"), memoryview(wanted).cast("q"))
    return all(have == want or (want < 0 and have == capacity.in_pieces(-want)) for have, want in pairs)


piece = caches.lru()(Piece)


class Variant(Programs):
    """A piece at certain capacities. It has a program for each set of leaves that it has been asked to consume."""

    def __init__(self, piece: Piece, capacities: bytes, symbols: tuple[int, ...]) -> None:
        super().__init__(piece.graph, (piece.returns, capacities, symbols))
        self._piece, self._capacities, self._symbols = piece, capacities, symbols
        #: What is left of its price, after what longer pieces have cost that were compiled in its place.
        self._unpaid = budget.price(piece.graph.bulk)
        self._arguments: dict[bytes, list[jax.Array]] = {}

    @functools.cached_property
    def _plan(self) -> Plan:
        piece = self._piece
        wanted = np.frombuffer(self._capacities, np.int64)[piece.order]
        grouping = Grouping(piece.graph, np.maximum(-wanted, 0), wanted >= 0, np.arange(len(wanted)))
        capacities = Capacities(dict(zip(grouping.sized, grouping.sizes(wanted))), self._symbols)
        is_draft = budget.starts_as_draft(capacities.work(grouping), piece.graph.node_count)
        return Plan(grouping, capacities, piece.returns, {}, is_draft, is_piece=True)

    @functools.cached_property
    def may_waste(self) -> bool:
        """Whether it has padding, and enough work for that to matter."""
        capacities = self._plan.capacities
        return any(capacities) and capacities.work(self._plan.grouping) > capacity.free_work()

    @functools.cached_property
    def reusable(self) -> dict[int, Slot]:
        """The large leaves, each with an output that could take over its buffer."""
        plan, graph = self._plan, self.graph
        free = {slot: plan.output(slot) for slot in plan.outputs}
        found = {}
        for leaf, position in sorted(graph.first_uses.items()):
            array = plan.allocated(graph.patterns[position].inputs[graph.edges[position].index(~leaf)], position)
            slot = next((slot for slot, output in free.items() if output == array), None)
            if slot is not None and array.size * array.dtype.itemsize >= tuning.LEAST_DONATION:
                found[leaf] = slot
                del free[slot]
        return found

    def plan(self, donated: tuple[int, ...]) -> Plan:
        return self._plan._replace(replacements={leaf: self.reusable[leaf] for leaf in donated})

    def program(self, donated: tuple[int, ...], numbers: bytes) -> Program | None:
        """The cheapest that holds these numbers, which come call by call."""
        for program in self.ready:
            plan = program.plan
            if program.donated == donated and (
                not plan.outer or plan.holds(plan.grouping.sizes(self._in_order(numbers)), ())
            ):
                return program
        return None

    def ran_padded(self, program: Program, numbers: bytes, counts: Sequence[int], times: int, site: Site) -> None:
        """Learns from some equal runs."""
        grouping, outer = self._plan.grouping, self._plan.capacities
        program.recent.append((values := self._in_order(numbers), counts))
        if tuning.on.tightening and (sizes := grouping.sizes(values)):
            own = tuple(map(min, map(capacity.fine, sizes), outer.arguments.values()))
            savings = self._proposals.savings(program.work, sizes, own, lambda _: outer.symbols)
            self.charge_padding(program.plan._replace(outer=outer), savings, site, times)

    @functools.cached_property
    def _proposals(self) -> Proposals:
        return Proposals(self._plan.grouping, sum(self._plan.output(slot).size for slot in self._plan.outputs))

    def _in_order(self, numbers: bytes) -> np.ndarray:
        return np.frombuffer(numbers, np.int64)[self._piece.order]

    def require(self, donated: tuple[int, ...], reason: Reason) -> None:
        """Orders a program that a cut cannot do without."""
        self.order(donated, self.plan(donated), reason)

    def is_sooner_than(self, singles: Collection[Variant]) -> bool:
        """Whether to wait for this stretch, and not for those of its calls that have no program.

        If so, it counts towards their price. So calls that keep turning up in new stretches get programs of their own.
        """
        lacking = [single for single in singles if not (single.ready or single.orders)]
        unpaid = sum(single._unpaid for single in lacking)
        if self._unpaid >= unpaid or debug.unit == "calls":
            return False
        for single in lacking:
            single._unpaid *= 1 - self._unpaid / unpaid
        return True

    def arguments(self, numbers: bytes) -> list[jax.Array]:
        """The arrays that pass its numbers, which come call by call."""
        if (staged := self._arguments.get(numbers)) is None:
            values = self._in_order(numbers)[self._plan.grouping.leaders]
            staged = caches.keep_latest(self._arguments, numbers, self.ready[0].staged_numbers(values))
        return staged
