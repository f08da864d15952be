"""Broadcasting between sizes that only the device can compare, such as those of two different selections.

Either may turn out to be 1. So each operand is *matched* to a common size, by a gather that repeats a lone element
and otherwise changes nothing. That is done above autograd, which then sums the gradients as it should.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from ...graph import Tape
from ...layout.layout import innermost_first
from ...record.dispatch import Kernel, run
from ...record.naming import device
from ...record.sizes_as_ints import when_dynamic
from ...record.tensor import LimberTensor
from ...runtime import pending
from ...sizes import Expr, Size, equal, node_of, to_torch, unwrapped
from ...torch_internals import operators
from ...torch_internals.symbolic import check
from ...xla import BINDINGS
from ..counting import size_of

Tensor = torch.Tensor
_Shape: TypeAlias = Sequence[int]
#: Functions that broadcast all their tensors, though no elementwise rule has their name.
_OTHERS = (
    *("allclose", "arctan2", "clip", "complex", "cosine_similarity", "dist", "divide", "float_power", "floor_divide"),
    *("greater", "greater_equal", "isclose", "ldexp", "less", "less_equal", "masked_fill", "max", "min", "multiply"),
    *("not_equal", "pairwise_distance", "polar", "rsub", "subtract", "true_divide"),
)
#: These have no other use for the sizes than to warn that they differ.
_LOSSES = (F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss)
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


def _may_be_one(size: int) -> bool:
    """Whether only the device can tell. Of a trace's parameter, a guard does."""
    return isinstance(equal(unwrapped(size), 1), Expr)


def _common_size(given: Collection[int], tape: Tape) -> int:
    """A new symbol, unless one of the sizes cannot be 1. The tape remembers which sizes it stands for."""
    sizes = {unwrapped(size) if (node := node_of(size)) and node.scope is tape else int(size) for size in given}
    sizes = {size for size in sizes if equal(size, 1) != 1}
    if len(sizes) <= 1:
        return to_torch(next(iter(sizes), 1), tape)
    tape.particulars += 1
    parts = frozenset().union(*[tape.memo.get(("parts", size), [size]) for size in sizes])
    faces = [to_torch(size, tape) for size in sorted(parts, key=lambda size: (isinstance(size, Expr), repr(size)))]
    if sure := [size for size in faces if not _may_be_one(size)]:
        return sure[0]
    if ("broadcast", parts) not in tape.memo:
        least, most = (functools.reduce(extreme, faces) for extreme in (torch.sym_min, torch.sym_max))
        count = torch.full((), most * torch.sym_min(least, 1), dtype=torch.int64, device=device())
        size = tape.memo["broadcast", parts] = unwrapped(size_of(count, most, "broadcasting"))
        tape.memo["parts", size] = parts
    return to_torch(tape.memo["broadcast", parts], tape)


def common_shape(*shapes: _Shape) -> list[int]:
    """What some shapes broadcast to, if they do. `matched` checks that."""
    columns = [[shape[dim] for shape in shapes if -dim <= len(shape)] for dim in range(-max(map(len, shapes)), 0)]
    return run(lambda *_: [_common_size(column, pending.current().tape) for column in columns], (), {})


def matched(x: Tensor, shape: _Shape) -> Tensor:
    """`x`, with each size that only the device knows changed to that of `shape`, unless that is -1."""
    for dim in range(-min(x.dim(), len(shape)), 0):
        size, target = x.size(dim), shape[dim]
        if type(unwrapped(target)) is int and (target < 0 or type(unwrapped(size)) is int):
            continue
        if unwrapped(size) not in (1, unwrapped(target)):
            message = f"The size of a tensor must be 1 or match that of the others at dimension {x.dim() + dim}"
            check((size == target) | (size == 1), RuntimeError, message)
            if _may_be_one(size):
                x = _gathered(x, x.dim() + dim, torch.arange(target, device=x.device).clamp(max=size - 1))
    return x


