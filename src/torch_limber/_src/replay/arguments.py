"""A call's arguments, taken apart: what has to stay the same for a trace to hold, and the numbers that need not."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from .. import caches
from ..graph import Form, Tape, Value
from ..graph.paths import memory_order
from ..layout import Layout
from ..record.scopes import number_in
from ..record.tensor import DynamicTensor, LimberTensor, forms
from ..sizes import Expr, Size, node_of, substitute, symbol
from ..sizes.expr import atoms_of
from ..sizes.guesses import Relations
from ..sizes.parameters import bits_of
from ..torch_internals.ambient import Ambient

_Constant: TypeAlias = torch.dtype | torch.device | tuple[float, ...] | str | None
Argument: TypeAlias = torch.Tensor | torch.SymInt | torch.SymFloat | float | _Constant

OURS = {LimberTensor, DynamicTensor}
_CONSTANTS = (type(None), bool, str, torch.dtype, torch.device, torch.memory_format)
#: Every float dtype holds a number of this magnitude, so no operator refuses it.
_SMALL = 65504.0
_FORM, _STORAGE, _SCOPE, _BASE, _COUNTS, _SYMBOLIC, _REQUIRES_GRAD = map(
    operator.attrgetter, ("_form", "_storage", "_scope", "value.form", "value.counts", "symbolic", "requires_grad")
)


class Untraceable(Exception):
    """Why a call has to run the usual way."""


class Signature(NamedTuple):
    """All about a call but the values of its tensors and its floats."""

    ambient: Ambient
    forms: tuple[Form, ...]
    bases: tuple[Form, ...]
    requires_grad: tuple[bool, ...]
    #: For each tensor the first with its storage, and the first that is the same object. Empty if no two share one.
    aliases: tuple[tuple[int, int], ...]
    #: Each argument that is no tensor: its position; and a size, `float`, or a constant's type and the constant.
    others: tuple[tuple[int, Size | type | tuple[type, Argument]], ...]
    #: For each mask whose count is known, as a symbol or as an int: its place among the tensors, and that count.
    counts: tuple[tuple[int, Size], ...]
    #: The number of the tape's next symbol.
    next_symbol: int


class Arguments:
    def __init__(self, args: Sequence[Argument], ambient: Ambient, tape: Tape) -> None:
        self.tensors: list[LimberTensor] = [arg for arg in args if type(arg) in OURS]  # type: ignore[misc]
        tensors, floats, others = self.tensors, list[float](), []
        if len(tensors) < len(args):
            others = [(i, _token(arg, tape, floats)) for i, arg in enumerate(args) if type(arg) not in OURS]
        storages = list(map(_STORAGE, tensors))
        given, bases = tuple(map(_FORM, tensors)), tuple(map(_BASE, storages))
        if any(map(_SCOPE, tensors)) or any(map(_SYMBOLIC, bases)):
            given, bases = zip(*[forms(tensor, tape) for tensor in tensors])
        aliases = tuple(zip(_firsts(storages), _firsts(map(id, tensors)))) if len(set(storages)) < len(tensors) else ()
        grads = tuple(map(_REQUIRES_GRAD, tensors))
        masks = enumerate(storages) if any(map(_COUNTS, storages)) else ()
        counts = [(i, count) for i, storage in masks if (count := mask_count(storage.value, tape)) is not None]
        self.signature = Signature(
            ambient, given, bases, grads, aliases, tuple(others), tuple(counts), len(tape.origins)
        )
        self.floats = bits_of(floats) if floats else ()


def mask_count(mask: Value, tape: Tape) -> Size | None:
    """How many elements a mask is known to keep, in the words of `tape`. One mask must give one size everywhere."""
    count = (mask.counts or {}).get(None)
    if (node := node_of(count)) is None:
        return count
    is_sure = node.home is tape or (node.scope is None and getattr(node.home, "is_settled", True))
    return node.expr if is_sure else None


def _token(arg: Argument, tape: Tape, floats: list[float]) -> Size | type | tuple[type, Argument]:
    node = None if type(arg) is float else node_of(arg)
    number = number_in(node, tape) if node and node.pytype is not bool else arg
    if type(number) is float:
        if not abs(number) < _SMALL:
            return float, repr(number)
        floats.append(number)
        return float
    if type(number) is int or type(number) is Expr:
        return number
    if type(arg) in _CONSTANTS or (type(arg) is tuple and {float}.issuperset(map(type, arg))):
        return type(arg), arg
    if isinstance(arg, torch.Tensor):
        raise Untraceable("it is given a tensor of another device, or of a subclass")
    raise Untraceable(f"it is given a {type(arg).__name__}")


def _firsts(items: Iterable[Hashable]) -> list[int]:
    places: dict[Hashable, int] = {}
    return [places.setdefault(item, place) for place, item in enumerate(items)]


class Outline:
    """A signature as a `key`, which leaves out each int above 1, and its `numbers`.

    Those are the sizes, strides and offset of each tensor's base and form; then the sizes among the other arguments;
    the masks' counts; and last the bound of each of the tape's symbols that occurs, which here are numbered from 0.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        given = list(itertools.chain.from_iterable(zip(signature.bases, signature.forms)))
        sizes = [token for _, token in signature.others if isinstance(token, int | Expr)]
        sizes += [count for _, count in signature.counts]
        symbolic = [n for form in given if form.symbolic for n in _described(form)[1]] + sizes
        atoms = list(dict.fromkeys(atom for n in symbolic for atom in atoms_of(n) if atom.op == "symbol"))
        #: The tape's symbol for each of the trace's.
        self.symbols = [symbol(*atom.args) for atom in atoms]
        renamed = {atom.args[0]: symbol(index, 0, math.inf) for index, atom in enumerate(atoms)}
        described = [_described(form.substituted(renamed) if form.symbolic else form) for form in given]
        rest = [*(substitute(size, renamed) for size in sizes), *(atom.high for atom in atoms)]
        self.numbers: tuple[Size, ...] = (*itertools.chain.from_iterable([numbers for _, numbers in described]), *rest)
        others = [(i, None if isinstance(token, int | Expr) else token) for i, token in signature.others]
        keys, masks = [key for key, _ in described], tuple([place for place, _ in signature.counts])
        self.key = signature.ambient, signature.requires_grad, signature.aliases, *keys, *others, masks, _masked(rest)

    def filled(self, numbers: Sequence[Size]) -> tuple[list[Form], list[Size]]:
        """Each tensor's base and form, one after the other, with other numbers; and the numbers that are left."""
        found, start = [], 0
        for form in itertools.chain.from_iterable(zip(self.signature.bases, self.signature.forms)):
            middle, end = start + form.ndim, start + 2 * form.ndim
            found.append(form.with_layout(Layout(numbers[start:middle], numbers[middle:end], numbers[end])))
            start = end + 1
        return found, list(numbers[start:])


