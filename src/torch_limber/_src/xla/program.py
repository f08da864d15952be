"""A compiled graph."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxlib import xla_client

from ..graph import Failure, Value
from . import backend
from .plan import Capacities, Plan

#: A program with this much work runs for some milliseconds, which is worth overlapping with Python's.
LONG = 8_000_000
_MOST_STAGED = 64
Executable: TypeAlias = xla_client.LoadedExecutable
#: Gives values on the device the capacities that they come with.
Fit: TypeAlias = Callable[[Sequence[tuple[Value, tuple[int, ...]]]], None]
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


class Program:
    def __init__(
        self,
        plan: Plan,
        executable: Executable,
        interface: Interface,
        was_compiled: bool,
        reload: Callable[[Program], Executable],
    ) -> None:
        self.plan, self.interface, self.was_compiled, self._reload = plan, interface, was_compiled, reload
        self.executable = executable
        self.outputs = frozenset(plan.outputs)
        self._leaves = [leaf for leaf, _ in interface.leaves]
        self.shapes = [shape for _, shape in interface.leaves]
        self._donated = {leaf: place for place, leaf in enumerate(self._leaves) if leaf in interface.donations}
        self.work = plan.capacities.work(plan.grouping)
        self.is_long = self.work >= LONG
        sizes = executable.get_compiled_memory_stats()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        #: The bytes that a run needs, with its arguments and results.
        self.footprint: int = held + sizes.temp_size_in_bytes
        self.last_used = next(_clock)
        #: The arguments and the counts of the last few runs.
        self.recent: collections.deque[tuple[np.ndarray, Sequence[int]]] = collections.deque(maxlen=64)
        self.runs = 0
        self._staged: dict[bytes, list[jax.Array]] = {}
        self.has_status = plan.has_status(interface.checks)
        status = [jax.ShapeDtypeStruct((1 + len(plan.capacities.symbols),), np.int64)] * self.has_status
        self._receive = backend.receiver([*map(plan.output, plan.outputs), *status])

    @functools.cached_property
    def executable(self) -> Executable:
        return self._reload(self)

    def unload(self) -> None:
        """Frees the executable until it is next needed."""
        del self.executable

    def arguments(
        self, numbers: np.ndarray, leaves: Sequence[Value], released: dict[int, int], fit: Fit
    ) -> list[jax.Array]:
        """A buffer that the program will consume is copied first, unless it is among the `released`."""
        values = list(map(leaves.__getitem__, self._leaves))
        arrays = list(map(_DATA, values))
        for place in itertools.compress(itertools.count(), map(_IS_ON_HOST, map(type, arrays))):
            arrays[place] = backend.staged(values[place], self.shapes[place])
        if (shapes := list(map(SHAPE, arrays))) != self.shapes:
            misfits = list(itertools.compress(itertools.count(), map(operator.ne, shapes, self.shapes)))
            fit([(values[place], self.shapes[place]) for place in misfits])
            for place in misfits:
                arrays[place] = backend.staged(values[place], self.shapes[place])
        for leaf, place in self._donated.items():
            if leaf not in released:
                arrays[place] = backend.copied(arrays[place])
        return self._numbers(numbers) + arrays if self.plan.grouping.dtypes else arrays

    def start(self, arguments: list[jax.Array]) -> Iterator[list[jax.Array]]:
        """Runs when it is iterated, with no bytecode between the call and the caller's store for Ctrl-C to land on."""
        self.last_used, self.runs = next(_clock), self.runs + 1
        if self.is_long:
            backend.target().starting_long_program()
        return map(self._receive, map(self.executable.execute_sharded, (arguments,)))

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

    def _numbers(self, numbers: np.ndarray) -> list[jax.Array]:
        values = numbers[self.plan.grouping.leaders]
        if (key := values.tobytes()) not in self._staged:
            if len(self._staged) >= _MOST_STAGED:
                del self._staged[next(iter(self._staged))]
            self._staged[key] = [backend.put(values.view(dtype)) for dtype in self.plan.grouping.dtypes]
        return self._staged[key]

    def padding_waste(self) -> float:
        """The share of its recent runs' work that went on padding."""
        grouping = self.plan.grouping
        needed = [
            Capacities(dict(zip(grouping.sized, grouping.sizes(numbers))), counts).work(grouping)
            for numbers, counts in self.recent
        ]
        return max(1 - sum(needed) / (len(needed) * self.work), 0.0) if needed and self.work else 0.0
