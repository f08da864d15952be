"""The nodes that one operator call adds to the graph, and the builder that makes them.

A fragment is built once and recorded many times. Its *block* goes into a graph's key, and its *numbers* do not.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ..sizes import Expr, Real, Size, Undecided
from ..sizes.expr import Atom
from ..sizes.parameters import by_monomial, is_formula, marked
from .block import Block, Pattern
from .form import Form
from .node import EMPTY, Argument, Computed, Constant, Formula, Node, Operand, Spec, Term, Variable


class Ref(NamedTuple):
    """A value in the fragment being built.

    Its sizes may differ from the value's own in two ways that need no node: axes of size 1 come and go, and an
    axis may be cut short. A prefix of a buffer thus has the same key as the whole of it.
    """

    place: int
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    #: The axes whose sizes must stay in the key.
    exact: Collection[int] = ()

    def sized(self, sizes: Sequence[Size]) -> Ref:
        return Ref(self.place, self.dtype, tuple(sizes))


class Number(NamedTuple):
    """An argument that stays out of the key."""

    value: Size | float | Real
    #: Whether the planner must give it a capacity.
    is_size: bool = False


class Late(NamedTuple):
    """A scalar argument that is not even part of the fragment, and comes with each call."""

    position: int
    kind: type


class Fragment(NamedTuple):
    block: Block
    #: Eight bytes each.
    numbers: bytes
    #: The base form of each output.
    forms: tuple[Form, ...]
    #: For messages: the operator's name, or what a check on sizes has to say.
    label: str
    #: For each of the block's symbols, which of the tape's it is. So every expert of a layer has the same patterns.
    symbols: tuple[int, ...]


def pack(kinds: str, numbers: Sequence[float]) -> bytes:
    return struct.pack(kinds.replace("s", "q"), *numbers)


class Builder:
    """Builds a fragment over inputs of the given base forms."""

    def __init__(self, inputs: Sequence[Form] = (), late: Sequence[type] = ()) -> None:
        self._numbers: list[float] = []
        self._kinds: list[str] = []
        self._nodes: list[Node] = []
        self._symbols: dict[int, int] = {}
        self._late = "".join("d" if kind is float else "q" for kind in late)
        self._inputs = tuple(Spec(form.dtype, self._sizes(form.sizes)) for form in inputs)
        self.inputs = [Ref(place, form.dtype, form.sizes) for place, form in enumerate(inputs)]
        self._refs = list(self.inputs)

    def node(self, rule: str, dtype: torch.dtype, sizes: Sequence[Size], /, **arguments: Any) -> Ref:
        return self.nodes(rule, [(dtype, sizes)], arguments)[0]

    def nodes(
        self,
        rule: str,
        results: Sequence[tuple[torch.dtype, Sequence[Size]]],
        arguments: dict[str, Any],
        exact: bool = False,
    ) -> list[Ref]:
        """Adds a node with any number of results. With `exact`, their sizes stay in the key."""
        named = tuple([(name, self._argument(value)) for name, value in arguments.items()])
        specs = tuple([Spec(dtype, self._sizes(sizes, range(len(sizes) * exact))) for dtype, sizes in results])
        self._nodes.append(Node(rule, named, specs))
        refs = [Ref(len(self._refs) + i, dtype, tuple(sizes)) for i, (dtype, sizes) in enumerate(results)]
        self._refs += refs
        return refs

    def finish(self, label: str, outputs: Sequence[tuple[Ref, Form]] = ()) -> Fragment:
        """Each output comes with the base form of the storage that will hold it."""
        places: list[int] = []
        for ref, _ in outputs:
            if ref.place < len(self.inputs) or ref.place in places or ref.sizes != self._refs[ref.place].sizes:
                ref = self.node("convert", ref.dtype, ref.sizes, x=ref)
            places.append(ref.place)
        pattern = Pattern.of(
            self._inputs, tuple(self._nodes), tuple(places), "".join(self._kinds), self._late, len(self._symbols)
        )
        numbers = pack(pattern.numbers, self._numbers)
        return Fragment(pattern, numbers, tuple(form for _, form in outputs), label, tuple(self._symbols))

    def _argument(self, value: Any) -> Argument:
        kind = type(value)
        if kind is Ref:
            return Operand(value.place, self._sizes(value.sizes, value.exact))
        if kind is Number:
            return Computed(self._term(value.value, "s" if value.is_size else "q"))
        if kind is Late:
            return Computed(Variable("late", value.position))
        if isinstance(value, list | tuple):
            return tuple(map(self._argument, value))
        if kind is Expr or kind is Real:
            raise Undecided(value)
        return Constant(math.nan if isinstance(value, float) and value != value else value, repr(value))

    def _sizes(self, sizes: Sequence[Size], exact: Collection[int] = ()) -> tuple[Term, ...]:
        terms: list[Term] = []
        for size in sizes:
            if size == 1 or (exact and len(terms) in exact):
                terms.append(int(size))
            else:
                terms.append(EMPTY if size == 0 else self._term(size, "s"))
        return tuple(terms)

    def _term(self, number: Size | float | Real, kind: str) -> Term:
        if isinstance(number, Expr) and not is_formula(number):
            addends = [self._monomial(atoms, coefficient, kind) for atoms, coefficient in by_monomial(number)]
            return functools.reduce(lambda a, b: Formula("add", (a, b)), addends)
        if isinstance(number, Real) and is_formula(number):
            return self._number(marked(number), kind)
        if isinstance(number, Real):
            return Formula(number.op, tuple([self._term(arg, kind) for arg in number.args]), is_real=True)
        if kind == "s" and number < 2:  # what the planner gives a capacity is at least 2
            return int(number) if number > -2 else Formula("mul", (-1, self._term(-number, kind)))
        return self._number(marked(number) if isinstance(number, Expr) else number, kind)

    def _number(self, number: Any, kind: str) -> Term:
        self._numbers.append(number)
        self._kinds.append("d" if isinstance(number, float) else kind)
        return Variable("number", len(self._numbers) - 1)

    def _monomial(self, atoms: Sequence[Atom], coefficient: Size, kind: str) -> Term:
        factors = [self._atom(atom, kind) for atom in atoms]
        if coefficient != 1 or not atoms:
            factors.append(self._term(coefficient, kind))
        return functools.reduce(lambda a, b: Formula("mul", (a, b)), factors)

    def _atom(self, atom: Atom, kind: str) -> Term:
        if atom.op == "symbol":
            return Variable("symbol", self._symbols.setdefault(atom.args[0], len(self._symbols)))
        return Formula(atom.op, tuple([self._term(arg, kind) for arg in atom.args]))
