"""How a function's results are made again: new tensors over a trace's outputs, views of those or of its arguments."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..graph import Form, Storage, Tape, Value
from ..record.scopes import known
from ..record.tensor import LimberTensor, reform, wrap
from ..sizes import Expr, Real, Size, node_of, to_torch
from ..torch_internals import ambient
from .arguments import OURS, Argument
from .scratch import Scratch
from .script import Known, evaluated


class _Tensor(NamedTuple):
    #: Among the arguments, the fresh tensors and the aliases, one after the other.
    place: int


class Results:
    def __init__(self, tape: Scratch, arguments: Sequence[LimberTensor], results: Sequence[Argument]) -> None:
        found = {id(result): result for result in results if isinstance(result, torch.Tensor)}
        if any(type(result) not in OURS for result in found.values()):
            tape.refuse("it returns a tensor of another device, or of a subclass")
        given = {id(argument) for argument in arguments}
        new: list[LimberTensor] = [result for key, result in found.items() if key not in given]  # type: ignore[misc]
        sharers = collections.Counter(tensor._storage for tensor in (*arguments, *new))
        bases = {id(t): base for t in new if sharers[t._storage] > 1 and (base := ambient.base_of(t)) is not None}
        roots = {id(root): root for root in (bases.get(id(t), t) for t in new) if id(root) not in given}
        owners = {argument._storage: argument for argument in arguments}
        #: The results that have a storage of their own, and the bases of those that share one.
        self.fresh: list[LimberTensor] = []
        aliases: list[tuple[LimberTensor, LimberTensor, bool]] = []
        for root in sorted(roots.values(), key=lambda root: not root.requires_grad):
            if owners.setdefault(root._storage, root) is root:  # type: ignore[arg-type, attr-defined]
                self.fresh.append(root)
            else:
                aliases.append((root, owners[root._storage], False))  # type: ignore[arg-type, attr-defined]
        aliases += [(tensor, bases[id(tensor)], True) for tensor in new if id(tensor) in bases]  # type: ignore[misc]
        ordered = [*arguments, *self.fresh, *(alias for alias, _, _ in aliases)]
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(ordered)))}
        for alias, source, is_view in aliases:
            if not _can_be_made(alias, source, is_view, tape):
                tape.refuse("its results share memory in a way that a view cannot give")
        self._aliases = [(places[id(source)], _form(alias, tape), is_view) for alias, source, is_view in aliases]
        self._forms = tuple([_form(tensor, tape) for tensor in self.fresh])
        self._items = [_Tensor(places[id(r)]) if id(r) in found else _number(r, tape) for r in results]
        self._formulas = {item for item in self._items if isinstance(item, Expr | Real)}
        roots_of = [bases.get(id(result), result) for result in results]
        #: For each fresh tensor, a result that is that tensor or a view of it, and which of the two.
        self._origins = [
            next((place, root is not results[place]) for place, root in enumerate(roots_of) if root is tensor)
            for tensor in self.fresh
        ]

    def fresh_among(self, results: Sequence[Argument]) -> list[torch.Tensor]:
        """The fresh tensors of another call of the function."""
        return [ambient.base_of(results[at]) if is_base else results[at] for at, is_base in self._origins]  # type: ignore[arg-type, misc]

    def wrapped(self, values: Sequence[Value], sizes: Known, tape: Tape) -> list[LimberTensor]:
        """The fresh tensors."""
        return [
            wrap(form, Storage(value), tape if form.symbolic or value.form.symbolic else None)
            for form, value in zip(sizes.forms(self._forms), values)
        ]

    def assembled(self, made: list[LimberTensor], sizes: Known, floats: dict[int, Size], tape: Tape) -> list[Argument]:
        """`made` has the arguments, and then the fresh tensors."""
        for place, general, is_view in self._aliases:
            source, form = made[place], sizes.form(general)
            if is_view:
                shape, strides = ([to_torch(n, tape) for n in numbers] for numbers in (form.sizes, form.layout.strides))
                made.append(source.as_strided(shape, strides, to_torch(form.layout.offset, tape)))  # type: ignore[arg-type]
            else:
                made.append(source.detach())  # type: ignore[arg-type]
                reform(made[-1], form, source, tape if form.symbolic else source._scope)
        found: dict[Any, Any] = {
            formula: to_torch(evaluated(formula, sizes.facts | floats), tape) for formula in self._formulas
        }
        return [made[item.place] if type(item) is _Tensor else found.get(item, item) for item in self._items]


def _form(tensor: LimberTensor, tape: Scratch) -> Form:
    """Strides are worked out in another way for a size of 0 or 1, so a formula must never come to that."""
    form = known(tensor._form, tape)
    if any(tape.parameters.determine(size) and size < 2 for size in form.sizes):
        tape.refuse("a size of one of its results is under 2")
    return form


def _number(result: Argument, tape: Scratch) -> Argument | Expr | Real:
    if node := node_of(result):
        return node.read() if node.pytype is bool or node.scope is None else node.expr
    if not isinstance(result, int | float | str | None):
        tape.refuse(f"it returns a {type(result).__name__}")
    return result


def _can_be_made(alias: LimberTensor, source: LimberTensor, is_view: bool, tape: Scratch) -> bool:
    """Whether `as_strided` or `detach` gives the same tensor, with the same gradient."""
    form, whole = known(alias._form, tape), known(source._form, tape)
    if (form.dtype, form.conj, form.neg) != (whole.dtype, whole.conj, whole.neg):
        return False
    if alias._storage is not source._storage:  # after `set_`, a view still names its old base
        return False
    if not alias.requires_grad:
        return not (is_view and source.requires_grad)
    numbers = (*form.sizes, *whole.sizes, form.layout.offset)
    if not is_view or not whole.is_dense or not all(type(n) is int or tape.parameters.determine(n) for n in numbers):
        return False
    if not ambient.is_ordinary_view(alias):
        return False
    node, end = alias.grad_fn, torch.autograd.graph.get_gradient_edge(source).node
    while node is not None and node is not end and not ambient.is_custom(node):
        node = node.next_functions[0][0]
    return node is end
