"""A compiled graph."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..graph import Value
from . import backend, capacity, executables, host
from .lowering import Fault, Lowering
from .plan import Capacities, Plan

_clock = itertools.count()


class Interface(NamedTuple):
    """What a caller has to know about an executable. It is plain data, and is stored beside it."""

    #: The executable's name on disk.
    name: str
    #: The leaves that it takes, each with its capacities.
    leaves: list[tuple[int, tuple[int, ...]]]
    #: For each leaf that it consumes, the output that takes over the buffer.
    donations: dict[int, int]
    faults: list[Fault]


class Program:
    def __init__(self, plan: Plan, executable: Any, interface: Interface, was_compiled: bool) -> None:
        self.plan, self.executable, self.interface, self.was_compiled = plan, executable, interface, was_compiled
        self.outputs = frozenset(plan.outputs)
        self.work = plan.capacities.work(plan.grouping)
        self._needs_every_core = self.work >= capacity.LONG and backend.device().platform == "cpu"
        self.last_used = next(_clock)
        #: The arguments and the counts of the last few runs.
        self.recent: collections.deque[tuple[np.ndarray, Sequence[int]]] = collections.deque(maxlen=64)
        self.runs = 0
        self._staged: dict[Any, tuple[bytes, jax.Array]] = {}
        status = jax.ShapeDtypeStruct((1 + len(plan.capacities.symbols),), np.int64)
        self._receive = backend.receiver([status, *map(plan.output, plan.outputs)])

    @classmethod
    def build(cls, plan: Plan) -> Program:
        lowering = Lowering(plan)
        with backend.tracing():
            executable, name, was_compiled = executables.build(lowering.lower(), backend.compile_options(plan.is_draft))
        if was_compiled and not plan.is_draft:
            host.return_freed_memory()
        leaves = [(leaf, array.shape) for leaf, array in lowering.leaves.items()]
        return cls(plan, executable, Interface(name, leaves, lowering.donations, lowering.faults), was_compiled)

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
        if self._needs_every_core:
            host.claim_cores()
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
