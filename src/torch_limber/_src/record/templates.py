"""Fragments for sizes that keep changing.

A fragment's pattern leaves its sizes out, yet each new length would build that pattern again. So when a call comes
back with other sizes, its fragment is built once more, with a *parameter* for each size that changed. Parameters are
symbols, numbered below 0, so what is built holds for all their values. A new length then only needs its numbers.

Which ints follow from which is a guess, and each use checks it. Result forms and errors never come from here.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .. import debug
from ..graph import Builder, Form, Fragment, Late
from ..graph.fragment import pack
from ..graph.pattern import Term
from ..layout import Layout
from ..sizes import Expr, Size, collecting, expr, product, substitute

#: Takes a call's tokens, its results' forms and a kind of builder. Gives the fragment, and which tensors it reads.
Build: TypeAlias = Callable[[Any, Any, type[Builder]], tuple[Fragment, tuple[int, ...]]]

MOST_OUTLINES = 1 << 12
#: For each outline, how many templates are kept; and for each call, how many are attempted.
_MOST_TEMPLATES, _MOST_ATTEMPTS = 16, 3


class _Unpacked(Builder):
    """Takes a formula in parameters as it would take an int, and leaves the numbers as they are."""

    def _term(self, number: Any, kind: str) -> Term:
        is_formula = isinstance(number, Expr) and max(number.symbols) < 0
        return self._number(number, kind) if is_formula else super()._term(number, kind)

    def _packed(self) -> Any:
        return tuple(self._numbers)


class _Template(NamedTuple):
    #: What the call's ints have to be, and which of them are the parameters.
    ints: tuple[Size, ...]
    parameters: tuple[int, ...]
    #: Its numbers are not packed, and some are formulas.
    fragment: Fragment
    inputs: tuple[int, ...]
    #: For each output, which of the call's forms it is the base of.
    outputs: tuple[int, ...]

    def filled(self, ints: tuple[int, ...], forms: Sequence[Form]) -> Fragment | None:
        values = _values(tuple([ints[place] for place in self.parameters]))
        if tuple(map(values.__getitem__, self.ints)) != ints:
            return None
        pattern, formulas, _, label, symbols = self.fragment
        numbers, kinds = [values[n] if type(n) is Expr else n for n in formulas], pattern.numbers
        if any(number < 2 for number, kind in zip(numbers, kinds) if kind == "s"):  # such a size is in the pattern
            return None
        return Fragment(pattern, pack(kinds, numbers), tuple([forms[i].base for i in self.outputs]), label, symbols)


class _Values(dict[Size, Size]):
    def __init__(self, parameters: Sequence[int]) -> None:
        self.facts = {~i: value for i, value in enumerate(parameters)}

    def __missing__(self, formula: Size) -> Size:
        return self.setdefault(formula, substitute(formula, self.facts))


_values = functools.lru_cache(maxsize=64)(_Values)


@functools.lru_cache(maxsize=MOST_OUTLINES)
def _known(_outline: Hashable) -> tuple[list[_Template], dict[int, tuple[tuple[int, ...], int]]]:
    """An outline's templates; and for each position on a tape, the ints that were last there and the attempts left."""
    return [], {}


def fragment_for(
    name: Hashable, tokens: tuple[Any, ...], results: tuple[Form, ...], position: int, build: Build
) -> tuple[Fragment, tuple[int, ...]]:
    """What `build` gives, or a fragment that does the same. `name` tells apart all else that `build` depends on."""
    found: list[int] = []
    forms: list[Form] = []
    templates, earlier = _known((name, _outline(tokens, found, forms), _outline(results, found, forms)))
    ints = tuple(found)
    for template in templates:
        if fragment := template.filled(ints, forms):
            if debug.verify:
                built = build(tokens, results, Builder)[0]
                assert built == fragment or built.pattern is not fragment.pattern, f"{built.label} has a wrong template"
            return fragment, template.inputs
    fragment, inputs = build(tokens, results, Builder)
    before, attempts = earlier.get(position, (None, _MOST_ATTEMPTS))
    if before is not None and attempts:
        attempts -= 1
        new = _generalised((tokens, results), forms, *_guess(before, ints), build)
        if new and new.inputs == inputs and new.filled(ints, forms) == fragment:
            templates[:] = [new, *templates[: _MOST_TEMPLATES - 1]]
    earlier[position] = ints, attempts
    return fragment, inputs


