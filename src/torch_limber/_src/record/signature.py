"""Reduces a call's arguments to a signature, under which all that was worked out for it is found again.

Each argument becomes a token:

    form                        a tensor that is the whole of its storage, laid out as that is
    (form, base)                any other tensor
    (list, *tokens)             a list
    (Late, type, band)          a scalar whose value plays no part until the program runs
    (Late, type, formula)       the same, where each replay of a trace works it out
    (type, value)               a float, a bool or a complex number that does
    the argument itself         anything else, with a symbolic number as its expression
"""

from __future__ import annotations

import itertools
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ..graph import Form, Late, Tape, Value
from ..sizes import SYM_TYPES, Expr, Real, SizeNode
from ..sizes.bands import EDGES
from ..sizes.parameters import is_formula, marked
from .dispatch import Handler
from .scopes import number_in
from .tensor import DynamicTensor, LimberTensor, forms, upload

Option: TypeAlias = str | torch.dtype | torch.device | torch.memory_format | torch.layout | None
Token: TypeAlias = "Form | type | complex | Expr | Real | Option | Handler | tuple[Token, ...]"
#: Who handles the call and what else that depends on, and then a token for each argument.
Signature: TypeAlias = tuple[Token, ...]
#: An argument as a rule's hooks see it, with a form for each tensor.
Plain: TypeAlias = "Token | list[Plain]"
Parsed: TypeAlias = "Token | TensorArgument | LateArgument | list[Parsed]"

#: A larger float, or an infinite one, is a band by itself.
_SMALL = 65504.0
_INT64 = range(-1 << 63, 1 << 63)
_FLOAT_BANDS, _INT_BANDS = ([(Late, kind, band) for band in range(len(EDGES) + 1)] for kind in (float, int))
_LISTS, _INT = {list, tuple, torch.Size}, {int}
_ITSELF = {type(None), str, torch.dtype, torch.device, torch.memory_format, torch.layout}
ALWAYS_LATE, NEVER_LATE = itertools.repeat(True), itertools.repeat(False)


class TensorArgument(NamedTuple):
    #: Among the call's tensors.
    position: int
    form: Form
    base: Form


class LateArgument(NamedTuple):
    late: Late
    value: float | Expr | Real


def _token(tensor: LimberTensor, tape: Tape) -> Token:
    form, base = forms(tensor, tape)
    return form if form is base else (form, base)


def scan(
    items: Iterable[Any],
    is_late: Iterable[bool],
    tape: Tape,
    tokens: list[Token],
    values: list[Value],
    late: list[float],
) -> None:
    """Appends each item's token, each tensor's value, and each late scalar."""
    for item, may_be_late in zip(items, is_late):
        kind = type(item)
        if kind is LimberTensor or kind is DynamicTensor:
            value, form, scope = item._storage.value, item._form, item._scope
            if scope is None and form is value.form:
                tokens.append(form)
            elif (scope is None and not value.form.symbolic) or (scope is tape is value.tape and not tape.facts):
                tokens.append(form if form is value.form else (form, value.form))
            else:
                tokens.append(_token(item, tape))
                value = item._storage.value
            values.append(value)
        elif kind in _ITSELF:
            tokens.append(item)
        elif kind is float and may_be_late:
            if -_SMALL < item < _SMALL:
                tokens.append(_FLOAT_BANDS[bisect(EDGES, item)])
            else:
                tokens.append((Late, float, repr(item)))
            late.append(item)
        elif kind is int:
            if may_be_late and item in _INT64:
                tokens.append(_INT_BANDS[bisect(EDGES, item)])
                late.append(item)
            else:
                tokens.append(item)
        elif kind in _LISTS:
            if not may_be_late and _INT.issuperset(map(type, item)):
                tokens.append((list, *item))
            else:
                inner: list[Token] = [list]
                scan(item, ALWAYS_LATE if may_be_late else NEVER_LATE, tape, inner, values, late)
                tokens.append(tuple(inner))
        elif kind is bool or kind is float or kind is complex:
            tokens.append((kind, item) if item else (kind, item, repr(item)))
        elif isinstance(item, LimberTensor):
            tokens.append(_token(item, tape))
            values.append(item._storage.value)
        elif isinstance(item, SYM_TYPES) and isinstance(item.node, SizeNode):
            number = item.node.read() if kind is torch.SymBool else number_in(item.node, tape)
            if may_be_late and is_formula(number):  # late, as its value would be, so that a trace changes no key
                late.append(marked(number))
                tokens.append((Late, type(late[-1]), number))
            else:
                scan([number], [may_be_late], tape, tokens, values, late)
        elif isinstance(item, torch.Tensor):
            if (item.dim() and not tape.uploads_operands) or item.device.type != "cpu":
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"limber:0 and {item.device}! Move it with .to('limber')."
                )
            scan([upload(item)], [False], tape, tokens, values, late)
        elif kind is torch.SymInt and item.node.is_nested_int():
            raise RuntimeError(f"the size of a jagged axis, {item}, cannot be used as a number")
        else:
            tokens.append(item)


def parsed(token: Token, tensors: list[TensorArgument], scalars: Iterator[tuple[int, float]]) -> Parsed:
    """The argument behind a token. Each tensor is appended to `tensors`, and each late scalar taken from `scalars`."""
    match (token, token) if isinstance(token, Form) else token:
        case (Form() as form, Form() as base):
            tensors.append(TensorArgument(len(tensors), form, base))
            return tensors[-1]
        case (head, *items) if head is list:
            return [parsed(item, tensors, scalars) for item in items]
        case (head, type() as kind, known) if head is Late:
            position, value = next(scalars)
            return LateArgument(Late(position, kind), known if isinstance(known, Expr | Real) else value)
        case (_, number, *_):
            return number
    return token


def plain(argument: Parsed) -> Plain:
    if isinstance(argument, list):
        return [plain(item) for item in argument]
    if isinstance(argument, TensorArgument):
        return argument.form
    return argument.value if isinstance(argument, LateArgument) else argument


def plain_arguments(tokens: Sequence[Token]) -> list[Plain]:
    """The arguments behind tokens that hold no late scalar."""
    return [plain(parsed(token, [], iter(()))) for token in tokens]
