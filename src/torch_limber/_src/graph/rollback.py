"""Taking back all that a thread has recorded since a call that failed: late on the device, or at once.

Note [Roll-back]
Values never change, so to take a write back is to give a storage its earlier value. A tape lists its writes, and what
was changed on the host beside them, each with the number of calls that came before it. Checks are ordered, and the
first to fail wins. What came before it is run again by itself, and so is each value that owes nothing to it. An
optimizer's step is taken back whole. All this needs the tape's leaves intact: see Note [Donation].
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .block import Block
from .failure import Failure, Milestone
from .fragment import Fragment
from .slots import index_of, position_of, slot_at
from .tape import ZEROS, Call, Storage, Tape, Value, locate

_WITHDRAWN = Failure(0, RuntimeError, "The call that was making this tensor raised an error.")


class Undone(NamedTuple):
    """What a roll-back has undone."""

    #: How many of each milestone.
    milestones: collections.Counter[Milestone]
    #: Every call that was pending, with its inputs.
    calls: list[tuple[Call, list[Value]]]
    #: Which of them failed, and how far inside it.
    failed: tuple[int, int]
    #: The values of the writes that were undone.
    void: set[Value]


def take_back(tapes: Sequence[Tape], failure: Failure) -> Undone:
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
    void = set(_undo(writes, lost))
    for action in reversed(undo):
        action()
    if inside and position == failed < first.step_start:
        _keep_start(first, *calls[failed], inside, written)
    for tape in tapes[1:]:
        tape.close()
    return Undone(milestones, calls, (failed, inside), void)


def withdraw(tape: Tape, start: int) -> None:
    """Leaves an open tape as it was when it had `start` calls, because the operator that recorded the rest raised."""
    for count, old, new in reversed(tape.writes):
        if count > start and (storage := new.owner()) and storage.value is new:
            storage.value = old
    gone, tape.calls[start:] = tape.calls[start:], []
    for call in gone:
        for value in call.outputs:
            value.tape, value.error = None, None if call.fragment.label == ZEROS else _WITHDRAWN
    used = {edge for call in tape.calls for edge in call.edges}
    tape.leaves = {value: edge for value, edge in tape.leaves.items() if edge in used}
    counts = sum(inner.pattern.is_count for call in gone for inner in call.fragment.block.calls)
    del tape.origins[len(tape.origins) - counts :]
    tape.facts = next((facts for position, facts in tape.checked.values() if position >= start), tape.facts)
    tape.checked, tape.memo = {condition: at for condition, at in tape.checked.items() if at[0] < start}, {}
    tape.writes = [write for write in tape.writes if write[0] <= start]
    undo, tape.undo = tape.undo, [entry for entry in tape.undo if entry[0] <= start]
    for count, action in reversed(undo):
        if count > start:
            action()


def salvage(taken_back: Undone, tape: Tape) -> None:
    """Records on `tape` the lost values that are still held and owe nothing to the failure: a model's caches, say."""
    sound: set[Value] = set()
    for index, (call, inputs) in enumerate(taken_back.calls):
        block = call.fragment.block
        void = {slot for slot, value in zip(block.outputs, call.outputs) if value in taken_back.void}
        edges = {~i for i, v in enumerate(inputs) if v in sound or (v.data is not None and v not in taken_back.void)}
        for inside, inner in enumerate(block.calls):
            if not inner.symbols and edges.issuperset(inner.edges) and (index, inside) != taken_back.failed:
                edges |= {slot_at(inside, i) for i in range(len(inner.pattern.outputs))} - void
        sound.update(value for slot, value in zip(block.outputs, call.outputs) if slot in edges)
    held = {value for value in sound if value.error is not None and value.is_held}
    needed, parts = set(held), []
    for call, inputs in reversed(taken_back.calls):
        if outputs := [value for value in call.outputs if value in needed]:
            parts.append(_part(call, inputs, outputs))
            needed.update(parts[-1][1])
    again: dict[Value, Value] = {}
    for call, inputs in reversed(parts):
        made = tape.record(call.fragment, [again.get(value, value) for value in inputs], call.late, call.site)
        again.update(zip(call.outputs, made))
    for value in held:
        if storage := value.owner():
            tape.write(storage, again[value])


def _part(call: Call, inputs: list[Value], outputs: list[Value]) -> tuple[Call, list[Value]]:
    """As much of a call as makes some of its outputs, which use no symbol, and the inputs that this takes."""
    block = call.fragment.block
    slots = [block.outputs[call.outputs.index(value)] for value in outputs]
    wanted = {position_of(slot) for slot in slots}
    for inside in reversed(range(len(block.calls))):
        if inside in wanted:
            wanted.update(position_of(edge) for edge in block.calls[inside].edges if edge >= 0)
    places = {inside: place for place, inside in enumerate(sorted(wanted))}
    taken: dict[Value, int] = {}

    def moved(edge: int) -> int:
        if edge < 0:
            return taken.setdefault(inputs[~edge], ~len(taken))
        return slot_at(places[position_of(edge)], index_of(edge))

    kept = [block.calls[inside]._replace(edges=tuple(map(moved, block.calls[inside].edges))) for inside in places]
    numbers = bytes(itertools.compress(call.fragment.numbers, _shares(block, "numbers", wanted, 8)))
    late = list(itertools.compress(call.late, _shares(block, "late", wanted, 1)))
    forms = tuple([value.form for value in outputs])
    fragment = Fragment(Block(kept, list(map(moved, slots))), numbers, forms, call.fragment.label, ())
    return Call(fragment, (), late, call.site, outputs), list(taken)


def _shares(block: Block, kind: str, wanted: set[int], width: int) -> Iterator[bool]:
    """For each of a block's numbers or late scalars, `width` times over, whether it belongs to a wanted call."""
    for inside, inner in enumerate(block.calls):
        yield from [inside in wanted] * (width * len(getattr(inner.pattern, kind)))


def _with_inputs(tape: Tape) -> Iterator[tuple[Call, list[Value]]]:
    leaves, calls = list(tape.leaves), tape.calls
    for call in calls:
        yield call, [leaves[~e] if e < 0 else calls[position_of(e)].outputs[index_of(e)] for e in call.edges]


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
    """Records again the first calls of a block that has been taken back, with the writes that they made."""
    whole = call.fragment.block
    writes = [(old, new, whole.outputs[index_of(new.slot)]) for old, new in written if new in call.outputs]
    writes = [write for write in writes if position_of(write[2]) < length]
    start = Block(whole.calls[:length], [slot for _, _, slot in writes])
    numbers, forms = call.fragment.numbers[: 8 * len(start.numbers)], tuple(new.form for _, new, _ in writes)
    fragment = call.fragment._replace(block=start, numbers=numbers, forms=forms)
    for (old, _, _), new in zip(writes, tape.record(fragment, inputs, call.late[: len(start.late)], call.site)):
        if storage := old.owner():
            tape.write(storage, new)
