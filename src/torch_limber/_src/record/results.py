"""Works out the forms of an operator's results, and refuses the arguments that the CPU would refuse.

The best authority is the CPU's own kernel. Called on a *miniature*, which has the real dtypes and the real order of
strides but no size above 2, it gives the dtype, the memory format and most errors, whatever the real sizes are.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import torch

from .. import caches, interrupts
from ..graph import Form, Tape, dense_form, form_of
from ..layout import Layout
from ..layout.layout import extent, innermost_first, is_empty, simplified
from ..layout.shapes import Shape
from ..sizes import Expr, Real, Size, Undecided, product, to_torch, unwrapped
from ..sizes.bands import REFUSALS, try_out
from ..torch_internals import operators, tensors
from ..torch_internals.operators import Op
from ..xla.rule import Kind, Rule
from .dispatch import Kwargs
from .signature import Plain, Token

_MOST_AT_FULL_SIZE = 1 << 26

Answer = TypeVar("Answer")
#: The form of an operator's one result, or those of several, with None for one that is undefined.
Forms: TypeAlias = Form | Sequence[Form | None]
#: An argument that can be part of a key.
_Hashable: TypeAlias = "Token | _Typed | tuple[_Hashable, ...]"
#: An argument as a kernel takes it.
_Real: TypeAlias = "Plain | torch.Tensor | torch.SymInt | list[_Real]"


@functools.cache
def _wanted(hook: Callable[..., Answer]) -> tuple[str, ...] | None:
    parameters = inspect.signature(hook).parameters.values()
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else tuple(p.name for p in parameters)


def call_hook(hook: Callable[..., Answer], arguments: Kwargs) -> Answer:
    names = _wanted(hook)
    return hook(**(arguments if names is None else {name: arguments[name] for name in names if name in arguments}))


def infer(rule: Rule, op: Op | None, in_place: Op | None, names: Sequence[str], arguments: Kwargs, tape: Tape) -> Forms:
    """`names` are the rule's for the arguments in the schema of `op`."""
    if rule.check:
        call_hook(rule.check, arguments)
    if rule.forms:
        return call_hook(rule.forms, arguments)
    assert op is not None, "a primitive gives its own forms"
    if rule.sizes:
        values, kinds = [*map(arguments.get, names)], [*map(rule.kinds.get, names)]
        try:
            found = from_cpu(op, values, kinds, [rule.sample], in_place)
        except Undecided:
            # The hook may know what a symbol has to be, which saves reading it.
            with interrupts.suppress(RuntimeError, LookupError, ValueError):
                call_hook(rule.sizes, arguments)
            raise
        sizes = call_hook(rule.sizes, arguments)
        if isinstance(found, Form):
            return enlarged(found, tuple(sizes))
        return [form and enlarged(form, tuple(shape)) for form, shape in zip(found, sizes, strict=True)]
    found = from_meta(op, [arguments[name] for name in names], tape)
    if not rule.memory_format:
        return found
    memory_format = call_hook(rule.memory_format, arguments)
    return tensors.tree_map(lambda form: form and _in_format(form, memory_format), found)


def _in_format(form: Form, memory_format: torch.memory_format) -> Form:
    fits = form.ndim == {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format)
    return dense_form(form.dtype, form.sizes, memory_format if fits else torch.contiguous_format)


def _invoke(op: Op, values: Sequence[_Real]) -> torch.Tensor | Sequence[torch.Tensor | None]:
    pairs = list(zip(operators.parameters(op), values))
    return operators.call_on_cpu(
        op, [value for p, value in pairs if not p.is_keyword], {p.name: value for p, value in pairs if p.is_keyword}
    )


def from_meta(op: Op, arguments: Sequence[Plain], tape: Tape) -> Forms:
    """The forms that PyTorch's meta function gives, for arguments in the order of the schema."""

    def meta(argument: Plain) -> _Real:
        if not isinstance(argument, Form):
            return torch.device("meta") if isinstance(argument, torch.device) else to_torch(argument, tape)
        sizes, strides = ([to_torch(n, tape) for n in ns] for ns in (argument.sizes, argument.layout.strides))
        return torch.empty_strided(sizes, strides, dtype=argument.dtype, device="meta")

    def form(result: torch.Tensor | None) -> Form | None:
        if result is None:
            return None
        layout = simplified(Layout(*([unwrapped(n) for n in ns] for ns in (result.shape, result.stride()))))
        return form_of(result.dtype, layout if layout.is_non_overlapping_and_dense() else Layout.dense(layout.sizes))

    with operators.python_dispatcher(), operators.without_dispatch_modes():
        return tensors.tree_map(form, _invoke(op, tensors.tree_map(meta, list(arguments))))


