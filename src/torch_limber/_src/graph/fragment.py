"""The nodes that one operator call adds to the graph.

A fragment is built once and recorded many times. It comes in two parts: a *pattern*, which goes into a graph's key,
and the *numbers* that the pattern leaves out. In a pattern a number is a *term*:

    3                   itself: a size of 1, or one that a rule needs exactly
    ("empty",)          the size 0
    ("int", i)          the fragment's i-th number; ("float", i) likewise
    ("late", i)         the i-th scalar that came with the call
    ("symbol", i)       the i-th size that the device finds
    ("add", a, b)       an operation from `sizes.intervals`; ("real", "add", a, b) is one from `sizes.reals`
"""

from __future__ import annotations

import functools
import math
import struct
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ..sizes import Expr, Real, Size, Undecided
from ..sizes.expr import Atom
from .form import Form

Term: TypeAlias = Any
EMPTY = ("empty",)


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


class Spec(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[Term, ...]


class Argument(NamedTuple):
    """One of ("operand", place, sizes), ("number", term), ("many", arguments) and ("static", value, its text)."""

    kind: str
    value: Any
    detail: Any = None


class Node(NamedTuple):
    """One application of a rule. Its results take the next free places."""

    rule: str
    arguments: tuple[tuple[str, Argument], ...]
    results: tuple[Spec, ...]


class Structure(NamedTuple):
    inputs: tuple[Spec, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    #: A letter for each number: "s" for a size or a part of one, "q" for another int, "d" for a float.
    numbers: str
    #: Likewise for the scalars that come with each call.
    late: str


class Pattern:
    """An interned `Structure`, so that a key hashes one pointer for each call."""

    __slots__ = ("__weakref__", "structure")

    def __init__(self, structure: Structure) -> None:
        self.structure = structure


_patterns: weakref.WeakValueDictionary[Structure, Pattern] = weakref.WeakValueDictionary()


class Fragment(NamedTuple):
    pattern: Pattern
    #: Eight bytes each.
    numbers: bytes
    #: The base form of each output.
    forms: tuple[Form, ...]
    #: For messages: the operator's name, or what a check on sizes has to say.
    label: str


def pack(kinds: str, numbers: Sequence[float]) -> bytes:
    return struct.pack(kinds.replace("s", "q"), *numbers)


class Builder:
    """Builds a fragment over inputs of the given base forms."""

    def __init__(self, inputs: Sequence[Form] = (), late: Sequence[type] = ()) -> None:
        self._numbers: list[float] = []
        self._kinds: list[str] = []
        self._nodes: list[Node] = []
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
        structure = Structure(self._inputs, tuple(self._nodes), tuple(places), "".join(self._kinds), self._late)
        pattern = _patterns.get(structure) or _patterns.setdefault(structure, Pattern(structure))
        return Fragment(pattern, self._packed(), tuple(form for _, form in outputs), label)

    def _packed(self) -> bytes:
        return pack("".join(self._kinds), self._numbers)

    def _argument(self, value: Any) -> Argument:
        kind = type(value)
        if kind is Ref:
            return Argument("operand", value.place, self._sizes(value.sizes, value.exact))
        if kind is Number:
            return Argument("number", self._term(value.value, "s" if value.is_size else "q"))
        if kind is Late:
            return Argument("number", ("late", value.position))
        if isinstance(value, list | tuple):
            return Argument("many", tuple(map(self._argument, value)))
        if kind is Expr or kind is Real:
            raise Undecided
        # The text tells apart what Python holds equal: 1, 1.0 and True, or 0.0 and -0.0.
        return Argument("static", math.nan if isinstance(value, float) and value != value else value, repr(value))

    def _sizes(self, sizes: Sequence[Size], exact: Collection[int] = ()) -> tuple[Term, ...]:
        terms: list[Term] = []
        for size in sizes:
            if size == 1 or (exact and len(terms) in exact):
                terms.append(int(size))
            else:
                terms.append(EMPTY if size == 0 else self._term(size, "s"))
        return tuple(terms)

    def _term(self, number: Any, kind: str) -> Term:
        if isinstance(number, Expr):
            addends = [self._monomial(atoms, coefficient, kind) for atoms, coefficient in number.terms]
            return functools.reduce(lambda a, b: ("add", a, b), addends)
        if isinstance(number, Real):
            return ("real", number.op, *(self._term(arg, kind) for arg in number.args))
        if kind == "s" and number < 2:  # what the planner gives a capacity is at least 2
            return int(number) if number > -2 else ("mul", -1, self._term(-number, kind))
        return self._number(number, kind)

    def _number(self, number: Any, kind: str) -> Term:
        self._numbers.append(number)
        self._kinds.append("d" if isinstance(number, float) else kind)
        return ("float" if isinstance(number, float) else "int", len(self._numbers) - 1)

    def _monomial(self, atoms: Sequence[Atom], coefficient: int, kind: str) -> Term:
        factors = [
            ("symbol", atom.args[0]) if atom.op == "symbol" else (atom.op, *(self._term(a, kind) for a in atom.args))
            for atom in atoms
        ]
        if coefficient != 1 or not atoms:
            factors.append(self._term(coefficient, kind))
        return functools.reduce(lambda a, b: ("mul", a, b), factors)
