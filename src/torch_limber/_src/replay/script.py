"""The calls on a scratch tape as one fragment, for any values of the parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import sites
from ..graph import Form, Fragment, Tape, Value
from ..graph.block import Block, InnerCall
from ..graph.key import Key
from ..graph.slots import MOST_RESULTS, index_of, position_of, slot_at
from ..graph.tape import sources
from ..record import random_state
from ..runtime import pending
from ..sizes import Expr, Real, Size, reals, substitute, symbol
from ..sizes.expr import lone_atom
from ..sizes.parameters import MARK, marked
from .arguments import Untraceable
from .scratch import SEED, Scratch


class Known(dict[Size, Size]):
    """The values of a recording's parameters and symbols in one call, and so of all that is written in them."""

    def __init__(self, facts: dict[int, Size]) -> None:
        self.facts = facts
        self._forms: dict[Form, Form] = {}
        self._lists: dict[tuple[Form, ...], tuple[Form, ...]] = {}

    def __missing__(self, size: Size) -> Size:
        return self.setdefault(size, substitute(size, self.facts) if isinstance(size, Expr) else size)

    def form(self, form: Form) -> Form:
        if not form.symbolic:
            return form
        return self._forms.get(form) or self._forms.setdefault(form, form.substituted(self.facts))

    def forms(self, forms: tuple[Form, ...]) -> tuple[Form, ...]:
        return self._lists.get(forms) or self._lists.setdefault(forms, tuple(map(self.form, forms)))


class Start(NamedTuple):
    """How far a scratch tape had come."""

    calls: int
    symbols: int
    writes: int
    draws: int
    facts: frozenset[int]

    @classmethod
    def of(cls, tape: Scratch) -> Start:
        return cls(
            len(tape.calls), len(tape.origins), len(tape.writes), random_state.position()[1], frozenset(tape.facts)
        )


class Script:
    """The calls from `start` on. Its inputs are `inputs`, which stand in for a caller's values, and then constants."""

    def __init__(self, tape: Scratch, start: Start, outputs: Sequence[Value]) -> None:
        first = slot_at(start.calls)
        outputs = [tape.made_since(first, value) for value in outputs]
        calls, leaves = tape.calls[start.calls :], list(tape.leaves)
        outside = dict.fromkeys(edge for call in calls for edge in call.edges if edge < first)
        values = {e: leaves[~e] if e < 0 else tape.calls[position_of(e)].outputs[index_of(e)] for e in outside}
        order = sorted(outside, key=lambda edge: values[edge] in tape.constants)
        self.inputs = [values[edge] for edge in order if values[edge] not in tape.constants]
        self._constants = [values[edge] for edge in order[len(self.inputs) :]]
        places = {edge: ~place for place, edge in enumerate(order)}
        if len(outputs) >= MOST_RESULTS:
            tape.refuse("it has too many results")
        edges = tuple([tuple([places.get(edge, edge - first) for edge in call.edges]) for call in calls])
        key, moved = Key.of(calls)._replace(edges=edges).flattened() if calls else (Key((), (), ()), None)
        traced = [InnerCall(*call) for call in zip(*key, sources(calls))]  # type: ignore[arg-type]
        self.block = Block(
            traced, [value.slot - first if moved is None else moved[value.slot - first] for value in outputs]
        )
        self.forms = [value.form for value in outputs]

        self._numbers = np.frombuffer(b"".join([call.fragment.numbers for call in calls]), np.int64)
        marks = self._numbers - MARK
        self._formulas = [(f, np.flatnonzero(marks == mark)) for f, mark in tape.parameters.formulas.items()]
        self._reals = [(formula, at) for formula, at in self._formulas if isinstance(formula, Real) and len(at)]
        self._late = list(itertools.chain.from_iterable([call.late for call in calls]))
        by_mark = {marked(formula): formula for formula in list(tape.parameters.formulas)}
        self._late_formulas = {place: by_mark[n] for place, n in enumerate(self._late) if n in by_mark}
        self._draws = random_state.position()[1] - start.draws
        draws = {random_state.key_of(SEED, start.draws + 1 + draw): draw for draw in range(self._draws)}
        ints = [(place, n) for place, n in enumerate(self._late) if type(n) is int and n not in by_mark]
        keys = [(place, n) for place, n in ints if n >= random_state.LEAST_KEY]
        if any(key not in draws for _, key in keys):
            tape.refuse("it draws from a random state of its own")
        self._keys = [(place, draws[key]) for place, key in keys]

        self._first_count, self._symbols = start.symbols, len(tape.origins)
        self._counts = list(zip(tape.origins, tape.bounds))[start.symbols :]
        self._facts = {index: size for index, size in tape.facts.items() if index >= 0 and index not in start.facts}

    def bind(self, known: Known, next_symbol: int) -> BoundScript:
        """`known` has the parameters and the symbols that came before. Those that the calls find are added to it."""
        for place, (_, bound) in enumerate(self._counts):
            high = math.inf if bound == math.inf else known[bound]  # type: ignore[index]
            known.facts[self._first_count + place] = symbol(next_symbol + place, 0, high)
        atoms = [lone_atom(known.facts[index]) for index in range(self._symbols)]
        symbols = tuple([atom.args[0] if atom else -1 for atom in atoms])  # one that a cut has found is not used
        numbers = self._numbers.copy()
        for formula, at in self._formulas:
            if isinstance(formula, Expr) and len(at):
                numbers[at] = known[formula]
        fragment = Fragment(self.block, numbers.tobytes(), tuple(map(known.form, self.forms)), "a trace", symbols)
        return BoundScript(fragment, known, {symbols[index]: known[size] for index, size in self._facts.items()})

    def play(self, bound: BoundScript, tape: Tape, inputs: list[Value], floats: dict[int, Size]) -> list[Value]:
        """Puts the calls on a tape, or else raises `Untraceable` and changes nothing."""
        fragment, late = bound.fragment, list(self._late)
        facts = bound.known.facts | floats
        if self._reals:
            numbers = np.frombuffer(fragment.numbers, np.float64).copy()
            for formula, at in self._reals:
                numbers[at] = evaluated(formula, facts)  # type: ignore[assignment]
            fragment = fragment._replace(numbers=numbers.tobytes())
        found = {formula: evaluated(formula, facts) for formula in set(self._late_formulas.values())}
        if any(type(number) is int and number.bit_length() > 63 for number in found.values()):
            raise Untraceable("it works out an int of more than 64 bits")
        for place, own in self._late_formulas.items():
            late[place] = found[own]  # type: ignore[assignment]
        keys = [random_state.next_key() for _ in range(self._draws)]
        for place, draw in self._keys:
            late[place] = keys[draw]
        if not self.block.calls:
            return []
        made = tape.record(fragment, inputs + self._constants, late, sites.here())
        tape.origins += [origin for origin, _ in self._counts]
        for index, size in bound.facts.items():
            size = substitute(size, tape.facts)
            if index not in tape.facts and index not in getattr(size, "symbols", ()):
                tape.learn({index: size})
        pending.current().count_block(len(self.block.calls))
        return made


class BoundScript(NamedTuple):
    """A script with the sizes of one call."""

    fragment: Fragment
    known: Known
    #: What its checks establish about the tape's symbols.
    facts: dict[int, Size]


def evaluated(number: Size | float | Real, facts: dict[int, Size]) -> Size | float | Real:
    try:
        return reals.substituted(number, facts)
    except (ArithmeticError, TypeError) as error:  # the function is to raise it itself, or to get its complex number
        raise Untraceable(f"its arithmetic raised {error!r}") from error
