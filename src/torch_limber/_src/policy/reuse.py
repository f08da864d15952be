"""Lets a graph's pieces serve for smaller sizes, until that has lost a share of what pieces of their own would cost.

Otherwise each rung, and each mix of rungs, would stop the loop for a set of compiles, however rarely it comes.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .. import caches, tuning
from ..xla.program import Program
from . import budget


class _Used(NamedTuple):
    capacities: np.ndarray
    #: What its pieces cost to compile, and the part of a run that grows with the capacities.
    price: float
    seconds: float


class UsedCapacities:
    """Those with which one graph has run in pieces, as `capacity.of_numbers` gives them."""

    def __init__(self) -> None:
        self._used: dict[bytes, _Used] = {}
        self._accounts: dict[bytes, budget.Account] = {}

    def serving(self, numbers: np.ndarray, own: np.ndarray) -> np.ndarray:
        """The capacities for a run, whose `own` are those that follow from its sizes alone."""
        if not self._used or (key := own.tobytes()) in self._used:
            return own
        holding = [used for used in self._used.values() if _holds(used.capacities, numbers)]
        if not holding:
            return own
        capacities, price, seconds = min(holding, key=lambda used: used.seconds)
        padded = capacities > 0
        lost = seconds * (1 - np.min(abs(own[padded]) / capacities[padded], initial=1))
        account = self._accounts.get(key) or caches.keep_latest(self._accounts, key, budget.Account(price, 0))
        return own if lost >= price or account.lose(lost) else capacities

    def note(self, capacities: np.ndarray, programs: Collection[Program]) -> None:
        if (key := capacities.tobytes()) not in self._used:
            price = sum([budget.price(program.bulk, program.plan.is_draft) for program in set(programs)])
            seconds = sum([program.busy_seconds for program in programs])
            caches.keep_latest(self._used, key, _Used(capacities, price, seconds), tuning.MOST_PROGRAMS)


def _holds(capacities: np.ndarray, numbers: np.ndarray) -> bool:
    return bool(np.where(capacities > 0, numbers <= capacities, (capacities == 0) | (numbers == -capacities)).all())
