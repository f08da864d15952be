"""Whether a graph gets a program of its own, or runs in pieces. The choice counts runs and work, and reads no clock.

A place in the user's code starts with whole programs, and turns to pieces once several graphs have come there in a row
and none has shown itself regular. A graph that does, or that has lost as much in pieces as its compile costs, is
compiled after all.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Sequence

from ... import debug
from ...sites import Site
from .seen import SeenNumbers

#: How many new graphs a place compiles on trust.
ALLOWANCE = 4
#: A graph is regular once it has come back at the same short interval this many times in a row.
BEATS = 3
#: A graph is frequent once it has come this often, and in one of every so many cuts. Few at one place can be.
#: A rarer one loses little in pieces, and waits until that adds up to a compile.
_FREQUENT = 5
#: A place is trusted again once this many cuts in a row have had a program.
_CALM = 32
#: New graphs are rare if they make up one cut in this many, and there are this many for each doubling of the cuts.
#: One more, as when a count is 0 or 1 for the first time, is then cheaper to compile than its pieces are.
_RARE = 3
#: From this length on, a list has too many variations to compile each.
LONG_LIST = 4
_MOST_PLACES = 1 << 10


class Recurrence:
    """How one graph has come back."""

    def __init__(self) -> None:
        self.place: Place | None = None
        #: In cuts at that place: when it last came, the interval before that, and how many were the same.
        self.last, self.interval, self.beats = 0, 0, 0
        #: Likewise when it first came; and how often it has since.
        self.first, self.runs = 0, 0
        self.is_trusted, self.is_regular = False, False
        #: Whether new graphs had become rare at its place by the time that it first came.
        self.is_straggler = False
        #: The work that its runs in pieces have cost, beyond what one program would have.
        self.lost = 0


class Place:
    """The cuts that have the same reason, at one line, for work that began at one line."""

    def __init__(self, sites: tuple[Site, Site]) -> None:
        self.sites = sites
        self._cuts, self._graphs, self._allowance = 0, 0, ALLOWANCE
        #: The last cut that had no program.
        self._lacked = 0
        #: How many graphs have turned out regular here, or frequent; and how many have been sent to pieces of late.
        self._regulars, self._frequents, self._refused = 0, 0, 0
        #: The sizes that every new graph here has had, such as a model's widths.
        self.steady: frozenset[int] = frozenset()
        self._has_sizes = False
        #: What is known of the graphs that were last compiled here.
        self.siblings: collections.deque[SeenNumbers] = collections.deque(maxlen=ALLOWANCE)

    def note(self, graph: Recurrence) -> None:
        self._cuts += 1
        if graph.is_regular:
            return
        interval = self._cuts - graph.last if graph.place is self else 0
        if not interval:
            self._graphs += 1
            graph.is_straggler = self._graphs <= min(self._cuts / _RARE, _RARE * math.log2(self._cuts))
        graph.beats = graph.beats + 1 if interval == graph.interval else 1
        graph.first, graph.runs = (graph.first, graph.runs + 1) if interval else (self._cuts, 1)
        graph.place, graph.last, graph.interval = self, self._cuts, interval
        # The bar rises where a few beats can be chance, and where graphs stay for a few steps and then go.
        if (
            0 < interval <= _FREQUENT
            and graph.beats >= BEATS + min(max(self._refused - 1, 0), BEATS) + self._regulars // 4
        ):
            graph.is_regular, self._regulars = True, self._regulars + 1
            if interval == 1:
                self._allowance, self._refused = ALLOWANCE, 0

    def note_sizes(self, sizes: frozenset[int]) -> None:
        self.steady, self._has_sizes = self.steady & sizes if self._has_sizes else sizes, True

    def why_compile(self, graph: Recurrence, price: int) -> str | None:
        """Asked when the graph that was last noted has no program that will do. None sends it to pieces."""
        if debug.unit is not None:
            return "a test asked for that" if debug.unit == "program" else None
        if self._cuts - self._lacked > _CALM:
            self._allowance = ALLOWANCE
        self._lacked = self._cuts
        is_frequent = (
            graph.runs > _FREQUENT + self._frequents and (graph.runs - 1) * _FREQUENT >= graph.last - graph.first
        )
        if is_frequent and not graph.is_regular:
            graph.is_regular, self._frequents = True, self._frequents + 1
        if graph.is_regular:
            return "it keeps coming back"
        if graph.lost >= price:
            return "its pieces had cost what a compile does"
        if graph.is_straggler:
            return "new graphs are rare here"
        if self._allowance and not graph.is_trusted:
            self._allowance, graph.is_trusted = self._allowance - 1, True
        elif not (graph.is_trusted and (self._allowance or graph.interval == 1)):
            self._refused += not graph.lost
            return None
        return "few graphs have come here"


#: Keyed by the `id` of each site's code, whose own hash reads all of it.
_places: dict[tuple[str, int, int, int, int], Place] = {}
#: For each line that passes a long list to one operator, the lists that have needed a piece.
changing_lists: collections.defaultdict[Site, set[Hashable]] = collections.defaultdict(set)
#: For each line, how many changes of capacity have been compiled as soon as they came.
refits: collections.Counter[Site] = collections.Counter()


def forget() -> None:
    refits.clear()
    _places.clear()
    changing_lists.clear()


def note_list(site: Site, shapes: Sequence[tuple[int, ...]]) -> None:
    """Like tensors that outgrow a capacity together are the same list: they have few variations."""
    if len(shapes) >= LONG_LIST:
        changing_lists[site].add(len(shapes) if len(set(shapes)) == 1 else tuple(shapes))


def has_changing_list(site: Site) -> bool:
    return len(changing_lists.get(site, ())) >= ALLOWANCE


def place(cut: tuple[str, Site], start: Site) -> Place:
    reason, end = cut
    key = reason, id(end[0]), end[1], id(start[0]), start[1]
    if key not in _places and len(_places) >= _MOST_PLACES:
        del _places[next(iter(_places))]
    return _places.get(key) or _places.setdefault(key, Place((start, end)))
