"""Starts a repeated program while Python is still recording it.

A loop that reads on every step would otherwise take turns with the device. But once the same graph has followed the
same cut a few times, its inputs and arguments are usually known a few operators into the step. The results of the
early start are used only if the finished tape leads to that very program and those very arrays, so a wrong forecast
costs time and never an answer.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from .. import debug
from ..graph import Tape, Value
from ..xla.program import Program
from . import preflight, refitting, report
from .plan.planner import Planner

#: With fewer calls left to record, there is too little to overlap.
LEAST_CALLS = 16
_TAPES_REMEMBERED = 8


class Head(NamedTuple):
    """A program that has been started before it was known to be needed."""

    program: Program
    arguments: list[jax.Array]
    early_status: jax.Array | None
    results: list[jax.Array]
    forecast: _Forecast | None = None

    @classmethod
    def of(
        cls,
        planner: Planner,
        numbers: np.ndarray,
        outputs: set[int],
        leaves: Sequence[Value | None],
        forecast: _Forecast | None = None,
    ) -> Head | None:
        """Starts the program for a run that may never be asked for, unless there is none or it would use up a leaf."""
        fit = planner.fitting(numbers, outputs)
        if fit is None or (program := fit.program).interface.donations or not program.accepts(leaves):
            return None
        try:
            arguments = program.arguments(numbers, leaves, {}, refitting.fit)  # type: ignore[arg-type]
            head = cls(
                program, arguments, preflight.start(program, arguments), next(program.start(arguments)), forecast
            )
        except jax.errors.JaxRuntimeError:  # if the error is real, the cut will meet it too
            return None
        report.ran(program)
        return head

    def is_for(self, program: Program, arguments: Sequence[jax.Array]) -> bool:
        return program is self.program and all(a is b for a, b in zip(arguments, self.arguments, strict=True))

    def was_wrong(self) -> None:
        if forecast := self.forecast:
            forecast.repeats, forecast.needed_repeats = 0, min(4 * forecast.needed_repeats, 1024)


class _Forecast:
    """The graph that last followed a certain cut."""

    def __init__(self, planner: Planner, numbers: np.ndarray) -> None:
        self.planner = weakref.ref(planner)
        self.numbers = numbers
        #: The last call with an argument that changes from run to run.
        self.last_change = 0
        self.outputs: set[int]
        self.leaves: list[weakref.ref[Value]] = []
        #: For each leaf that is another value on each step: how many tapes ago it came, and its key.
        self.sources: dict[int, tuple[int, int]] = {}
        #: How many calls have to be recorded before everything is known.
        self.position = 0
        self.repeats, self.needed_repeats = 0, 1


class Forecaster:
    def __init__(self) -> None:
        self._serial = 0
        #: Whether any program has been long enough to start early.
        self._is_needed = False
        #: The values that each recent tape has made or uploaded, from the open tape backwards. A key is a slot, or the
        #: complement of an upload's number. A value's `origin` is its tape's serial, its key, and when it was uploaded.
        self._arrivals: collections.deque[dict[int, weakref.ref[Value]]] = collections.deque([{}], _TAPES_REMEMBERED)
        self._after: weakref.WeakKeyDictionary[Planner, _Forecast] = weakref.WeakKeyDictionary()
        self._last: Planner | None = None
        self._armed: _Forecast | None = None
        self._head: Head | None = None

    def uploaded(self, value: Value, tape: Tape) -> None:
        arrivals = self._arrivals[0]
        if self._is_needed and len(arrivals) < 1024:
            value.origin = self._serial, ~len(arrivals), len(tape.calls)
            arrivals[~len(arrivals)] = weakref.ref(value)

    def cut(
        self, planner: Planner, numbers: np.ndarray, leaves: Sequence[Value], outputs: dict[int, Value]
    ) -> Head | None:
        """Learns from a tape that has just been closed, and hands over the program that was started for it."""
        head, self._head = self._head, None
        is_long = bool(planner.programs) and planner.programs[-1].is_long
        self._is_needed |= is_long
        if not self._is_needed:
            self._last = planner
            return None
        if self._last is not None and is_long:
            self._learn(self._last, planner, numbers, leaves, outputs)
        elif self._last is not None:
            self._after.pop(self._last, None)
        for slot, value in outputs.items():
            value.origin = self._serial, slot, 0
            self._arrivals[0][slot] = weakref.ref(value)
        self._arrivals.appendleft({})
        self._serial += 1
        self._last, self._armed = planner, None if debug.mode else self._after.get(planner)
        return head

    @property
    def due(self) -> int | None:
        """After how many calls on the open tape `start` is worth trying."""
        forecast = self._armed
        return forecast.position if forecast and forecast.repeats >= forecast.needed_repeats else None

    def _learn(
        self, last: Planner, planner: Planner, numbers: np.ndarray, leaves: Sequence[Value], outputs: dict[int, Value]
    ) -> None:
        forecast = self._after.get(last)
        if forecast is None or forecast.planner() is not planner:
            if forecast and forecast.repeats > forecast.needed_repeats:  # a loop that has ended may well start again
                forecast.repeats = forecast.needed_repeats
                return
            needed = forecast.needed_repeats if forecast else 1
            forecast = self._after[last] = _Forecast(planner, numbers)
            forecast.needed_repeats = needed
        graph, grouping, forecast.sources = planner.graph, planner.grouping, {}
        changes = ~grouping.is_float | (numbers[grouping.leaders] != forecast.numbers[grouping.leaders])
        changing = map(graph.position_of, grouping.leaders[changes].tolist())
        position = forecast.last_change = max([forecast.last_change, *changing])
        for leaf, (value, earlier) in enumerate(zip(leaves, forecast.leaves)):
            if earlier() is not value:
                serial, key, uploaded_at = value.origin or (-_TAPES_REMEMBERED, 0, 0)
                if self._serial - serial < _TAPES_REMEMBERED:
                    forecast.sources[leaf] = self._serial - serial, key
                    position = max(position, uploaded_at if serial == self._serial else 0)
                else:
                    position = max(position, graph.first_uses[leaf])
        is_worthwhile = len(graph.patterns) - position > LEAST_CALLS and len(forecast.leaves) == len(leaves)
        forecast.repeats = forecast.repeats + 1 if is_worthwhile else 0
        forecast.numbers, forecast.outputs, forecast.position = numbers, set(outputs), position + 1
        forecast.leaves = list(map(weakref.ref, leaves))

    def start(self, tape: Tape, is_idle: bool) -> None:
        """Starts the forecast program, if the device is idle and what has been recorded so far agrees with it."""
        forecast, self._armed = self._armed, None
        planner = forecast.planner() if forecast else None
        if forecast is None or planner is None or not is_idle:
            return
        if tuple([call.fragment.pattern for call in tape.calls]) != planner.graph.patterns[: len(tape.calls)]:
            return
        leaves: list[Value | None] = list(tape.leaves)
        for leaf in range(len(leaves), len(forecast.leaves)):
            age, key = forecast.sources.get(leaf, (None, 0))
            reference = forecast.leaves[leaf] if age is None else self._arrivals[age].get(key)
            leaves.append(reference() if reference else None)
        numbers = planner.grouping.completed(forecast.numbers, tape.calls)
        self._head = Head.of(planner, numbers, forecast.outputs, leaves, forecast)
