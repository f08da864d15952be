"""How much room to leave for a size, so that compiles are few and little is wasted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from fractions import Fraction

import numpy as np

from .. import caches, debug, tuning
from ..sites import Site
from ..xla import backend
from ..xla.plan import Capacities, Grouping
from . import budget


def free_work(is_draft: bool = False) -> float:
    """So much padding is not worth a thought."""
    prices = backend.target().prices
    return tuning.FREE_SECONDS / prices.element / (prices.draft[1] if is_draft and prices.draft else 1)


def rung(size: float, per_octave: int) -> int:
    """`size` rounded up on a ladder that has a fixed number of rungs between each power of two and the next."""
    whole = max(math.ceil(size), 2)
    step = max((1 << (whole - 1).bit_length()) // (2 * per_octave), 1)
    return -(-whole // step) * step


def coarse(size: float) -> int:
    """Lengths tend to stop at a power of two. Long axes get more rungs, since doubling them may not fit in memory."""
    return rung(size, 1 if size <= 128 else 2)


def thrifty(size: float) -> int:
    """A short axis, as a batch's is, gets half steps too. It has few of them to climb."""
    return rung(size, 2) if size <= 16 else coarse(size)


def fine(size: float) -> int:
    return rung(size, 4)


def for_count(count: int, symbols: int) -> int:
    """Room for a count like this one: it may drift, and it scatters as a sum of coin tosses does.

    Any one of a graph's symbols can cost the whole compile, so the more there are, the more drift is allowed for.
    """
    drift = min(1.1 + 0.05 * symbols, 1.3)
    return rung(count * drift + 3 * math.sqrt(count) + 2, 16)


def after_count(count: int, room: int, symbols: int) -> int:
    """The next capacity for a symbol that has had `room`. It grows geometrically if it is nearly full, or over."""
    grown = rung(room * tuning.GROWTH_OF_COUNTS, 8) if count > tuning.NEARLY_FULL * room else room
    return max(for_count(count, symbols), grown)


def for_sizes(
    wanted: Sequence[float], now: Sequence[int], first: Sequence[int], ladder: Callable[[float], int]
) -> list[int]:
    """Capacities for sizes that the host knows.

    A size that has moved as a multiple of another, as `batch * length` does, gets that multiple of its capacity. The
    two then overflow together, and a reshape between them loses nothing. Sizes that stay a little apart, as a cache's
    length does before and after a step, get one capacity, so that what a run gives fits the next.
    """
    capacities = list(map(ladder, wanted))
    largest: dict[int, int] = {}
    for i in sorted(range(len(now)), key=now.__getitem__, reverse=True):
        above = largest.get(now[i] - first[i], i)
        if now[i] != first[i] and 4 * now[above] <= 5 * now[i]:
            capacities[i] = max(capacities[i], capacities[above])
        else:
            above = i
        largest[now[i] - first[i]] = above
    smallest: dict[Fraction, int] = {}
    for i in sorted(range(len(now)), key=now.__getitem__):
        unit = smallest.setdefault(Fraction(now[i], max(first[i], 1)), i)
        multiple = capacities[unit] * (now[i] // now[unit])
        if now[i] != first[i] and now[i] % now[unit] == 0 and multiple >= wanted[i]:  # or else the ratio is chance
            capacities[i] = multiple
    return capacities


def roomiest(grouping: Grouping, choices: Sequence[Capacities], spare: float | None = None) -> Capacities:
    """Of capacities in rising order, the last that costs next to nothing more than the first, or at most `spare`."""
    least = choices[0].work(grouping)
    free = free_work(budget.starts_as_draft(least, grouping.graph.node_count))
    allowed = least + (spare or max(free, tuning.FREE_SHARE * least))
    return next(choice for choice in reversed(choices) if choice.work(grouping) <= allowed)


# In pieces, a size's capacity follows from its value alone, so that one piece's results fit the next.


def in_pieces(size: float) -> int:
    return coarse(max(size, 4)) + (debug.mode == "poison")


def of_numbers(numbers: np.ndarray, is_size: np.ndarray, varying: Set[int]) -> np.ndarray:
    """For each number its capacity in pieces, negated if it is a constant; and 0 if it is not a size."""
    found, above = np.where(is_size, -numbers, 0), math.inf
    for size in sorted(varying, reverse=True):
        above = above if 9 * size >= 8 * above else size  # as a cache's length before and after a step
        found[found == -size] = in_pieces(above)
    return found


class SteadySizes:
    """The sizes that all the cuts of one kind have had, such as a model's widths. Pieces take these for constants."""

    def __init__(self) -> None:
        self._sizes: frozenset[int] | None = None

    def varying(self, sizes: frozenset[int]) -> frozenset[int]:
        """Learns from a cut's sizes, and gives those that are not steady."""
        self._sizes = sizes if self._sizes is None else self._sizes & sizes
        return sizes - self._sizes


@caches.lru()
def steady_sizes(_reason: str, _end: Site, _start: Site) -> SteadySizes:
    """A graph may never come again, so cuts are of one kind if they have one reason and the same lines."""
    return SteadySizes()