def expanded(x: Tensor, shape: _Shape) -> Tensor:
    return matched(x, shape).expand(shape)


def _gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """It keeps the order in memory, from which that of an elementwise result follows."""
    assert isinstance(x, LimberTensor)
    if x._form.is_contiguous or not x._form.is_dense:
        return x.index_select(dim, index)
    order = innermost_first(x._form.layout)[::-1]
    return x.permute(order).index_select(order.index(dim), index).movedim(tuple(range(x.dim())), tuple(order))


def _is_in_doubt(operands: Sequence[LimberTensor]) -> bool:
    """This is asked at each elementwise call on a dynamic tensor."""
    seen: dict[int, Size] = {}
    for x in operands:
        for dim, size in enumerate(reversed(x._form.sizes)):
            if size != 1 and seen.setdefault(dim, size) != size:
                return True
    return False


def _matching(function: Kernel, is_in_place: bool) -> Kernel:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *[value for name, value in kwargs.items() if name != "out"]) if kwargs else args
        operands = [x for x in given if isinstance(x, LimberTensor)]
        if len(operands) < 2 or (is_in_place and operands[0] is not args[0]) or not _is_in_doubt(operands):
            return NotImplemented
        shape = args[0].shape if is_in_place else common_shape(*[x.shape for x in operands])
        new = {id(x): matched(x, shape) for x in operands}
        return function(*[new.get(id(x), x) for x in args], **{name: new.get(id(x), x) for name, x in kwargs.items()})

    return stand_in


def _elementwise_functions() -> Iterator[tuple[Kernel | None, bool]]:
    """The public functions that broadcast their tensors, and whether each writes to its first."""
    elementwise = [op for op in BINDINGS if torch.Tag.pointwise in op.tags]
    names = {
        operators.base_name(op) for op in elementwise if sum("Tensor" in p.type for p in operators.parameters(op)) > 1
    }
    for name in (*names, *_OTHERS):
        yield from (
            (getattr(home, name.removeprefix("special_"), None), False) for home in (torch, Tensor, torch.special)
        )
        yield getattr(Tensor, f"{name}_", None), True
    for name in (*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge"):
        yield from ((getattr(Tensor, f"__{side}{name}__", None), side == "i") for side in ("", "r", "i"))
    yield from ((loss, False) for loss in _LOSSES)
    yield Tensor.copy_, True


for _function, _is_in_place in _elementwise_functions():
    if _function is not None:
        when_dynamic(_function)(_matching(_function, _is_in_place))


@when_dynamic(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Its results are views, which no gather can give."""
    operands = [x for x in tensors if isinstance(x, LimberTensor)]
    if len(operands) < len(tensors) or _is_in_doubt(operands):
        return NotImplemented
    shape = common_shape(*[x.shape for x in tensors])
    return tuple(x.expand(shape) for x in tensors)


@when_dynamic(torch.masked_scatter, Tensor.masked_scatter)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = common_shape(input.shape, mask.shape)
    return matched(input, shape).masked_scatter(matched(mask, shape), source)


def _with_addend(name: str, product_shape: Callable[[_Shape, _Shape], _Shape]) -> None:
    function = getattr(torch, name)

    @when_dynamic(function, getattr(Tensor, name))
    def stand_in(x: Tensor, a: Tensor, b: Tensor, /, **options: Any) -> Tensor:
        if not all(isinstance(tensor, LimberTensor) and tensor.dim() for tensor in (x, a, b)):
            return NotImplemented
        return function(matched(x, product_shape(a.shape, b.shape)), a, b, **options)


_with_addend("addmm", lambda a, b: (*a[:-1], b[-1]))
_with_addend("baddbmm", lambda a, b: (*a[:-1], b[-1]))
_with_addend("addbmm", lambda a, b: (*a[1:-1], b[-1]))
_with_addend("addmv", lambda a, b: a[:-1])
_with_addend("addr", lambda a, b: (*a, *b))
