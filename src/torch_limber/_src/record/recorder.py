"""Records a call to a rule: one fragment that reads the operands' views, applies the rule and writes the result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import sites
from ..graph import Builder, Form, Fragment, Late, Number, Ref, Storage, Tape, Value, access
from ..layout.shapes import wrap_dim, wrap_dims
from ..runtime import pending
from ..sizes import SYMBOLIC, Demand, collecting
from ..torch_internals import operators
from ..xla import Rule
from ..xla.rule import Kind
from . import overlap, results
from .dispatch import Args, Kwargs, Stale, run
from .signature import recipes, remember, scan
from .templates import fragment_for
from .tensor import wrap

_NUMBER_KINDS = (Kind.SCALAR, Kind.ARRAY, Kind.LENGTH)


class Recipe(NamedTuple):
    fragment: Fragment
    #: Which of the call's tensors the fragment reads, or None for all.
    inputs: tuple[int, ...] | None
    #: None stands for a result that the operator leaves undefined.
    forms: tuple[Form | None, ...]
    is_single: bool
    demands: tuple[Demand, ...]


class _Row(NamedTuple):
    """One of many calls, and its share of all their tensors and scalars."""

    fragment: Fragment
    inputs: slice
    late: slice
    form: Form


class _Operand(NamedTuple):
    position: int
    form: Form
    base: Form


class _Scalar(NamedTuple):
    late: Late
    value: float


class Recorder:
    """The handler for an overload that has a rule, or for a primitive, whose `op` is None."""

    def __init__(self, op: Any, rule: Rule, names: Sequence[str], in_place: Any = None) -> None:
        self.op, self.rule, self.names, self.in_place = op, rule, names, in_place
        self.label = str(in_place or op or rule.name)
        parameters = operators.parameters(op) if op else ()
        self.defaults = rule.defaults | {name: parameter.default for name, parameter in zip(names, parameters)}
        self.keywords = {parameter.name: name for name, parameter in zip(names, parameters)}
        self._late_names = {name for name, kind in rule.kinds.items() if kind in (Kind.SCALAR, Kind.ARRAY)}
        self.is_late = [name in self._late_names for name in names]

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        tape = pending.local.pending.tape
        tokens: list[Any] = [self, torch.get_default_dtype(), ()]
        values: list[Value] = []
        late: list[Any] = []
        scan(args, self.is_late, tape, tokens, values, late)
        if kwargs:
            tokens[2] = names = tuple(map(self.keywords.get, kwargs, kwargs))
            scan(kwargs.values(), map(self._late_names.__contains__, names), tape, tokens, values, late)
        key = tuple(tokens)
        recipe = recipes.get(key) or remember(key, self._recipe(tape, key[3:], key[2], late))
        fragment, inputs, forms, is_single, demands = recipe
        if self.in_place:
            overlap.check_device(args[0])
            if values.count(values[0]) > 1:
                overlap.refuse_partial(args[0], args[1:], tape, self.in_place)
        for demand in demands:
            tape.check(demand)
        made = tape.record(fragment, values if inputs is None else [values[i] for i in inputs], late, sites.here(3))
        if self.in_place:
            tape.write(args[0]._storage, made[0])
            return args[0]
        if is_single:
            return wrap(forms[0], Storage(made[0]), tape if forms[0].symbolic else None)
        storages = map(Storage, made)
        return tuple([form and wrap(form, next(storages), tape if form.symbolic else None) for form in forms])

    def each(self, columns: Sequence[Sequence[Any]], keywords: Sequence[str]) -> list[Any] | None:
        """Records a call for each row of arguments, the last of which are `keywords`, with one look-up for all.

        It records nothing, and returns None, if a row needs more care: for a symbol, say, or a shared storage.
        """
        tape, names = pending.local.pending.tape, tuple(map(self.keywords.get, keywords, keywords))
        is_late = [name in self._late_names for name in (*self.names[: len(columns) - len(names)], *names)]
        tokens: list[Any] = [Recorder.each, self, torch.get_default_dtype(), names, len(columns)]
        values: list[Value] = []
        late: list[Any] = []
        scan(itertools.chain.from_iterable(zip(*columns)), itertools.cycle(is_late), tape, tokens, values, late)
        key = tuple(tokens)
        rows = recipes.get(key)
        if rows is None:
            rows = remember(key, self._rows(tape, columns, names, is_late))
        written = {values[inputs.start] for _, inputs, _, _ in rows} if self.in_place else set()
        if not rows or sum(map(written.__contains__, values)) > len(written):
            return None
        site, record = sites.here(), tape.record
        if self.in_place:
            for target, (fragment, inputs, scalars, _) in zip(columns[0], rows):
                tape.write(target._storage, record(fragment, values[inputs], late[scalars], site)[0])
            return []
        return [wrap(form, Storage(record(part, values[i], late[j], site)[0])) for part, i, j, form in rows]

    def _rows(self, tape: Tape, columns: Sequence[Any], names: tuple[str, ...], is_late: list[bool]) -> list[_Row]:
        """Each row has the key, and so the recipe, that `__call__` would give it."""
        rows: list[_Row] = []
        values: list[Value] = []
        late: list[Any] = []
        for row in zip(*columns):
            tokens, first, first_late = [self, torch.get_default_dtype(), names], len(values), len(late)
            scan(row, is_late, tape, tokens, values, late)
            key = tuple(tokens)
            recipe = recipes.get(key) or remember(key, self._recipe(tape, key[3:], names, late[first_late:]))
            if recipe.demands or recipe.inputs is not None or not recipe.is_single or recipe.forms[0].symbolic:
                return []
            rows.append(_Row(recipe.fragment, slice(first, len(values)), slice(first_late, len(late)), recipe.forms[0]))
        return rows

    def _recipe(self, tape: Tape, tokens: tuple[Any, ...], keywords: tuple[str, ...], late: Sequence[Any]) -> Recipe:
        arguments, plain, operands = self._arguments(tokens, keywords, late)
        facts = tape.facts
        with collecting() as demands:
            found = results.infer(self.rule, self.op, self.in_place, self.names, plain, tape)
            if tape.facts is not facts or not tape.is_open:
                raise Stale
            forms: tuple[Any, ...] = (found,) if isinstance(found, Form) else tuple(found)
            if self.in_place:
                overlap.check_target(self.in_place, arguments[self.names[0]].form, forms[0])
            for operand in operands:
                if operand.form is not operand.base:
                    access.check_inside(operand.base, operand.form)
            name, build = (self, keywords, torch.get_default_dtype()), functools.partial(self._fragment, keywords, late)
            fragment, inputs = fragment_for(name, tokens, tuple(filter(None, forms)), len(tape.calls), build)
        is_all = inputs == tuple(range(len(operands)))
        return Recipe(fragment, None if is_all else inputs, forms, isinstance(found, Form), tuple(demands))

    def _arguments(
        self, tokens: Sequence[Any], keywords: Sequence[str], late: Sequence[Any]
    ) -> tuple[dict[str, Any], dict[str, Any], list[_Operand]]:
        """The arguments by name; the same as the hooks see them; and the tensors among them."""
        operands: list[_Operand] = []
        given, scalars = zip((*self.names[: len(tokens) - len(keywords)], *keywords), tokens), enumerate(late)
        arguments = {name: _parsed(token, operands, scalars) for name, token in given}
        plain = {name: _plain(argument) for name, argument in arguments.items()}
        return self.defaults | arguments, self.defaults | plain, operands

    def _fragment(
        self, keywords: Sequence[str], late: Sequence[Any], tokens: Any, forms: Sequence[Form], kind: type[Builder]
    ) -> tuple[Fragment, tuple[int, ...]]:
        rule = self.rule
        arguments, plain, _ = self._arguments(tokens, keywords, late)
        target = arguments[self.names[0]] if self.in_place else None
        operands = [operand for name in rule.kinds for operand in _operands(arguments[name])]
        if target and target not in operands and not access.covers(target.base, target.form):
            operands.append(target)
        builder = kind([operand.base for operand in operands], list(map(type, late)))
        stored = dict(zip(operands, builder.inputs))
        rank = operands[0].form.ndim if operands else 0
        exact = results.call_hook(rule.exact, plain) if callable(rule.exact) else {}
        needs_an_axis = not rank and any(k is Kind.AXIS and plain[n] is not None for n, k in rule.kinds.items())

        def lowered(name: str, argument: Any) -> Any:
            kind = rule.kinds[name]
            if kind is Kind.AXES:
                return wrap_dims(argument, rank)
            if type(argument) is list:
                return [lowered(name, item) for item in argument]
            if type(argument) is _Operand:
                ref = access.read(builder, stored[argument], argument.base, argument.form)
                sizes = ref.sizes or (1,) * needs_an_axis
                axes = (
                    range(len(sizes)) if rule.exact is True else [a % len(sizes) for a in exact.get(name, ()) if sizes]
                )
                return Ref(ref.place, ref.dtype, sizes, axes)
            if type(argument) is _Scalar:
                return argument.late
            if kind is Kind.AXIS and argument is not None:
                return wrap_dim(argument, rank)
            is_number = isinstance(argument, SYMBOLIC) or (type(argument) is int and kind is Kind.LENGTH)
            return Number(argument) if is_number and kind in _NUMBER_KINDS else argument

        inputs = {name: lowered(name, arguments[name]) for name in rule.kinds}
        if rule.constants:
            inputs |= results.call_hook(rule.constants, plain | {"results": forms})
        refs = builder.nodes(rule.name, [(form.dtype, form.sizes) for form in forms], inputs, rule.exact is True)
        if target:
            new = access.convert(builder, refs[0], target.form.dtype)
            outputs = [access.write(builder, stored.get(target), target.base, target.form, new)]
        else:
            outputs = [_in_fresh_storage(builder, ref, form) for ref, form in zip(refs, forms)]
        return builder.finish(self.label, outputs), tuple(operand.position for operand in operands)


def _in_fresh_storage(builder: Builder, ref: Ref, form: Form) -> tuple[Ref, Form]:
    base = form.base
    if form is base:
        return ref, base
    return access.write(builder, access.full(builder, base.dtype, base.sizes), base, form, ref)


def _parsed(token: Any, operands: list[_Operand], scalars: Iterator[tuple[int, Any]]) -> Any:
    if type(token) is Form:
        token = token, token
    elif type(token) is not tuple:
        return token
    if type(token[0]) is Form:
        operands.append(_Operand(len(operands), *token))
        return operands[-1]
    if token[0] is list:
        return [_parsed(item, operands, scalars) for item in token[1:]]
    if token[0] is Late:
        position, value = next(scalars)
        return _Scalar(Late(position, token[1]), value)
    return token[1]


def _plain(argument: Any) -> Any:
    kind = type(argument)
    if kind is list:
        return [_plain(item) for item in argument]
    return argument.form if kind is _Operand else argument.value if kind is _Scalar else argument


def _operands(argument: Any) -> list[_Operand]:
    return [item for item in (argument if type(argument) is list else [argument]) if type(item) is _Operand]


def plain_arguments(tokens: Sequence[Any]) -> list[Any]:
    """The arguments behind tokens that hold no late scalar, with a form for each tensor."""
    return [_plain(_parsed(token, [], iter(()))) for token in tokens]


_primitives: dict[Rule, Recorder] = {}


def apply(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    """Records a primitive. Keywords that its lowering does not take, such as `dtype`, are for its hooks."""
    recorder = _primitives.get(rule) or _primitives.setdefault(rule, Recorder(None, rule, list(rule.kinds)))
    return run(recorder, args, kwargs)
