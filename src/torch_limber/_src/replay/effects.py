"""What one call has done to the tape, learned by watching it, so that the next like it can do the same at once.

Note [Effects]
A call has an effect only if all that it did follows from its key: the forms of its tensors, which of them share memory,
its other arguments, and the settings that it asked about. Whatever looks further (at a value, at a mask's count, at
what the device is already checking) says so by counting up `Tape.particulars`. A call that does, or that warns, is
never replayed.
"""

from __future__ import annotations

import dataclasses
import enum
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import torch

from .. import sites
from ..graph import Form, Fragment, Storage, Tape, Value
from ..graph.slots import slot_at
from ..record import random_state
from ..record.dispatch import NO_KEYWORDS, Args, Kernel, Kwargs
from ..record.tensor import DynamicTensor, LimberTensor, view_of, wrap
from ..runtime import pending
from ..torch_internals import ambient, settings, tensors


class Unkeyed(Exception):
    """No effect holds for a call, so it takes the usual way."""


def tensors_in(args: Sequence[Any], kwargs: Kwargs) -> list[LimberTensor]:
    found: list[LimberTensor] = []
    for item in (*args, *kwargs.values()):
        if type(item) is LimberTensor or type(item) is DynamicTensor:
            found.append(item)
        elif type(item) is list or type(item) is tuple:
            found += tensors_in(item, NO_KEYWORDS)
        elif type(item) is slice:
            found += tensors_in((item.start, item.stop, item.step), NO_KEYWORDS)
    return found


class Source(enum.Enum):
    """Where a result comes from."""

    FRESH, ARGUMENT, VIEW, NOWHERE = range(4)


class Result(NamedTuple):
    source: Source
    #: Among the values if it is fresh, and otherwise among the call's tensors.
    place: int = 0
    form: Any = None
    #: Whether it means something only on its tape.
    is_bound: bool = False


class _Step(NamedTuple):
    fragment: Fragment
    #: Places among the values: those of the call's tensors, and then the outputs of the steps.
    inputs: tuple[int, ...]
    late: Sequence[float]
    #: Which of the late scalars are the keys of random draws.
    draws: tuple[int, ...]


@dataclasses.dataclass(slots=True)
class Effect:
    steps: tuple[_Step, ...]
    #: The place of each tensor that it writes to, and of the value that it writes.
    writes: tuple[tuple[int, int], ...]
    #: The tensors whose versions it counts up.
    versioned: tuple[int, ...]
    results: tuple[Result, ...]
    #: The type of what it returns, unless that is its one result.
    container: Any
    #: Each function that reads a setting, with the answer that it has to give.
    asked: tuple[tuple[settings.Reader, object], ...]
    #: Whether it writes to any of the call's tensors, or returns one or a view of one.
    needs_tensors: bool
    #: For the two commonest kinds, the static form of the one result: what one fragment makes of all the call's
    #: tensors, or a view of its first argument.
    plain: Form | None

    def replay(self, tape: Tape, args: Args, kwargs: Kwargs, values: list[Value]) -> Any:
        for ask, answer in self.asked:
            if ask() != answer:
                raise Unkeyed
        if (form := self.plain) is not None:  # as most are, so this spares itself the call to `wrap`
            if not self.steps:
                return view_of(args[0], form, None)
            fragment, _, late, _ = self.steps[0]
            storage = Storage(tape.record(fragment, values, late, sites.here(3))[0])
            result = _make_wrapper(*form.description)
            result._form, result._storage = form, storage
            return result
        given = tensors_in(args, kwargs) if self.needs_tensors else []
        if self.versioned and any(map(torch.Tensor.is_inference, map(given.__getitem__, self.versioned))):
            raise Unkeyed
        start, site = len(tape.calls), sites.here(3)
        try:
            for fragment, inputs, late, draws in self.steps:
                if draws:
                    late = [random_state.next_key() if place in draws else number for place, number in enumerate(late)]
                values += tape.record(fragment, map(values.__getitem__, inputs), late, site)
        except Exception:  # an input was lost to an error
            pending.current().withdraw(tape, start)
            raise
        for target, place in self.writes:
            tape.write(given[target]._storage, values[place])
        if self.versioned:
            ambient.increment_versions(list(map(given.__getitem__, self.versioned)))
        made: list[Any] = []
        for source, place, form, is_bound in self.results:
            if source is _FRESH:
                made.append(wrap(form, Storage(values[place]), tape if is_bound else None))
            elif source is _VIEW:
                made.append(view_of(given[place], form, tape if is_bound else None))
            else:
                made.append(given[place] if source is _ARGUMENT else None)
        return self.container(made) if self.container else made[0]


_FRESH, _ARGUMENT, _VIEW, _make_wrapper = Source.FRESH, Source.ARGUMENT, Source.VIEW, tensors.make_wrapper