def from_cpu(
    op: Op, arguments: Sequence[Plain], kinds: Sequence[Kind | None], samples: Sequence[int], in_place: Op | None = None
) -> Forms:
    """The forms that the CPU gives in miniature, for arguments in the order of the schema.

    A refusal is confirmed at full size, on tensors full of each of `samples`, which puts the real sizes in its message.
    """
    default_dtype = torch.get_default_dtype()

    def with_scalar(place: int, scalar: float) -> Forms:
        return _on_cpu(op, in_place, (*small[:place], _Typed(scalar), *small[place + 1 :]), samples[0], default_dtype)

    try:
        small = tuple(map(_shrunk, arguments, kinds))
        for place, (argument, kind) in enumerate(zip(arguments, kinds)):
            if isinstance(argument, Expr | Real) and kind in (Kind.SCALAR, Kind.ARRAY):
                try_out(argument, functools.partial(with_scalar, place))
        return _on_cpu(op, in_place, small, samples[0], default_dtype)
    except REFUSALS as error:
        leaves = tensors.tree_leaves(arguments)
        forms = [leaf for leaf in leaves if isinstance(leaf, Form)]
        if isinstance(error, NotImplementedError):  # about a dtype, whatever the sizes
            raise
        if any(form.symbolic for form in forms) or any(isinstance(leaf, Expr | Real) for leaf in leaves):
            raise Undecided from None
        if sum(form.base.numel for form in forms) > _MOST_AT_FULL_SIZE:
            raise
    whole = tuple(map(_hashable, arguments))
    for sample in samples[1:]:
        with contextlib.suppress(*REFUSALS):
            return _on_cpu(op, in_place, whole, sample, default_dtype)
    return _on_cpu(op, in_place, whole, samples[0], default_dtype)


def _shrunk(argument: Plain, kind: Kind | None) -> _Hashable:
    if isinstance(argument, Form):
        return _miniature(argument)
    if isinstance(argument, list):
        return tuple(_shrunk(item, kind) for item in argument)
    if isinstance(argument, Expr | Real):
        argument = 2 if isinstance(argument, Expr) else 2.0
    if kind is Kind.LENGTH and isinstance(argument, int):
        argument = max(min(argument, 2), -2)
    return _hashable(argument)


def _hashable(argument: Plain) -> _Hashable:
    if isinstance(argument, list):
        return tuple(map(_hashable, argument))
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    return _Typed(argument) if isinstance(argument, int | float | complex) else argument


class _Typed:
    """A number that, as part of a key, is not equal to the same number of another type."""

    def __init__(self, number: complex) -> None:
        self.number = number

    def __hash__(self) -> int:
        return hash(self.number)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Typed) and (type(self.number), self.number) == (type(other.number), other.number)


@caches.lru()
def _miniature(form: Form) -> Form:
    """Keeps what kernels look at: which sizes are 0 or 1, the order of the strides, and where they leave gaps."""
    layout = form.layout
    sizes = [size if size in (0, 1) else 2 for size in layout.sizes]
    strides, expected, small = [0] * len(sizes), 1, 1
    for dim in innermost_first(layout):
        if layout.strides[dim] != 0:
            strides[dim] = small if layout.strides[dim] == expected else 2 * small
            if sizes[dim] == 2:
                expected, small = layout.strides[dim] * layout.sizes[dim], 2 * strides[dim]
    return form_of(form.dtype, Layout(sizes, strides))


@caches.lru()
def _on_cpu(
    op: Op, in_place: Op | None, arguments: tuple[_Hashable, ...], sample: int, _default_dtype: torch.dtype
) -> Forms:
    def real(argument: _Hashable) -> _Real:
        if isinstance(argument, Form):
            storage = torch.full([extent(argument.layout)], sample, dtype=argument.dtype, device="cpu")
            return storage.as_strided(argument.layout.sizes, argument.layout.strides)
        if isinstance(argument, tuple):
            return list(map(real, argument))
        return argument.number if isinstance(argument, _Typed) else argument

    with operators.without_dispatch_modes(), tensors.without_torch_function():
        if in_place:
            _invoke(in_place, [*map(real, arguments)])
        found = _invoke(op, [*map(real, arguments)])
        return tensors.tree_map(lambda t: form_of(t.dtype, Layout.of(t)) if torch.is_tensor(t) else None, found)


@caches.lru()
def enlarged(small: Form, sizes: Shape) -> Form:
    """The dense form of the real sizes whose strides stand to each other as the miniature's do."""
    layout = small.layout
    assert len(sizes) == small.ndim, f"sizes {sizes} were given for a result of {small.ndim} dimensions"
    if is_empty(layout) or 0 in sizes or not small.is_dense:
        return dense_form(small.dtype, sizes)
    order = innermost_first(layout)
    strides: list[Size] = [0] * len(sizes)
    for i, dim in enumerate(order):
        strides[dim] = product(sizes[inner] for inner in order[:i])
    return form_of(small.dtype, Layout(sizes, strides))