def _outline(tokens: Sequence[Any], ints: list[int], forms: list[Form]) -> tuple[Any, ...]:
    """Tokens without their ints above 1, which are gathered, and without the bounds of their symbols."""
    outline: list[Any] = []
    for token in tokens:
        kind = type(token)
        if kind is Form:
            own_outline, own_ints = _outline_of(token)
            outline.append(own_outline)
            ints += own_ints
            forms.append(token)
        elif kind is int and token > 1:
            outline.append(int)
            ints.append(token)
        elif kind is tuple and token[0] is not Late:
            outline.append(_outline(token, ints, forms))
        else:
            outline.append((Expr, token.name) if kind is Expr else token)
    return tuple(outline)


@functools.lru_cache(maxsize=1 << 10)
def _outline_of(form: Form) -> tuple[Hashable, list[int]]:
    ints: list[int] = []
    layout = _outline((*form.sizes, *form.layout.strides, form.layout.offset), ints, [])
    return (form.dtype, form.conj, form.neg, layout), ints


def _restored(token: Any, ints: Iterator[Size]) -> Any:
    """A token with other ints, and with symbols that have no upper bound."""
    kind = type(token)
    if kind is Form:
        *numbers, offset = _restored((*token.sizes, *token.layout.strides, token.layout.offset), ints)
        return token.with_layout(Layout(numbers[: token.ndim], numbers[token.ndim :], offset))
    if kind is tuple and token[:1] != (Late,):
        return tuple([_restored(item, ints) for item in token])
    if kind is Expr:
        return expr.rewrite(token, lambda atom: expr.symbol(atom.args[0], 0, math.inf) if atom.op == "symbol" else None)
    return next(ints) if kind is int and token > 1 else token


def _guess(before: Sequence[int], now: Sequence[int]) -> tuple[tuple[Size, ...], tuple[int, ...]]:
    """Formulas that give both series of ints, and where their parameters are.

    An int that changed is a multiple of a product of smaller lengths, or a length plus a constant, or a new parameter.
    """
    pairs = list(zip(before, now))
    formulas: dict[tuple[int, int], Size] = {(old, new): new for old, new in pairs if old == new}
    lengths: list[tuple[int, int]] = []
    parameters: list[int] = []
    for old, new in sorted(set(pairs) - formulas.keys()):
        choices = (itertools.combinations_with_replacement(lengths[:6], count) for count in (1, 2, 3))
        for factors in itertools.chain.from_iterable(choices):
            was, became = map(math.prod, zip(*factors))
            if old % was == 0 and old // was * became == new:
                formulas[old, new] = old // was * product(formulas[factor] for factor in factors)
                break
        else:
            if near := next((length for length in lengths if old - length[0] == new - length[1]), None):
                formulas[old, new] = formulas[near] + old - near[0]
            else:
                formulas[old, new] = expr.symbol(~len(parameters), 2, math.inf)
                parameters.append(pairs.index((old, new)))
            lengths.append((old, new))
    return tuple(map(formulas.__getitem__, pairs)), tuple(parameters)


def _generalised(
    call: tuple[Any, ...], forms: list[Form], ints: tuple[Size, ...], parameters: tuple[int, ...], build: Build
) -> _Template | None:
    """None if the fragment cannot be built without knowing a parameter."""
    try:
        with collecting() as demands:
            call = _restored(call, iter(ints))
            general: list[Form] = []
            _outline(list(itertools.chain(*call)), [], general)
            # The order of a storage's axes is only certain if its strides are products of its sizes.
            if [form.is_dense for form in general] != [form.is_dense for form in forms]:
                return None
            fragment, inputs = build(call[0], call[1], _Unpacked)
            outputs = tuple(map([form.base for form in general].index, fragment.forms))
    except Exception:  # `Undecided`, or a hook that has met a parameter where no symbol can otherwise be
        return None
    return None if demands else _Template(ints, parameters, fragment, inputs, outputs)
