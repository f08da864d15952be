"""Fragments for sizes that keep changing.

A fragment's pattern leaves its sizes out, yet each new length would build that pattern again. So when a call comes
back with other sizes, its fragment is built once more, with a *parameter* for each size that changed. Parameters are
symbols, numbered below 0, so what is built holds for all their values. A new length then only needs its numbers.

Which ints follow from which is a guess, and each use checks it. Result forms and errors never come from here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .. import caches, debug, interrupts, tuning
from ..graph import Builder, Form, Fragment, Late
from ..graph.fragment import pack
from ..graph.node import Term
from ..layout import Layout
from ..sizes import Expr, Real, Size, collecting, expr, substitute
from ..sizes.guesses import Relations
from ..sizes.parameters import are_open
from .recipe import Recipe
from .signature import Token

NewBuilder: TypeAlias = Callable[[Sequence[Form], Sequence[type]], Builder]
#: Takes a call's tokens, its results' forms and a kind of builder. Gives the fragment, and which tensors it reads.
Build: TypeAlias = Callable[[Sequence[Token], Sequence[Form], NewBuilder], Recipe]
_ANYWHERE = -1


class _General(Builder):
    """Takes a formula in parameters as it would take an int, and packs a 0 in its place."""

    def __init__(self, formulas: list[Size | float], inputs: Sequence[Form], late: Sequence[type]) -> None:
        self._formulas = formulas
        super().__init__(inputs, late)

    def _term(self, number: Size | float | Real, kind: str) -> Term:
        if isinstance(number, Expr) and max(number.symbols) < 0:
            return self._number(number, kind)
        return super()._term(number, kind)

    def _number(self, number: Size | float, kind: str) -> Term:
        self._formulas.append(number)
        return super()._number(0 if isinstance(number, Expr) else number, kind)


class _Template(NamedTuple):
    """A recipe that lacks its fragment's numbers and forms, and how a call gives them."""

    recipe: Recipe
    #: What the call's ints have to be, and which of them are the parameters.
    ints: tuple[Size, ...]
    parameters: tuple[int, ...]
    formulas: list[Size | float]
    #: For each output, which of the call's forms it is the base of.
    outputs: tuple[int, ...]

    def filled(self, ints: tuple[int, ...], forms: Sequence[Form]) -> Recipe | None:
        values = _values(tuple([ints[place] for place in self.parameters]))
        if tuple(map(values.__getitem__, self.ints)) != ints:
            return None
        pattern, _, _, label, symbols = self.recipe.fragment
        numbers, kinds = [values[n] if isinstance(n, Expr) else n for n in self.formulas], pattern.numbers
        if any(number < 2 for number, kind in zip(numbers, kinds) if kind == "s"):  # such a size is in the pattern
            return None
        bases = tuple([forms[i].base for i in self.outputs])
        return Recipe(Fragment(pattern, pack(kinds, numbers), bases, label, symbols), self.recipe.inputs)


class _Values(dict[Size, int]):
    def __init__(self, parameters: Sequence[int]) -> None:
        self.facts = {~i: value for i, value in enumerate(parameters)}

    def __missing__(self, formula: Size) -> int:
        return self.setdefault(formula, int(substitute(formula, self.facts)))


_values = caches.lru(tuning.FEW_ENTRIES)(_Values)


@caches.lru()
def _known(_outline: Hashable) -> tuple[list[_Template], dict[int, tuple[tuple[int, ...], int]]]:
    """An outline's templates; and for each position on a tape, the ints that were last there and the attempts left."""
    return [], {}


def recipe_for(
    name: Hashable, tokens: tuple[Token, ...], results: tuple[Form, ...], position: int, build: Build
) -> Recipe:
    """What `build` gives, or a recipe that does the same. `name` tells apart all else that `build` depends on."""
    if are_open():  # a trace's parameters would be taken for a template's
        return build(tokens, results, Builder)
    found: list[int] = []
    forms: list[Form] = []
    templates, earlier = _known((name, _outline(tokens, found, forms), _outline(results, found, forms)))
    ints = tuple(found)
    for template in templates:
        if recipe := template.filled(ints, forms):
            if debug.verify:
                _verify(recipe.fragment, build(tokens, results, Builder).fragment)
            return recipe
    recipe = build(tokens, results, Builder)
    # A loop that is unrolled on one tape never comes back to a position, so each new one also counts as `_ANYWHERE`.
    if position not in earlier:
        caches.keep_latest(earlier, position, (ints, tuning.TEMPLATE_ATTEMPTS), tuning.TEMPLATE_POSITIONS)
        position = _ANYWHERE
    before, attempts = earlier.pop(position, (None, tuning.TEMPLATE_ATTEMPTS))
    if before is not None and attempts and tuning.on.templates:
        attempts -= 1
        new = _generalised(tokens, results, forms, *_guess(before, ints), build)
        if new and new.filled(ints, forms) == recipe:
            templates[:] = [new, *templates[: tuning.MOST_TEMPLATES - 1]]
    caches.keep_latest(earlier, position, (ints, attempts), tuning.TEMPLATE_POSITIONS)
    return recipe


