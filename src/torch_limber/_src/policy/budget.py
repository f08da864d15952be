"""Decides when a quicker program is worth its compile.

The rule: a program is compiled once going without it has lost a set share of its price.

That holds for a stretch in place of single calls, a whole program in place of pieces, an optimised program in place of
a draft, and tight capacities in place of loose ones. Time is counted and never measured, so two runs of a script decide
alike, and give the same bits.
"""

import math

from .. import debug, tuning
from ..xla import backend

#: The seconds of work that have been counted in this process.
clock = 0.0


def spend(seconds: float) -> None:
    global clock
    clock += seconds


def price(nodes: int, is_draft: bool = False) -> float:
    """What it costs to compile so many nodes."""
    prices = backend.target().prices
    return (prices.program + prices.node * nodes) / (prices.draft[0] if is_draft and prices.draft else 1)


def starts_as_draft(work: int, nodes: int) -> bool:
    """Whether a program spends its time on starting kernels, so that their code hardly matters."""
    has_drafts = tuning.on.drafts and backend.target().prices.draft is not None
    return has_drafts and work < max(tuning.DRAFT_WORK, tuning.DRAFT_WORK_FOR_A_NODE * nodes)


def ready_at(price: float) -> float:
    """When a program that is ordered now takes over. By then its compile has most likely ended."""
    return clock if debug.unit else clock + price * tuning.HEAD_START


class Account:
    """What has been lost for want of one program."""

    __slots__ = ("_lost", "_stake", "_updated")

    def __init__(self, price: float, earlier_programs: int) -> None:
        share = tuning.FIRST_STAKE * tuning.STAKE_GROWTH ** min(earlier_programs, tuning.MOST_PROGRAMS)
        self._stake, self._lost, self._updated = price * min(share, 1), 0.0, clock

    def lose(self, seconds: float) -> bool:
        """Notes a loss, and says whether the program has paid."""
        tolerated = tuning.TOLERATED_SHARE * (clock - self._updated)
        earlier = max(self._lost - tolerated, 0)
        self._lost, self._updated = earlier + seconds, clock
        return earlier >= self._stake or (debug.unit == "haste" and not self.is_closed)

    def close(self) -> None:
        """The program could not be made, and is not tried again."""
        self._stake = math.inf

    @property
    def is_closed(self) -> bool:
        return self._stake == math.inf