class Watch:
    """Notes how things stand before a call."""

    def __init__(self, tape: Tape, given: list[LimberTensor], values: list[Value]) -> None:
        self._tape, self._given, self._values = tape, given, values
        self._start, self._writes, self._particulars = len(tape.calls), len(tape.writes), tape.particulars
        self._draws, self._facts = random_state.position(), tape.facts
        self._data, self._versions = _data(given), _versions(given)

    def effect(self, returned: Any, asked: dict[Callable[[], object], object], is_above: bool) -> Effect | None:
        """None if the call has none. `is_above` says that it was caught before autograd had seen it."""
        tape, given = self._tape, self._given
        is_general = tape.is_open and tape.particulars == self._particulars and tape.facts is self._facts
        if not is_general or _data(given) != self._data or any(form.is_signed for form, _ in self._data):
            return None
        if any(value.form.symbolic and x._scope is None for x, value in zip(given, self._values)):
            return None
        places = {value: place for place, value in reversed(list(enumerate(self._values)))}
        if (steps := self._steps(places)) is None:
            return None
        written = {new.owner() for _, _, new in tape.writes[self._writes :]}
        targets = {tensor._storage: place for place, tensor in enumerate(given) if tensor._storage in written}
        if sum(tensor._storage in targets for tensor in given) > len(targets):  # they may not share their version
            return None
        if not all(storage.value in places and self._versions[place] >= 0 for storage, place in targets.items()):
            return None
        if is_above and targets and not tensors.counts_versions():
            return None
        writes = tuple([(place, places[storage.value]) for storage, place in targets.items()])
        is_several = isinstance(returned, tuple | list)
        with tensors.without_subclass_function():
            results = self._results(returned if is_several else [returned], places, is_above)
        if not results or not (steps or all(result.source is _VIEW for result in results)):
            return None
        changed = [place for place, (old, new) in enumerate(zip(self._versions, _versions(given))) if old != new]
        versioned = tuple([place for place in targets.values() if place in changed])
        if changed and not versioned:
            return None
        is_plain = len(steps) == 1 and steps[0].inputs == tuple(range(len(given))) and not (writes or steps[0].draws)
        is_plain &= not is_several and results[0][:2] == (_FRESH, len(given)) and not results[0].is_bound
        if any(result.source is _VIEW for result in results):
            if is_above:
                return None
            is_plain = not (steps or is_several or results[0].is_bound) and len(given) == 1
        needs_tensors = bool(writes) or any(result.source in (_ARGUMENT, _VIEW) for result in results)
        container, plain = is_several and type(returned), results[0].form if is_plain else None
        return Effect(steps, writes, versioned, results, container, tuple(asked.items()), needs_tensors, plain)

    def _steps(self, places: dict[Value, int]) -> tuple[_Step, ...] | None:
        """Adds the places of their outputs."""
        tape, (seed, first), (seed_now, last) = self._tape, self._draws, random_state.position()
        keys = [random_state.key_of(seed, draw + 1) for draw in range(first, last)]
        edges = {v.slot if v.tape is tape else tape.leaves.get(v): place for v, place in places.items()}
        steps, found, count = [], list[float](), len(self._values)
        for position, (fragment, inputs, late, _, outputs) in enumerate(tape.calls[self._start :], self._start):
            if not all(edge in edges for edge in inputs):
                return None
            draws = tuple([place for place, number in enumerate(late) if number in keys])
            found += map(late.__getitem__, draws)
            steps.append(_Step(fragment, tuple(map(edges.__getitem__, inputs)), tuple(late), draws))
            for index, value in enumerate(outputs):
                edges[slot_at(position, index)] = places[value] = count
                count += 1
        return tuple(steps) if found == keys and seed == seed_now else None

    def _results(self, returned: Sequence[Any], places: dict[Value, int], is_above: bool) -> tuple[Result, ...] | None:
        results, given = [], self._given
        for x in returned:
            if x is None:
                results.append(Result(Source.NOWHERE))
            elif type(x) not in (LimberTensor, DynamicTensor):
                return None
            elif same := [place for place, tensor in enumerate(given) if tensor is x]:
                if len(same) > 1:  # the key does not tell one tensor that comes twice from two that are alike
                    return None
                results.append(Result(Source.ARGUMENT, same[0]))
            elif (
                x._form.is_signed
                or x._form.symbolic != (type(x) is DynamicTensor)
                or x._scope not in (None, self._tape)
            ):
                return None
            elif same := [place for place, tensor in enumerate(given) if tensor._storage is x._storage]:
                results.append(Result(_VIEW, same[0], x._form, x._scope is not None))
            elif x._storage.value in places and not (is_above and not tensors.is_untouched(x)):
                results.append(Result(_FRESH, places[x._storage.value], x._form, x._scope is not None))
            else:
                return None
        fresh = [result.place for result in results if result.source is _FRESH]
        return tuple(results) if len(set(fresh)) == len(fresh) else None


def _data(given: Sequence[LimberTensor]) -> list[tuple[Form, Storage]]:
    return [(tensor._form, tensor._storage) for tensor in given]


def _versions(given: Sequence[LimberTensor]) -> list[int]:
    with tensors.without_subclass_function():
        return [-1 if tensor.is_inference() else ambient.version(tensor) for tensor in given]


class Listener:
    """Within its block, it is the pattern of a filter for warnings that hears them all and matches none.

    `catch_warnings` would upset other threads, and have every warning that was shown once shown again.
    """

    #: The functions that have warned. What has been shown once may come again unheard, so none of their calls is kept.
    noisy: ClassVar[set[Kernel]] = set()

    def __init__(self, function: Kernel) -> None:
        self._function = function

    def match(self, _: str) -> None:
        self.noisy.add(self._function)

    def __enter__(self) -> None:
        self._filters = cast(list[object], warnings.filters)
        self._filters.insert(0, ("ignore", self, Warning, None, 0))

    def __exit__(self, *_: object) -> None:
        if (entry := ("ignore", self, Warning, None, 0)) in self._filters:
            self._filters.remove(entry)