def _verify(filled: Fragment, built: Fragment) -> None:
    """Equal forms are two objects once their cache has dropped the first."""
    one, other = ((f.numbers, f.symbols, [(form.dtype, form.layout) for form in f.forms]) for f in (filled, built))
    assert one == other or built.block is not filled.block, f"{built.label} has a wrong template"


def _outline(tokens: Sequence[Token], ints: list[int], forms: list[Form]) -> tuple[Hashable, ...]:
    """Tokens without their ints above 1, which are gathered, and without the bounds of their symbols."""
    outline: list[Hashable] = []
    for token in tokens:
        if type(token) is Form:
            own_outline, own_ints = _outline_of(token)
            outline.append(own_outline)
            ints += own_ints
            forms.append(token)
        elif type(token) is int and token > 1:
            outline.append(int)
            ints.append(token)
        elif type(token) is tuple and token[0] is not Late:
            outline.append(_outline(token, ints, forms))
        else:
            outline.append((Expr, token.name) if type(token) is Expr else token)
    return tuple(outline)


@caches.lru()
def _outline_of(form: Form) -> tuple[Hashable, list[int]]:
    ints: list[int] = []
    layout = _outline((*form.sizes, *form.layout.strides, form.layout.offset), ints, [])
    return (form.dtype, form.conj, form.neg, layout), ints


def _restored(token: Token, ints: Iterator[Size]) -> Token:
    """A token with other ints, and with symbols that have no upper bound."""
    if type(token) is Form:
        return _restored_form(token, ints)
    if type(token) is tuple and token[:1] != (Late,):
        return tuple([_restored(item, ints) for item in token])
    return _restored_size(token, ints) if type(token) is int or type(token) is Expr else token


def _restored_form(form: Form, ints: Iterator[Size]) -> Form:
    *numbers, offset = (_restored_size(n, ints) for n in (*form.sizes, *form.layout.strides, form.layout.offset))
    return form.with_layout(Layout(numbers[: form.ndim], numbers[form.ndim :], offset))


def _restored_size(size: Size, ints: Iterator[Size]) -> Size:
    if isinstance(size, Expr):
        return expr.rewrite(size, lambda atom: expr.symbol(atom.args[0], 0, math.inf) if atom.op == "symbol" else None)
    return next(ints) if size > 1 else size


def _guess(before: Sequence[int], now: Sequence[int]) -> tuple[tuple[Size, ...], tuple[int, ...]]:
    guess = Relations([before, now])
    guess.explain(range(len(now)))
    return tuple(guess.formulas), tuple(guess.places)


def _generalised(
    tokens: Sequence[Token],
    results: Sequence[Form],
    forms: list[Form],
    ints: tuple[Size, ...],
    parameters: tuple[int, ...],
    build: Build,
) -> _Template | None:
    """None if the fragment cannot be built without knowing a parameter."""
    formulas: list[Size | float] = []
    try:
        with collecting() as demands:
            rest = iter(ints)
            tokens, results = [_restored(t, rest) for t in tokens], [_restored_form(form, rest) for form in results]
            general: list[Form] = []
            _outline([*tokens, *results], [], general)
            # The order of a storage's axes is only certain if its strides are products of its sizes.
            if [form.is_dense for form in general] != [form.is_dense for form in forms]:
                return None
            recipe = build(tokens, results, functools.partial(_General, formulas))
            outputs = tuple(map([form.base for form in general].index, recipe.fragment.forms))
    except interrupts.unless_signalled(Exception):  # `Undecided`, or a hook that knows no parameters
        return None
    return None if demands else _Template(recipe, ints, parameters, formulas, outputs)
