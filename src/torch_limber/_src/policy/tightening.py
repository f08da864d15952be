"""Finds the tighter capacities that would have served a run, and what each would have saved.

Each run proposes the capacities that fit it closely, and counts for all recent proposals that hold it. So where sizes
scatter, and none comes often, the first program to pay is the one that saves the most over them all.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from .. import caches, tuning
from ..xla.plan import Capacities, Grouping
from . import capacity

#: A capacity for each argument that is a size.
Rooms = tuple[int, ...]
#: A proposal, all its capacities, and the work that it would have saved.
Saving = tuple[Rooms, Capacities, int]


class Proposals:
    def __init__(self, grouping: Grouping, overhead: int = 0) -> None:
        """`overhead` is work that a tighter program has besides its own."""
        self.grouping, self._overhead = grouping, overhead
        #: For each, the capacities of the symbols when it was last weighed, and its work with those.
        self._known: dict[Rooms, tuple[Sequence[int], int]] = {}

    def savings(
        self, work: int, sizes: Sequence[int], own: Rooms, symbols_for: Callable[[dict[int, int]], Sequence[int]]
    ) -> Iterator[Saving]:
        """Takes the work that a run had, its sizes and its own proposal. Gives those that would have saved much."""
        least = max(capacity.free_work(), 2 * tuning.FREE_SHARE * work)
        holding = (rooms for rooms in list(self._known) if rooms != own and all(map(int.__le__, sizes, rooms)))
        for rooms in itertools.chain((own,), holding):
            arguments = dict(zip(self.grouping.sized, rooms))
            tight = Capacities(arguments, symbols_for(arguments))
            symbols, tight_work = self._known.get(rooms) or (None, 0)
            if symbols != tight.symbols:
                tight_work = tight.work(self.grouping) + self._overhead
                caches.keep_latest(self._known, rooms, (tight.symbols, tight_work))
            if work - tight_work >= least:
                yield rooms, tight, work - tight_work
            elif rooms is own:  # none is tighter
                return
