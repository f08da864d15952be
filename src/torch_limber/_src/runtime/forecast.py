"""Starts a repeated program while Python is still recording it.

A loop that reads on every step would otherwise take turns with the device. But once the same graph has followed the
same cut a few times, its inputs and arguments are usually known a few operators into the step. The results of the
early start are used only if the finished tape leads to that very program and those very arrays, so a wrong forecast
costs time and never an answer.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import weakref
from collections.abc import Sequence, Set

import jax
import numpy as np

from .. import debug, tuning
from ..graph import Tape, Value
from ..graph.key import Key
from ..graph.slots import Slot
from . import refitting, report
from .attempt import Job
from .whole import EarlyRun, WholePrograms


def _start_early(
    wholes: WholePrograms, numbers: np.ndarray, outputs: Set[Slot], leaves: Sequence[Value | None]
) -> EarlyRun | None:
    """Starts the program for a run that may never be asked for, unless there is none or it would use up a leaf."""
    fit = wholes.fitting(numbers, outputs)
    if fit is None or (program := fit.program).interface.donations or not program.accepts(leaves):
        return None
    try:
        arguments = program.arguments(numbers, leaves, {}, refitting.staged)  # type: ignore[arg-type]
        early = EarlyRun(program, arguments, next(program.start(arguments)))
    except jax.errors.JaxRuntimeError:  # if the error is real, the cut will meet it too
        return None
    report.ran(program)
    return early


class _Forecast:
    """The graph that last followed a certain cut."""

    def __init__(self, wholes: WholePrograms, key: Key, numbers: np.ndarray, needed_repeats: int) -> None:
        self.wholes, self.blocks, self.numbers = weakref.ref(wholes), key.blocks, numbers
        #: For each of the tape's calls, the position in the graph at which its block ends.
        self.ends = list(itertools.accumulate(len(block.calls) for block in key.blocks))
        #: The last of the graph's calls with an argument that changes from run to run.
        self.last_change = 0
        self.outputs: set[Slot]
        self.leaves: list[weakref.ref[Value]] = []
        #: For each leaf that is another value on each step: how many tapes ago it came, and its key.
        self.sources: dict[int, tuple[int, int]] = {}
        #: How many calls have to be recorded before everything is known.
        self.position = 0
        self.repeats, self.needed_repeats = 0, needed_repeats


class Forecaster:
    def __init__(self) -> None:
        self._serial = 0
        #: Whether any program has been long enough to start early.
        self._is_needed = False
        #: The values that each recent tape has made or uploaded, from the open tape backwards. A key is a slot, or the
        #: complement of an upload's number. A value's `origin` is its tape's serial, its key, and when it was uploaded.
        self._arrivals: collections.deque[dict[int, weakref.ref[Value]]] = collections.deque(
            [{}], tuning.FORECAST_MEMORY
        )
        self._after: weakref.WeakKeyDictionary[WholePrograms, _Forecast] = weakref.WeakKeyDictionary()
        self._last: WholePrograms | None = None
        self._armed: _Forecast | None = None
        #: The forecast that was last acted on, with its program; and its run, until a cut takes that.
        self._acted: tuple[_Forecast, WholePrograms, int] | None = None
        self._early: EarlyRun | None = None

    def uploaded(self, value: Value, tape: Tape) -> None:
        arrivals = self._arrivals[0]
        if self._is_needed and len(arrivals) < tuning.CACHE_ENTRIES:
            value.origin = self._serial, ~len(arrivals), len(tape.calls)
            arrivals[~len(arrivals)] = weakref.ref(value)

    def cut(self, wholes: WholePrograms, key: Key, job: Job) -> EarlyRun | None:
        """Learns from a tape that has just been closed, and hands over the program that was started for it."""
        early, self._early = self._early, None
        is_long = tuning.on.forecast and bool(wholes.ready) and wholes.ready[-1].is_long
        self._is_needed |= is_long
        if not self._is_needed:
            self._last = wholes
            return None
        if self._last is not None and is_long:
            self._learn(self._last, wholes, key, job)
        elif self._last is not None:
            self._after.pop(self._last, None)
        for slot, value in job.outputs.items():
            value.origin = self._serial, slot, 0
            self._arrivals[0][slot] = weakref.ref(value)
        self._arrivals.appendleft({})
        self._serial += 1
        self._last, self._armed = wholes, None if debug.mode else self._after.get(wholes)
        return early

    def launched(self, job: Job) -> None:
        """A forecast that was wrong has to be right for longer before it is acted on again."""
        if self._acted and self._early is None:
            (forecast, wholes, programs), self._acted = self._acted, None
            if not job.used_early_run and programs == id(wholes.ready):  # or else a new program has taken over
                forecast.repeats = 0
                forecast.needed_repeats = min(4 * forecast.needed_repeats, tuning.MOST_REHEARSALS)

    @property
    def due(self) -> int | None:
        """After how many calls on the open tape `start` is worth trying."""
        forecast = self._armed
        return forecast.position if forecast and forecast.repeats >= forecast.needed_repeats else None

    def _learn(self, last: WholePrograms, wholes: WholePrograms, key: Key, job: Job) -> None:
        forecast, numbers = self._after.get(last), job.numbers
        if forecast is None or forecast.wholes() is not wholes or forecast.blocks != key.blocks:
            if forecast and forecast.repeats > forecast.needed_repeats:  # a loop that has ended may well start again
                forecast.repeats = forecast.needed_repeats
                return
            forecast = self._after[last] = _Forecast(wholes, key, numbers, forecast.needed_repeats if forecast else 1)
        graph, grouping, forecast.sources = wholes.graph, wholes.planner.grouping, {}
        changes = ~grouping.is_float | (numbers[grouping.leaders] != forecast.numbers[grouping.leaders])
        changing = map(graph.position_of, grouping.leaders[changes].tolist())
        in_graph, on_tape = max([forecast.last_change, *changing]), 0
        forecast.last_change = in_graph
        for leaf, (value, earlier) in enumerate(zip(job.leaves, forecast.leaves)):
            if earlier() is not value:
                serial, name, uploaded_at = value.origin or (-tuning.FORECAST_MEMORY, 0, 0)
                if self._serial - serial < tuning.FORECAST_MEMORY:
                    forecast.sources[leaf] = self._serial - serial, name
                    on_tape = max(on_tape, uploaded_at if serial == self._serial else 0)
                else:
                    in_graph = max(in_graph, graph.first_uses[leaf])
        position = max(on_tape, bisect.bisect(forecast.ends, in_graph))
        overlaps = len(graph.patterns) - forecast.ends[min(position, len(key.blocks) - 1)]
        is_worthwhile = overlaps >= tuning.LEAST_CALLS_TO_OVERLAP and len(forecast.leaves) == len(job.leaves)
        forecast.repeats = forecast.repeats + 1 if is_worthwhile else 0
        forecast.numbers, forecast.outputs, forecast.position = numbers, set(job.outputs), position + 1
        forecast.leaves = list(map(weakref.ref, job.leaves))

    def start(self, tape: Tape, is_idle: bool) -> None:
        """Starts the forecast program, if the device is idle and what has been recorded so far agrees with it."""
        forecast, self._armed = self._armed, None
        wholes = forecast.wholes() if forecast else None
        if forecast is None or wholes is None or not is_idle:
            return
        if tuple([call.fragment.block for call in tape.calls]) != forecast.blocks[: len(tape.calls)]:
            return
        leaves: list[Value | None] = list(tape.leaves)
        for leaf in range(len(leaves), len(forecast.leaves)):
            age, name = forecast.sources.get(leaf, (None, 0))
            reference = forecast.leaves[leaf] if age is None else self._arrivals[age].get(name)
            leaves.append(reference() if reference else None)
        numbers = wholes.planner.grouping.completed(forecast.numbers, tape.calls)
        self._early = _start_early(wholes, numbers, forecast.outputs, leaves)
        self._acted = self._early and (forecast, wholes, id(wholes.ready))
