"""A compiled graph."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..graph import Failure, Value
from . import backend
from .plan import Capacities, Plan

#: A program with this much work runs for some milliseconds, which is worth overlapping with Python's.
LONG = 8_000_000
_clock = itertools.count()


class Interface(NamedTuple):
    """What a caller has to know about an executable. It is plain data, and is stored beside it."""

    #: The executable's name on disk.
    name: str
    #: The leaves that it takes, each with its capacities.
    leaves: list[tuple[int, tuple[int, ...]]]
    #: For each leaf that it consumes, the output that takes over the buffer.
    donations: dict[int, int]
    checks: list[Failure]


class Program:
    def __init__(self, plan: Plan, executable: Any, interface: Interface, was_compiled: bool) -> None:
        self.plan, self.executable, self.interface, self.was_compiled = plan, executable, interface, was_compiled
        self.outputs = frozenset(plan.outputs)
        self.work = plan.capacities.work(plan.grouping)
        self.is_long = self.work >= LONG
        self.last_used = next(_clock)
        #: The arguments and the counts of the last few runs.
        self.recent: collections.deque[tuple[np.ndarray, Sequence[int]]] = collections.deque(maxlen=64)
        self.runs = 0
        self._staged: dict[Any, tuple[bytes, jax.Array]] = {}
        status = jax.ShapeDtypeStruct((1 + len(plan.capacities.symbols),), np.int64)
        self._receive = backend.receiver([status, *map(plan.output, plan.outputs)])

    def arguments(self, numbers: np.ndarray, leaves: Sequence[Value], released: dict[int, int]) -> list[jax.Array]:
        """A buffer that the program will consume is copied first, unless it is among the `released`."""
        self.last_used, self.runs = next(_clock), self.runs + 1
        grouping, donations = self.plan.grouping, self.interface.donations
        arrays = [self._numbers(numbers[grouping.leaders].view(dtype)) for dtype in grouping.dtypes]
        for leaf, shape in self.interface.leaves:
            array = backend.staged(leaves[leaf], shape)
            arrays.append(backend.put(np.array(array)) if leaf in donations and leaf not in released else array)
        return arrays

    def start(self, arguments: list[jax.Array]) -> Iterator[list[jax.Array]]:
        """Runs when it is iterated, with no bytecode between the call and the caller's store for Ctrl-C to land on."""
        if self.is_long:
            backend.target().starting_long_program()
        return map(self._receive, map(self.executable.execute_sharded, [arguments]))

    def accepts(self, leaves: Sequence[Value | None]) -> bool:
        """Whether values that were only guessed to be the leaves can be passed, without waiting for any."""
        dtypes = self.plan.grouping.graph.leaf_dtypes
        for leaf, shape in self.interface.leaves:
            value, dtype = leaves[leaf], dtypes[leaf]
            if value is None or value.data is None or value.form.dtype != dtype:
                return False
            if value.data.shape != shape and (
                value.tape or value.form.ndim != len(shape) or any(map(operator.gt, value.form.sizes, shape))
            ):
                return False
        return True

    def _numbers(self, numbers: np.ndarray) -> jax.Array:
        last = self._staged.get(numbers.dtype)
        if last is None or last[0] != numbers.tobytes():
            last = self._staged[numbers.dtype] = numbers.tobytes(), backend.put(numbers)
        return last[1]

    def padding_waste(self) -> float:
        """The share of its recent runs' work that went on padding."""
        grouping = self.plan.grouping
        needed = [
            Capacities(dict(zip(grouping.sized, grouping.sizes(numbers))), counts).work(grouping)
            for numbers, counts in self.recent
        ]
        return max(1 - sum(needed) / (len(needed) * self.work), 0.0) if needed and self.work else 0.0
