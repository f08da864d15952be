"""Taking back all that a thread has recorded since a call that failed."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .failure import Failure, Milestone
from .tape import Call, Storage, Tape, Value, locate
from .trace import SLOT_BITS, Trace


class Setback(NamedTuple):
    """What a roll-back has undone."""

    #: How many of each milestone.
    milestones: collections.Counter[Milestone]
    #: Every call that was pending, with its inputs.
    calls: list[tuple[Call, list[Value]]]
    #: The results of the call that failed, and the values of the writes that were undone.
    void: set[Value]


def take_back(tapes: Sequence[Tape], failure: Failure) -> Setback:
    """Leaves on the first tape only what came before the failure, and ends the later ones."""
    first = tapes[0]
    failed, inside = locate(first.calls, failure.position)
    position = min(failed, first.step_start)
    calls = [pair for tape in tapes for pair in _with_inputs(tape)]
    written = [(old, new) for count, old, new in first.writes if count == failed + 1]
    lost = {value for call, _ in calls[position:] for value in call.outputs}
    for value in lost:
        value.error, value.tape, value.data = failure, None, None
    writes, undo, milestones = [], [], collections.Counter[Milestone]()
    for tape in tapes:
        kept = position if tape is first else -1
        writes += [(old, new) for count, old, new in tape.writes if count > kept]
        undo += [action for count, action in tape.undo if count > kept]
        milestones.update(name for count, name in tape.milestones if count > kept)
        tape.truncate(kept, failure)
    void = {*calls[failed][0].outputs, *_undo(writes, lost)}
    for action in reversed(undo):
        action()
    if inside and position == failed < first.step_start:
        _keep_start(first, *calls[failed], inside, written)
    for tape in tapes[1:]:
        tape.close()
    return Setback(milestones, calls, void)


def salvage(setback: Setback, tape: Tape) -> None:
    """Records on `tape` the lost values that are still held and owe nothing to the failure: a model's caches, say."""
    sound: dict[Value, Value | None] = {}
    for call, inputs in setback.calls:
        if not call.fragment.symbols and all(
            v in sound or (v.data is not None and v not in setback.void) for v in inputs
        ):
            sound.update({value: None for value in call.outputs if value not in setback.void})
    held = [value for value in sound if value.error is not None and value.is_held]
    needed = set(held)
    for call, inputs in reversed(setback.calls):
        if not needed.isdisjoint(call.outputs):
            needed.update(inputs)
    for call, inputs in setback.calls:
        if not needed.isdisjoint(call.outputs):
            again = tape.record(call.fragment, [sound.get(v) or v for v in inputs], call.late, call.site)
            sound.update(zip(call.outputs, again))
    for value in held:
        if (storage := value.owner()) and (new := sound[value]):
            tape.write(storage, new)


def _with_inputs(tape: Tape) -> Iterator[tuple[Call, list[Value]]]:
    leaves, calls = list(tape.leaves), tape.calls
    for call in calls:
        yield call, [leaves[~e] if e < 0 else calls[e >> SLOT_BITS].outputs[e % (1 << SLOT_BITS)] for e in call.edges]


def _undo(writes: Sequence[tuple[Value, Value]], lost: set[Value]) -> list[Value]:
    """Gives each storage the value that it had before these writes, if it had one. Returns the values so undone."""
    histories: dict[Storage, list[Value]] = {}
    for old, new in writes:
        if storage := new.owner():
            histories.setdefault(storage, [old]).append(new)
    undone = []
    for storage, (old, *later) in histories.items():
        if storage.value in later and not (old in lost or old.is_unwritten):
            storage.value = old
            undone += later
    return undone


def _keep_start(tape: Tape, call: Call, inputs: list[Value], length: int, written: list[tuple[Value, Value]]) -> None:
    """Records again the first calls of a trace that has been taken back, with the writes that they made."""
    whole = call.fragment.pattern
    assert isinstance(whole, Trace)
    writes = [(old, new, whole.outputs[new.slot % (1 << SLOT_BITS)]) for old, new in written if new in call.outputs]
    writes = [write for write in writes if write[2] >> SLOT_BITS < length]
    start = Trace(whole.calls[:length], [slot for _, _, slot in writes])
    numbers, forms = call.fragment.numbers[: 8 * len(start.numbers)], tuple(new.form for _, new, _ in writes)
    fragment = call.fragment._replace(pattern=start, numbers=numbers, forms=forms)
    for (old, _, _), new in zip(writes, tape.record(fragment, inputs, call.late[: len(start.late)], call.site)):
        if storage := old.owner():
            tape.write(storage, new)
