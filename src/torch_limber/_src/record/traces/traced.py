"""Finds the recording that holds for a call, or makes one, or leaves the call to the function."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import TypeVar

from ... import debug, sites
from ...runtime import pending, report
from ...sizes import Size
from ...torch_internals import ambient, tensors
from .. import sizes_as_ints
from ..dispatch import run
from . import scratch
from .arguments import Argument, Arguments, Guess, Outline, Signature, Untraceable
from .backward import Flight, Match, Variant
from .forward import Function, Recording

Key = TypeVar("Key")
Item = TypeVar("Item")

_MOST_MATCHES, _MOST_FAMILIES, _MOST_VARIANTS, _MOST_SAMPLES = 256, 64, 64, 16
#: A function may be recorded this often, and once more for each so many calls, so recording never costs much.
_FREE_RECORDINGS, _CALLS_PER_RECORDING = 32, 32


class _Family:
    """All that is known about the calls with one outline."""

    def __init__(self) -> None:
        self.variants: collections.deque[Variant] = collections.deque(maxlen=_MOST_VARIANTS)
        #: The numbers and floats of the calls that no variant held for.
        self.samples: collections.deque[tuple[tuple[Size, ...], tuple[int, ...]]] = collections.deque(
            maxlen=_MOST_SAMPLES
        )
        self.refusal: str | None = None


class Traced:
    """A pure function, as the package's docstring has it, whose calls are replayed."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._matches: dict[Signature, Match] = {}
        self._families: dict[Hashable, _Family] = {}
        self._credit = _FREE_RECORDINGS * _CALLS_PER_RECORDING
        #: How many calls have been recorded, or left to the function.
        self.misses = 0

    def __call__(self, *args: Argument) -> Sequence[Argument]:
        if scratch.is_recording() or debug.mode == "eager":
            return self.function(*args)
        self._credit += 1
        try:
            return self._replayed(args)
        except Untraceable as refusal:
            reason = str(refusal)
        self.misses += 1
        report.log.note("untraced", reason, sites.here())
        try:
            return self.function(*args)
        except Exception:  # the arguments were to blame, and others of their outline may do
            for family in self._families.values():
                family.refusal = None if family.refusal == reason else family.refusal
            raise

    def _replayed(self, args: Sequence[Argument]) -> Sequence[Argument]:
        if reason := ambient.watcher(sizes_as_ints.Mode):
            raise Untraceable(reason)
        settings = ambient.Ambient.now()
        with pending.lock:
            with tensors.without_torch_function():
                arguments = Arguments(args, settings, pending.current().tape)
            match = self._matches.get(arguments.signature)
            floats = match.variant.recording.guards.floats(arguments.floats, match.take.known) if match else None
            if match is None or floats is None:
                match, floats = self._find(arguments)
                _keep(self._matches, arguments.signature, match, _MOST_MATCHES)
            if match.variant.refusal:
                raise Untraceable(match.variant.refusal)
            with tensors.without_torch_function():
                return run(lambda *_: _play(match, args, arguments, floats), (), {})

    def _find(self, arguments: Arguments) -> tuple[Match, dict[int, Size]]:
        outline = Outline(arguments.signature)
        family = self._families.get(outline.key) or _keep(self._families, outline.key, _Family(), _MOST_FAMILIES)
        for variant in family.variants:
            if found := _matched(variant, outline, arguments):
                return found
        if family.refusal or self._credit < _CALLS_PER_RECORDING:
            raise Untraceable(family.refusal or "its arguments keep changing in ways that need a new trace")
        self._credit -= _CALLS_PER_RECORDING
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
            family.variants.appendleft(Variant(self.function, recording, arguments))
            why = "sizes or floats that changed" if family.variants and len(family.samples) > 1 else "new arguments"
            report.log.note("trace", why, sites.here())
            found = _matched(family.variants[0], outline, arguments)
            assert found is not None, "a recording does not hold for the call that it was made from"
            return found
        family.refusal = reason
        raise Untraceable(reason)


def _matched(variant: Variant, outline: Outline, arguments: Arguments) -> tuple[Match, dict[int, Size]] | None:
    guards = variant.recording.guards
    if (sizes := guards.sizes(outline)) is None or (floats := guards.floats(arguments.floats, sizes)) is None:
        return None
    return Match(variant, outline, variant.recording.script.bind(sizes, arguments.signature.next_symbol), {}), floats


def _play(match: Match, args: Sequence[Argument], arguments: Arguments, floats: dict[int, Size]) -> list[Argument]:
    recording, tape = match.variant.recording, pending.current().tape
    flight = Flight(match, args, arguments, tape) if recording.differentiable else None
    made, fresh = recording.play(match.take, tape, arguments.tensors, floats)
    if flight:
        flight.attach(made, fresh)
    return recording.results.assembled(arguments.tensors + fresh, match.take.known, floats, tape)


def _keep(items: dict[Key, Item], key: Key, item: Item, most: int) -> Item:
    if len(items) >= most:
        del items[next(iter(items))]
    items[key] = item
    return item
