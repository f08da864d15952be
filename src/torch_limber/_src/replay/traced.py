"""Finds the recording that holds for a call, or makes one, or leaves the call to the function."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from .. import caches, debug, sites, tuning
from ..record.dispatch import run
from ..runtime import pending, report
from ..sizes import Size
from ..torch_internals import ambient, tensors
from ..torch_internals.watchers import TRACE, watcher
from . import scratch
from .arguments import Argument, Arguments, Guess, Outline, Signature, Untraceable
from .backward import Match, ReplayedCall, Specialization
from .forward import Function, Recording


class _Family:
    """All that is known about the calls with one outline."""

    def __init__(self) -> None:
        self.specializations: collections.deque[Specialization] = collections.deque(maxlen=tuning.FEW_ENTRIES)
        #: The numbers and floats of the calls that no specialization held for.
        self.samples: collections.deque[tuple[tuple[Size, ...], tuple[int, ...]]] = collections.deque(
            maxlen=tuning.MOST_SAMPLES
        )
        self.refusal: str | None = None


class Traced:
    """A pure function, as the package's docstring has it, whose calls are replayed."""

    def __init__(self, function: Function) -> None:
        self.function = function
        #: How many calls have been recorded, or left to the function.
        self.misses = 0
        self.forget()
        caches.learners.add(self)

    def forget(self) -> None:
        self._matches: dict[Signature, Match] = {}
        self._families: dict[Hashable, _Family] = {}
        self._credit = tuning.FREE_RECORDINGS * tuning.CALLS_PER_RECORDING

    def __call__(self, *args: Argument) -> Sequence[Argument]:
        results, refusal = self._tried(args)
        try:
            return self.function(*args) if results is None else results
        except Exception:  # the arguments were to blame, and others of their outline may do
            for family in self._families.values():
                family.refusal = None if family.refusal == refusal else family.refusal
            raise

    def replayed(self, args: Sequence[Argument]) -> Sequence[Argument] | None:
        """None if the call cannot be traced. Nothing has then been done."""
        return self._tried(args)[0]

    def _tried(self, args: Sequence[Argument]) -> tuple[Sequence[Argument] | None, str | None]:
        """The results, or else why there are none."""
        if scratch.is_recording() or debug.mode == "eager":
            return None, None
        self._credit += 1
        try:
            return self._replayed(args), None
        except Untraceable as refusal:
            self.misses += 1
            report.log.note("untraced", str(refusal), sites.here())
            return None, str(refusal)

    def _replayed(self, args: Sequence[Argument]) -> Sequence[Argument]:
        if reason := watcher(TRACE):
            raise Untraceable(reason)
        settings = ambient.Ambient.now()
        with pending.lock:
            with tensors.without_torch_function():
                arguments = Arguments(args, settings, pending.current().tape)
            match = self._matches.get(arguments.signature)
            floats = (
                match.specialization.recording.guards.floats(arguments.floats, match.bound.known) if match else None
            )
            if match is None or floats is None:
                match, floats = self._find(arguments)
                caches.keep_latest(self._matches, arguments.signature, match, tuning.MOST_MATCHES)
            if match.specialization.refusal:
                raise Untraceable(match.specialization.refusal)
            with tensors.without_torch_function():
                return run(lambda *_: _play(match, args, arguments, floats), (), {})

    def _find(self, arguments: Arguments) -> tuple[Match, dict[int, Size]]:
        outline = Outline(arguments.signature)
        family = self._families.get(outline.key) or caches.keep_latest(self._families, outline.key, _Family())
        for specialization in family.specializations:
            if found := _matched(specialization, outline, arguments):
                return found
        if family.refusal or self._credit < tuning.CALLS_PER_RECORDING:
            raise Untraceable(family.refusal or "its arguments keep changing in ways that need a new trace")
        self._credit -= tuning.CALLS_PER_RECORDING
        family.samples.append((outline.numbers, arguments.floats))
        general, exact = Guess(outline, family.samples), Guess(outline, [family.samples[-1]])
        for guess in (general, exact) if general.is_general else (exact,):
            try:
                with scratch.recording() as tape:
                    recording = Recording(tape, self.function, outline, arguments.floats, guess)
            except Untraceable as refusal:
                reason = str(refusal)
                continue
            recording.finish()
            self.misses += 1
            family.specializations.appendleft(Specialization(self.function, recording, arguments))
            why = (
                "sizes or floats that changed"
                if family.specializations and len(family.samples) > 1
                else "new arguments"
            )
            report.log.note("trace", why, sites.here())
            found = _matched(family.specializations[0], outline, arguments)
            assert found is not None, "a recording does not hold for the call that it was made from"
            return found
        family.refusal = reason
        raise Untraceable(reason)


def _matched(
    specialization: Specialization, outline: Outline, arguments: Arguments
) -> tuple[Match, dict[int, Size]] | None:
    guards = specialization.recording.guards
    if (sizes := guards.sizes(outline)) is None or (floats := guards.floats(arguments.floats, sizes)) is None:
        return None
    return Match(
        specialization, outline, specialization.recording.script.bind(sizes, arguments.signature.next_symbol), {}
    ), floats


def _play(match: Match, args: Sequence[Argument], arguments: Arguments, floats: dict[int, Size]) -> list[Argument]:
    recording, tape = match.specialization.recording, pending.current().tape
    replayed = ReplayedCall(match, args, arguments, tape) if recording.differentiable else None
    made, fresh = recording.play(match.bound, tape, arguments.tensors, floats)
    if replayed:
        replayed.attach(made, fresh)
    return recording.results.assembled(arguments.tensors + fresh, match.bound.known, floats, tape)
