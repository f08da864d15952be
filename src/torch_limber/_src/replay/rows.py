"""Records one rule for each row of some lists, as one call: a trace that is put together from the rows' recipes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .. import sites
from ..caches import Aging
from ..graph import Form, Fragment, Storage, Tape, Value, access
from ..graph.block import Block, InnerCall, Pattern
from ..graph.slots import MOST_RESULTS, slot_at
from ..record.dispatch import Args, Kwargs
from ..record.recipe import Recipe, recipes
from ..record.recorder import Recorder
from ..record.signature import ALWAYS_LATE, NEVER_LATE, Token, scan
from ..record.tensor import LimberTensor, forms, wrap
from ..threads import context

_chain = itertools.chain.from_iterable


class _Share(NamedTuple):
    """Where an argument's tokens, tensors or scalars lie among those of the whole call."""

    start: int
    #: How many each row has.
    width: int
    #: Whether all rows have the same ones.
    is_common: bool


class _Joined(NamedTuple):
    recipe: Recipe
    #: Which of the call's scalars the trace takes, in its order.
    late: list[int]


_joined: Aging[tuple[Hashable, ...], _Joined] = Aging()
_traces: Aging[tuple[Hashable, ...], tuple[Block, tuple[int, ...]]] = Aging()


def record_rows(
    recorder: Recorder, args: Args, kwargs: Kwargs, targets: Sequence[LimberTensor | None] = ()
) -> list[LimberTensor] | None:
    """Each argument is a list, with an item for each row, or else is common to all rows.

    Gives the results, row after row; or writes each to its place among `targets`, where None drops it in every row.
    If the rows have to go one by one, as when one writes what another reads, it records nothing and gives None.
    """
    current, site = context.pending, sites.here()
    tape, count = current.tape, next(len(arg) for arg in args if isinstance(arg, list | tuple))
    keywords = tuple(map(recorder.keywords.get, kwargs, kwargs))
    tokens: list[Token] = []
    values: list[Value] = []
    late: list[float] = []
    ends: list[tuple[int, int, int, bool]] = []
    for name, argument in zip((*recorder.names[: len(args)], *keywords), (*args, *kwargs.values())):
        is_common, is_late = not isinstance(argument, list | tuple), name in recorder.late_names
        scan([argument] if is_common else argument, ALWAYS_LATE if is_late else NEVER_LATE, tape, tokens, values, late)
        ends.append((len(tokens), len(values), len(late), is_common))
    if targets and _is_entangled(targets, args, values):
        return None
    head = recorder, torch.get_default_dtype(), keywords
    written = [target._storage for target in targets if target is not None]
    signature = (*head, site, len(written), *ends, *tokens)
    joined = _joined[signature]
    if joined is None:
        if (joined := _join(head, tape, site, count, ends, tokens, late, targets)) is None:
            return None
        _joined.keep(signature, joined)
    fragment, inputs, results, _, demands = joined.recipe
    for demand in demands:
        tape.check(demand)
    read = values if inputs is None else [values[i] for i in inputs]
    made = tape.record(fragment, read, [late[i] for i in joined.late], site)
    current.count_block(count)
    if not targets:
        return [
            wrap(form, Storage(value), tape if form.symbolic else None) for form, value in zip(results, made) if form
        ]
    for storage, value in zip(written, made):
        tape.write(storage, value)
    return []


def _is_entangled(targets: Sequence[LimberTensor | None], args: Args, values: list[Value]) -> bool:
    """Whether a storage that is written to comes twice, other than as the same tensor in the same row."""
    if len(set(values)) == len(values):
        return False
    written = {target._storage.value for target in targets if target is not None}
    again = sum(sum(map(operator.is_, targets, arg)) for arg in args[1:] if isinstance(arg, list | tuple))
    return sum(map(written.__contains__, values)) > len(written) + (again if targets is args[0] else 0)