def _masked(numbers: Iterable[Size | float]) -> tuple[Size | float | None, ...]:
    return tuple([None if type(number) is int and number > 1 else number for number in numbers])


@caches.lru()
def _described(form: Form) -> tuple[Hashable, tuple[Size, ...]]:
    numbers = *form.sizes, *form.layout.strides, form.layout.offset
    order = tuple(memory_order(form.layout)) if form.is_dense else None
    return (form.dtype, form.conj, form.neg, order, _masked(numbers)), numbers


class Guess(Relations):
    """For the numbers and the floats of some calls with one outline."""

    def __init__(self, outline: Outline, samples: Sequence[tuple[tuple[Size, ...], tuple[int, ...]]]) -> None:
        super().__init__([numbers for numbers, _ in samples])
        columns = list(zip(*[floats for _, floats in samples]))
        #: For each float, None if it has not changed, and otherwise the first that has always been equal to it.
        self.floats = [first if len(set(columns[first])) > 1 else None for first in _firsts(columns)]
        if self.changed:
            self._generalise(outline.signature)

    @property
    def is_general(self) -> bool:
        return bool(self.places) or any(first is not None for first in self.floats)

    def _generalise(self, signature: Signature) -> None:
        ranks = [form.ndim for pair in zip(signature.bases, signature.forms) for form in pair]
        starts = list(itertools.accumulate([2 * rank + 1 for rank in ranks], initial=0))
        sizes = {start + axis for start, rank in zip(starts, ranks) for axis in range(rank)}
        self.explain([*sizes, *range(starts[-1], len(self.formulas))])
        for base, first, end in zip(signature.bases, starts[::2], starts[2::2]):
            # A storage stays dense only if each stride is the very product of the sizes within it.
            inner = [self.formulas[first + axis] for axis in reversed(memory_order(base.layout))]
            self.explain(set(range(first, end)) - sizes, list(itertools.accumulate(inner, operator.mul))[::-1])
