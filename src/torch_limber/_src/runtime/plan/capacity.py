"""The policy: how much room to leave, so that compiles are few and little is wasted.

Costs are in units of work: one element touched by one elementwise rule, about a third of a nanosecond on a CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from ...xla import backend
from ...xla.plan import Capacities, Grouping

#: Padding that costs no more than this, or than `FREE_SHARE` of a run, is not worth a thought.
FREE = 1_000_000
FREE_SHARE = 0.05
#: The share of a run that may go on room for counts beyond what their drift and scatter call for.
SPARE_SHARE = 0.02
#: A first run takes each bound for a capacity if that costs no more than this. Otherwise it finds the counts first.
CHEAP_AT_THE_BOUND = 16 * FREE
#: A program with less work than this, in all or for each node, spends its time on starting kernels.
DRAFT, DRAFT_FOR_A_NODE = FREE // 2, 8192
#: The code of a draft's kernels is up to this much slower.
DRAFT_SLOWDOWN = 10
#: What it costs the host to launch one more program.
LAUNCH = 60_000
#: A graph of this many nodes is too dear to compile again for each number that turns out to vary.
LARGE = 200
#: A capacity counts as nearly full from this share on.
NEARLY_FULL = 0.85
_FEW_RUNS, _SHORT = 32, 16


def compile_cost(nodes: int) -> int:
    return 300 * FREE + 40 * FREE * nodes


def patience(work: int, nodes: int) -> float:
    """After how many runs a draft is replaced. Infinity stands for a program that is optimised at once."""
    is_draft = backend.target().has_drafts and work < max(DRAFT, DRAFT_FOR_A_NODE * nodes)
    return compile_cost(nodes) // max(work * DRAFT_SLOWDOWN, 1) if is_draft else math.inf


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
    return rung(size, 2) if size <= _SHORT else coarse(size)


def is_heavy(work: int, nodes: int) -> bool:
    """Whether a few runs cost what the compile does, so that room to spare is dearer than another program."""
    return _FEW_RUNS * work > compile_cost(nodes)


def fine(size: float) -> int:
    return rung(size, 4)


def for_count(count: int, symbols: int) -> int:
    """Room for a count like this one: it may drift, and it scatters as a sum of coin tosses does.

    Any one of a graph's symbols can cost the whole compile, so the more there are, the more drift is allowed for.
    """
    drift = min(1.1 + 0.05 * symbols, 1.3)
    return rung(count * drift + 3 * math.sqrt(count) + 2, 16)


def after_count(count: int, room: int, symbols: int) -> int:
    """The next capacity for a symbol that has had `room`. One that is nearly full grows geometrically."""
    return max(for_count(count, symbols), rung(room * 1.25, 8) if count > NEARLY_FULL * room else room)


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
    allowed = least + (spare or max(FREE, FREE_SHARE * least))
    return next(choice for choice in reversed(choices) if choice.work(grouping) <= allowed)
