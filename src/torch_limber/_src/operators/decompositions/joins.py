"""`cat` and `stack` of a long list, as calls that each take a few tensors.

As one call, each length and each mix of sizes would be a program, and one whose compile grows faster than the list.
"""

import itertools
import operator
from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from ... import sites, tuning
from ...graph import Form, Storage, Value
from ...record import results
from ...record.dispatch import call, decomposes
from ...record.tensor import LimberTensor, forms, wrap
from ...runtime import pending
from ...torch_internals.operators import Op
from ...xla import BINDINGS

aten = torch.ops.aten
_CAT, _STACK = aten.cat.default, aten.stack.default


def _join(op: Op, tensors: Sequence[Tensor], dim: int) -> Tensor | NotImplementedType:
    if len(tensors) <= tuning.LONGEST_MIXED_LIST or not all(isinstance(x, LimberTensor) for x in tensors):
        return NotImplemented
    tape = pending.current().tape
    given, bases = zip(*[forms(x, tape) for x in tensors])  # type: ignore[arg-type]
    kinds = [(form.sizes, form.layout.strides, base) for form, base in zip(given, bases)]
    if len(tensors) <= tuning.LONGEST_LIST and len(set(kinds)) == 1:
        return NotImplemented
    if any(form.symbolic for form in given):
        return _as_tree(op, tensors, given, dim)
    rule, names = BINDINGS[op]
    form = results.infer(rule, op, None, names, dict(zip(names, (given, dim))), tape)
    assert isinstance(form, Form)
    result, start = wrap(form, Storage(Value(form.base, sites.here()))), 0
    for _, run in itertools.groupby(zip(kinds, tensors, given), operator.itemgetter(0)):
        for part in _parts(op, [x for _, x, own in run if own.numel], dim):
            length = part._form.sizes[dim]  # type: ignore[attr-defined]
            call(aten.copy_.default, call(aten.slice.Tensor, result, dim, start, start := start + length), part)
    return result


def _parts(op: Op, alike: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Full groups are joined, and the rest stay apart, so that no length of a list needs a piece of its own."""
    group = tuning.LONGEST_LIST
    full = len(alike) - len(alike) % group
    rest = [x if op is _CAT else call(aten.unsqueeze.default, x, dim) for x in alike[full:]]
    return [*(call(op, alike[i : i + group], dim) for i in range(0, full, group)), *rest]


def _as_tree(op: Op, tensors: Sequence[Tensor], given: Sequence[Form], dim: int) -> Tensor | NotImplementedType:
    """With an unread size, a part's place in the result could not be proved to lie inside it."""
    has_one_format = len({(form.dtype, form.ndim) for form in given}) == 1 and given[0].ndim + (op is _STACK) < 4
    if len(tensors) <= tuning.LONGEST_LIST or not has_one_format:
        return NotImplemented
    runs = itertools.groupby(zip(tensors, given), lambda pair: pair[1].symbolic)
    parts = []
    for is_symbolic, run in runs:
        members = [x for x, _ in run]
        group = tuning.LONGEST_LIST if is_symbolic else len(members)
        parts += [members[i : i + group] for i in range(0, len(members), group)]
    if len(parts) > len(tensors) // 2:  # the two kinds take turns
        parts = [list(tensors[i : i + tuning.LONGEST_LIST]) for i in range(0, len(tensors), tuning.LONGEST_LIST)]
    return call(_CAT, [call(op, part, dim) for part in parts], dim)


@decomposes(_CAT)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
    return _join(_CAT, tensors, dim)


@decomposes(_STACK)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | NotImplementedType:
    return _join(_STACK, tensors, dim)
