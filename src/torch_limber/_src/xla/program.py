"""A compiled graph."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxlib import xla_client

from .. import caches, tuning
from ..graph import Failure, Value
from . import backend
from .plan import Capacities, Plan

Executable: TypeAlias = xla_client.LoadedExecutable
#: Gives a finished value as an array on the device, of some capacities.
Stage: TypeAlias = Callable[[Value, tuple[int, ...]], jax.Array]
#: An array's own `shape` is written in Python.
SHAPE = operator.attrgetter("aval.shape")
_DATA, _IS_ON_HOST = operator.attrgetter("data"), {np.ndarray}.__contains__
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
    #: The bytes that a run needs, with its arguments and results.
    footprint: int
    #: How long its text is, before XLA has optimised it.
    lines: int


class Program:
    def __init__(self, plan: Plan, interface: Interface, load: Callable[[Program], Executable]) -> None:
        """`load` is called whenever the executable is needed and is not in memory."""
        self.plan, self.interface, self._load = plan, interface, load
        self.loaded: Executable | None = None
        self.outputs, self.donated = frozenset(plan.outputs), tuple(plan.replacements)
        self._leaves = [leaf for leaf, _ in interface.leaves]
        self.shapes = [shape for _, shape in interface.leaves]
        self._donated = {leaf: place for place, leaf in enumerate(self._leaves) if leaf in interface.donations}
        self.work, prices = plan.capacities.work(plan.grouping), backend.target().prices
        results = list(map(plan.output, plan.outputs))
        # A draft's own loops are slow, but not the libraries that it calls for heavy work.
        elements = plan.capacities.evaluate(plan.grouping.elements) if plan.is_draft else 0
        slower = elements * prices.element * (prices.draft[1] - 1) if prices.draft else 0
        #: What the budget takes a run to cost; and how much of that goes on being a program apart, and a draft.
        self.lost_as_draft = slower if slower > prices.launch else 0
        self.lost_as_piece = prices.launch + prices.element * tuning.WORK_OF_A_RESULT * sum(x.size for x in results)
        self.seconds = prices.launch + self.work * prices.element
        self.busy_seconds = self.work * prices.element + slower
        #: How much there was to compile, in nodes. A convolution's gradient counts as dozens.
        self.bulk = max(plan.grouping.graph.bulk, interface.lines // tuning.LINES_IN_A_NODE)
        self.is_long = self.seconds >= tuning.LONG_RUN
        self.last_used = next(_clock)
        #: The arguments and the counts of the last few runs.
        self.recent: collections.deque[tuple[np.ndarray, Sequence[int]]] = collections.deque(maxlen=tuning.FEW_ENTRIES)
        self.runs = 0
        self._staged: dict[bytes, list[jax.Array]] = {}
        self.has_status = plan.has_status(interface.checks)
        status = [jax.ShapeDtypeStruct((1 + len(plan.capacities.symbols),), np.int64)] * self.has_status
        scalars = [place for place, result in enumerate(results) if result.size == 1]
        #: The places of the results that the host will probably read: the status, and a loss or a token.
        self.awaited = scalars * (len(scalars) <= tuning.MOST_PREFETCHED) + [len(results)] * self.has_status
        self._receive = backend.receiver([*results, *status])

    @property
    def executable(self) -> Executable:
        """No `cached_property`, which before Python 3.12 holds a lock while the load waits: see Note [Locks]."""
        executable = self.loaded = self.loaded or self._load(self)
        return executable

    def arguments(
        self, numbers: np.ndarray, leaves: Sequence[Value], released: dict[int, int], stage: Stage
    ) -> list[jax.Array]:
        """A buffer that the program will consume is copied first, unless it is among the `released`."""
        values = list(map(leaves.__getitem__, self._leaves))
        arrays = list(map(_DATA, values))
        for place in itertools.compress(itertools.count(), map(_IS_ON_HOST, map(type, arrays))):
            arrays[place] = stage(values[place], self.shapes[place])
        if (shapes := list(map(SHAPE, arrays))) != self.shapes:
            for place in itertools.compress(itertools.count(), map(operator.ne, shapes, self.shapes)):
                arrays[place] = stage(values[place], self.shapes[place])
        for leaf, place in self._donated.items():
            if leaf not in released:
                arrays[place] = backend.copied(arrays[place])
        grouping = self.plan.grouping
        return self.staged_numbers(numbers[grouping.leaders]) + arrays if grouping.dtypes else arrays

    def start(self, arguments: list[jax.Array]) -> Iterator[list[jax.Array]]:
        """Runs when it is iterated, with no bytecode between the call and the caller's store for Ctrl-C to land on."""
        self.last_used, self.runs = next(_clock), self.runs + 1
        return map(self._receive, map((self.loaded or self.executable).execute_sharded, (arguments,)))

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

    def staged_numbers(self, values: np.ndarray) -> list[jax.Array]:
        """The arrays that pass the arguments' values, which are all viewed as ints."""
        if (staged := self._staged.get(key := values.tobytes())) is None:
            staged = [backend.put(values.view(dtype)) for dtype in self.plan.grouping.dtypes]
            caches.keep_latest(self._staged, key, staged)
        return staged

    def padding_waste(self) -> float:
        """The share of its recent runs' work that went on padding."""
        grouping = self.plan.grouping
        needed = [
            Capacities(dict(zip(grouping.sized, grouping.sizes(numbers))), counts).work(grouping)
            for numbers, counts in self.recent
        ]
        return max(1 - sum(needed) / (len(needed) * self.work), 0.0) if needed and self.work else 0.0
