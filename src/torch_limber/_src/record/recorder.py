"""Records a call to a rule: one fragment that reads the operands' views, applies the rule and writes the result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from .. import caches, sites
from ..graph import Builder, Form, Late, Number, Ref, Storage, Tape, Value, access
from ..graph.tape import Stale
from ..layout.shapes import wrap_dim, wrap_dims
from ..sizes import Expr, Real, collecting
from ..threads import context
from ..torch_internals import operators, settings
from ..torch_internals.operators import Op
from ..xla import Rule
from ..xla.rule import Kind
from . import overlap, results
from .dispatch import Args, Kwargs, run
from .recipe import Recipe, recipes
from .signature import LateArgument, Parsed, Plain, Signature, TensorArgument, Token, parsed, plain, scan
from .templates import NewBuilder, recipe_for
from .tensor import wrap

#: An argument as a fragment's builder takes it.
_Lowered: TypeAlias = "Plain | Ref | Late | Number | list[_Lowered]"

_NUMBER_KINDS = (Kind.SCALAR, Kind.ARRAY, Kind.LENGTH)
_default_dtype = torch.get_default_dtype


class Recorder:
    """The handler for an overload that has a rule, or for a primitive, whose `op` is None."""

    def __init__(self, op: Op | None, rule: Rule, names: Sequence[str], in_place: Op | None = None) -> None:
        self.op, self.rule, self.names, self.in_place = op, rule, names, in_place
        self._precision = rule.precision and settings.PRECISIONS[rule.precision]
        self.label = str(in_place or op or rule.name)
        parameters = operators.parameters(op) if op else ()
        self.defaults = rule.defaults | {name: parameter.default for name, parameter in zip(names, parameters)}
        self.keywords = {parameter.name: name for name, parameter in zip(names, parameters)}
        self.late_names = {name for name, kind in rule.kinds.items() if kind in (Kind.SCALAR, Kind.ARRAY)}
        self.is_late = [name in self.late_names for name in names]
        #: PyTorch leaves out an argument that equals its default. Put back, a float has one key for all of its values.
        self._omitted = [parameter.default for parameter in parameters if not parameter.is_keyword]
        while self._omitted and not (self.is_late[len(self._omitted) - 1] and type(self._omitted[-1]) is float):
            self._omitted.pop()

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        tape = context.pending.tape
        tokens: list[Token] = [self, _default_dtype(), ()]
        values: list[Value] = []
        late: list[float] = []
        keywords: tuple[str, ...] = ()
        if self._omitted and not kwargs:
            args = (*args, *self._omitted[len(args) :])
        if self._precision and (asked := self._precision()) != settings.FULL:
            kwargs = {**kwargs, "precision": asked}
        scan(args, self.is_late, tape, tokens, values, late)
        if kwargs:
            tokens[2] = keywords = tuple(map(self.keywords.get, kwargs, kwargs))
            scan(kwargs.values(), map(self.late_names.__contains__, keywords), tape, tokens, values, late)
        signature = tuple(tokens)
        fragment, inputs, forms, is_single, demands = recipes[signature] or self.work_out(
            signature, keywords, tape, late
        )
        if self.in_place:
            overlap.check_device(args[0])
            if values.count(values[0]) > 1:
                overlap.check_inputs(self.in_place, args, args[0], tape)
        for demand in demands:
            tape.check(demand)
        made = tape.record(fragment, values if inputs is None else [values[i] for i in inputs], late, sites.here(3))
        if self.in_place:
            tape.write(args[0]._storage, made[0])
            return args[0]
        if is_single and (form := forms[0]):
            return wrap(form, Storage(made[0]), tape if form.symbolic else None)
        storages = map(Storage, made)
        return tuple([form and wrap(form, next(storages), tape if form.symbolic else None) for form in forms])

    def work_out(self, signature: Signature, keywords: tuple[str, ...], tape: Tape, late: Sequence[float]) -> Recipe:
        """Makes and keeps the recipe for a signature, which begins with this, the default dtype and `keywords`."""
        head, tokens = signature[:3], signature[3:]
        _, for_hooks, operands = self._arguments(tokens, keywords, late)
        facts = tape.facts
        with collecting() as demands:
            found = results.infer(self.rule, self.op, self.in_place, self.names, for_hooks, tape)
            if tape.facts is not facts or not tape.is_open:
                raise Stale
            forms = (found,) if isinstance(found, Form) else tuple(found)
            if self.in_place and forms[0]:
                overlap.check_target(self.in_place, operands[0].form, forms[0])
            for operand in operands:
                if operand.form is not operand.base:
                    access.check_inside(operand.base, operand.form)
            build = functools.partial(self._build, keywords, late)
            recipe = recipe_for(head, tokens, tuple(filter(None, forms)), len(tape.calls), build)
        recipe = recipe._replace(forms=forms, is_single=isinstance(found, Form), demands=tuple(demands))
        return recipes.keep(signature, recipe)

    def _arguments(
        self, tokens: Sequence[Token], keywords: Sequence[str], late: Sequence[float]
    ) -> tuple[dict[str, Parsed], Kwargs, list[TensorArgument]]:
        """The arguments by name; the same as the hooks see them; and the tensors among them."""
        operands: list[TensorArgument] = []
        given, scalars = zip((*self.names[: len(tokens) - len(keywords)], *keywords), tokens), enumerate(late)
        arguments = {name: parsed(token, operands, scalars) for name, token in given}
        for_hooks = {name: plain(argument) for name, argument in arguments.items()}
        return self.defaults | arguments, self.defaults | for_hooks, operands

    def _build(
        self,
        keywords: Sequence[str],
        late: Sequence[float],
        tokens: Sequence[Token],
        forms: Sequence[Form],
        new_builder: NewBuilder,
    ) -> Recipe:
        """The fragment, and which tensors it reads."""
        rule = self.rule
        arguments, for_hooks, given = self._arguments(tokens, keywords, late)
        target = given[0] if self.in_place else None
        operands = [operand for name in rule.kinds for operand in _tensors(arguments[name])]
        is_pasted = target is not None and not access.covers(target.base, target.form)
        if target and is_pasted and target not in operands:
            operands.append(target)
        builder = new_builder([operand.base for operand in operands], list(map(type, late)))
        stored = dict(zip(operands, builder.inputs))
        rank = operands[0].form.ndim if operands else 0
        exact = results.call_hook(rule.exact, for_hooks) if callable(rule.exact) else {}
        needs_an_axis = not rank and any(k is Kind.AXIS and for_hooks[n] is not None for n, k in rule.kinds.items())

        def lowered(name: str, argument: Parsed) -> _Lowered:
            kind = rule.kinds[name]
            if kind is Kind.AXES:
                return wrap_dims(for_hooks[name], rank)
            if isinstance(argument, list):
                return [lowered(name, item) for item in argument]
            if isinstance(argument, TensorArgument):
                # What is pasted into a window is often cropped to fit, at whichever edges it sticks out.
                ref = access.read(builder, stored[argument], argument.base, argument.form, may_move=is_pasted)
                sizes = ref.sizes or (1,) * needs_an_axis
                axes = (
                    range(len(sizes)) if rule.exact is True else [a % len(sizes) for a in exact.get(name, ()) if sizes]
                )
                return Ref(ref.place, ref.dtype, sizes, axes)
            if isinstance(argument, LateArgument):
                return argument.late
            if kind is Kind.AXIS and isinstance(argument, int):
                return wrap_dim(argument, rank)
            if isinstance(argument, Expr | Real) and kind in _NUMBER_KINDS:
                return Number(argument)
            return Number(argument) if type(argument) is int and kind is Kind.LENGTH else argument

        inputs = {name: lowered(name, arguments[name]) for name in rule.kinds}
        if rule.constants:
            inputs |= results.call_hook(rule.constants, for_hooks | {"results": forms})
        if rule.precision and operands:
            inputs["precision"] = settings.precision_for(operands[0].form.dtype, for_hooks.get("precision"))
        refs = builder.nodes(rule.name, [(form.dtype, form.sizes) for form in forms], inputs, rule.exact is True)
        if target:
            new = access.convert(builder, refs[0], target.form.dtype)
            outputs = [access.write(builder, stored.get(target), target.base, target.form, new)]
        else:
            outputs = [_in_fresh_storage(builder, ref, form) for ref, form in zip(refs, forms)]
        read = tuple([operand.position for operand in operands])
        return Recipe(builder.finish(self.label, outputs), None if read == tuple(range(len(given))) else read)


def _in_fresh_storage(builder: Builder, ref: Ref, form: Form) -> tuple[Ref, Form]:
    base = form.base
    if form is base:
        return ref, base
    return access.write(builder, access.full(builder, base.dtype, base.sizes), base, form, ref)


def _tensors(argument: Parsed) -> list[TensorArgument]:
    items = argument if isinstance(argument, list) else [argument]
    return [item for item in items if isinstance(item, TensorArgument)]


@caches.lru()
def primitive(rule: Rule) -> Recorder:
    return Recorder(None, rule, list(rule.kinds))


def apply(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    """Records a primitive. Keywords that its lowering does not take, such as `dtype`, are for its hooks."""
    return run(primitive(rule), args, kwargs)
