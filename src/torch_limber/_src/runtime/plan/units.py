"""Whether a graph gets a program of its own, or runs in pieces. The choice counts runs and work, and reads no clock.

A place in the user's code starts with whole programs, and turns to pieces once several graphs have come there in a row
and none has shown itself regular. A graph that does, or that has lost as much in pieces as its compile costs, is
compiled after all.
"""

from __future__ import annotations

from ... import debug
from ...sites import Site

#: How many new graphs a place compiles on trust.
ALLOWANCE = 4
#: A graph is regular once it has come back at the same interval this many times in a row.
BEATS = 3
_MOST_PLACES = 1 << 10


class Recurrence:
    """How one graph has come back."""

    def __init__(self) -> None:
        self.place: Place | None = None
        #: In cuts at that place: when it last came, the interval before that, and how many were the same.
        self.last, self.interval, self.beats = 0, 0, 0
        self.is_trusted, self.is_regular = False, False
        #: The work that its runs in pieces have cost, beyond what one program would have.
        self.lost = 0


class Place:
    """The cuts that have the same reason, at one line, for work that began at one line."""

    def __init__(self, sites: tuple[Site, Site]) -> None:
        self.sites = sites
        self._cuts, self._allowance, self._regulars = 0, ALLOWANCE, 0
        #: The sizes that every new graph here has had, such as a model's widths.
        self.steady: frozenset[int] = frozenset()
        self._has_sizes = False

    def note(self, graph: Recurrence) -> None:
        self._cuts += 1
        if graph.is_regular:
            return
        interval = self._cuts - graph.last if graph.place is self else 0
        graph.beats = graph.beats + 1 if interval == graph.interval else 1
        graph.place, graph.last, graph.interval = self, self._cuts, interval
        # A loop whose graphs each stay for a few steps and then go must not compile for ever, so the bar rises.
        if interval and graph.beats >= BEATS + self._regulars // 4:
            graph.is_regular = True
            self._regulars += 1
            self._allowance = ALLOWANCE if interval == 1 else self._allowance

    def note_sizes(self, sizes: frozenset[int]) -> None:
        self.steady, self._has_sizes = self.steady & sizes if self._has_sizes else sizes, True

    def why_compile(self, graph: Recurrence, price: int) -> str | None:
        """Asked when the graph that was last noted has no program that will do. None sends it to pieces."""
        if debug.unit is not None:
            return "a test asked for that" if debug.unit == "program" else None
        if graph.is_regular:
            return "it comes at regular intervals"
        if graph.lost >= price:
            return "its pieces had cost what a compile does"
        if self._allowance and not graph.is_trusted:
            self._allowance, graph.is_trusted = self._allowance - 1, True
        elif not (graph.is_trusted and (self._allowance or graph.interval == 1)):
            return None
        return "few graphs have come here"


#: Keyed by the `id` of each site's code, whose own hash reads all of it.
_places: dict[tuple[str, int, int, int, int], Place] = {}
forget = _places.clear


def place(cut: tuple[str, Site], start: Site) -> Place:
    reason, end = cut
    key = reason, id(end[0]), end[1], id(start[0]), start[1]
    if key not in _places and len(_places) >= _MOST_PLACES:
        del _places[next(iter(_places))]
    return _places.get(key) or _places.setdefault(key, Place((start, end)))