def _join(
    head: tuple[Recorder, torch.dtype, tuple[str, ...]],
    tape: Tape,
    site: sites.Site,
    count: int,
    ends: Sequence[tuple[int, int, int, bool]],
    tokens: list[Token],
    late: list[float],
    targets: Sequence[LimberTensor | None],
) -> _Joined | None:
    """This runs whenever a list has other members, so it leaves most of its loops to C."""
    recorder = head[0]
    *stops, are_common = zip(*ends)
    of_tokens, of_values, of_late = (_shares(stop, are_common, count) for stop in stops)
    if of_tokens is None or of_values is None or of_late is None:
        return None
    columns = [
        [tokens[start]] * count if is_common else tokens[start : start + count] for start, _, is_common in of_tokens
    ]
    signatures = list(zip(*map(itertools.repeat, head), *columns))
    scalars = list(_places(of_late, count))
    rows = [
        recipes[signature] or recorder.work_out(signature, head[2], tape, [late[i] for i in own])
        for signature, own in zip(signatures, scalars)
    ]
    fragments, inputs, results, _, demands = zip(*rows)
    patterns, numbers, bases, _, symbols = zip(*fragments)
    results, bases = tuple(_chain(results)), tuple(_chain(bases))
    if len(bases) != len(results) or len(bases) >= MOST_RESULTS:
        return None
    if targets and not recorder.in_place and not all(map(_can_take, targets, results, itertools.repeat(tape))):
        return None
    used = tuple(dict.fromkeys(_chain(symbols)))
    if used:
        symbols = tuple([tuple(map(used.index, own)) for own in symbols])
    are_kept = tuple(map(operator.is_not, targets or bases, itertools.repeat(None)))
    key = (recorder, site, of_values, are_kept, *patterns, *inputs, *symbols)
    trace, read = _traces[key] or _traces.keep(
        key, _trace(recorder.label, site, zip(patterns, inputs, symbols, _places(of_values, count)), are_kept)
    )
    fragment = Fragment(trace, b"".join(numbers), tuple(itertools.compress(bases, are_kept)), recorder.label, used)
    recipe = Recipe(fragment, None if len(read) == ends[-1][1] else read, results, False, tuple(_chain(demands)))
    return _Joined(recipe, list(_chain(scalars)))


def _shares(stops: Sequence[int], are_common: Sequence[bool], count: int) -> tuple[_Share, ...] | None:
    """None if a list's rows have unequal shares, as in one of both floats and bools."""
    shares = []
    for start, stop, is_common in zip((0, *stops), stops, are_common):
        width, rest = divmod(stop - start, 1 if is_common else count)
        if rest:
            return None
        shares.append(_Share(start, width, is_common))
    return tuple(shares)


def _places(shares: Sequence[_Share], count: int) -> Iterator[tuple[int, ...]]:
    """For each row, where its own lie."""
    series = [
        itertools.repeat(first, count) if is_common else range(first, start + count * width, width)
        for start, width, is_common in shares
        for first in range(start, start + width)
    ]
    return zip(*series) if series else itertools.repeat((), count)


def _can_take(target: LimberTensor | None, result: Form, tape: Tape) -> bool:
    """Whether a result can take the place of all that a tensor's storage holds."""
    if target is None:
        return True
    form, base = forms(target, tape)
    is_like = (form.dtype, form.layout, form.conj, form.neg) == (result.dtype, result.layout, False, False)
    return is_like and access.covers(base, form)


def _trace(
    label: str,
    site: sites.Site,
    rows: Iterable[tuple[Pattern, tuple[int, ...] | None, tuple[int, ...], tuple[int, ...]]],
    are_kept: Sequence[bool],
) -> tuple[Block, tuple[int, ...]]:
    """Also gives which of the call's tensors it reads."""
    rows = list(rows)
    taken = [places if inputs is None else [places[i] for i in inputs] for _, inputs, _, places in rows]
    edges = {place: ~position for position, place in enumerate(sorted(set(_chain(taken))))}
    calls = [
        InnerCall(pattern, tuple(map(edges.__getitem__, places)), symbols, (label, site))
        for (pattern, _, symbols, _), places in zip(rows, taken)
    ]
    outputs = [slot_at(row, i) for row, call in enumerate(calls) for i in range(len(call.pattern.outputs))]
    return Block(calls, list(itertools.compress(outputs, are_kept))), tuple(edges)
