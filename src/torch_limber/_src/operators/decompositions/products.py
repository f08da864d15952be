"""General products of dynamic tensors. PyTorch's own would read the sizes; these take the same steps without."""

import contextlib
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from ...record.dispatch import decomposes
from ...record.sizes_as_ints import when_dynamic
from ...record.tensor import DynamicTensor
from ...replay.calls import composite
from ...sizes import bounds, unwrapped
from ...torch_internals.symbolic import check
from .broadcasting import common_shape, expanded, matched
from .shapes import is_one

aten = torch.ops.aten
Tensor = torch.Tensor
_Label: TypeAlias = str | int


def can_fold(x: Tensor) -> bool:
    """Whether all axes but the last can be viewed as one."""
    return all(unwrapped(x.stride(d) - x.stride(d + 1) * x.size(d + 1)) == 0 for d in range(x.dim() - 2))


@composite(aten.matmul.default)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    is_dynamic = isinstance(a, DynamicTensor) or isinstance(b, DynamicTensor)
    if not is_dynamic or max(a.dim(), b.dim()) < 3 or min(a.dim(), b.dim()) < 1:
        return NotImplemented
    if b.dim() <= 2 and (b.requires_grad or can_fold(a)):
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return aten._unsafe_view(rows.mm(b) if b.dim() == 2 else rows.mv(b), (*a.shape[:-1], *b.shape[1:]))
    if a.dim() <= 2 and a.requires_grad:
        return matmul(b.mT, a) if a.dim() == 1 else matmul(b.mT, a.t()).mT.contiguous()
    left, right = a if a.dim() > 1 else a.unsqueeze(0), b if b.dim() > 1 else b.unsqueeze(1)
    batch = common_shape(left.shape[:-2], right.shape[:-2])
    left, right = (expanded(x, [*batch, -1, -1]).reshape(math.prod(batch), *x.shape[-2:]) for x in (left, right))
    return aten._unsafe_view(left.bmm(right), (*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.dim() > 1)))


@decomposes(aten.addbmm_.default)
def addbmm_(x: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    """Alone among the in-place products, this one grows a tensor that broadcasts."""
    return torch.addbmm(x, a, b, **scales, out=x)


@when_dynamic(torch.tensordot)
def tensordot(
    a: Tensor, b: Tensor, dims: int | Tensor | Sequence[Sequence[int]] = 2, out: Tensor | None = None
) -> Tensor:
    if out is not None or isinstance(dims, Tensor):
        return NotImplemented
    torch.tensordot(_speck(a), _speck(b), dims)
    ours, theirs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    ours, theirs = [d % a.dim() for d in ours], [d % b.dim() for d in theirs]
    for i, j in zip(ours, theirs):
        [size] = common_shape([a.size(i)], [b.size(j)])
        a, b = (matched(x, [size, *[-1] * (x.dim() - dim - 1)]) for x, dim in ((a, i), (b, j)))
        if is_one(a.size(i)) != is_one(b.size(j)) or b.size(j) != a.size(i):
            is_lone = (a.size(i) == 1) | (b.size(j) == 1)
            check(is_lone, RuntimeError, f"contracted dimensions {i} and {j} need to match")
            a, b = a.sum(i, keepdim=True, dtype=a.dtype), b.sum(j, keepdim=True, dtype=b.dtype)
    rows, columns = [d for d in range(a.dim()) if d not in ours], [d for d in range(b.dim()) if d not in theirs]
    product = _grouped(a, rows, ours).mm(_grouped(b, theirs, columns))
    return product.reshape([*map(a.size, rows), *map(b.size, columns)])


@when_dynamic(torch.inner, Tensor.inner)
def inner(a: Tensor, other: Tensor) -> Tensor:
    if not (a.dim() and other.dim()):
        return NotImplemented
    check(a.size(-1) == other.size(-1), RuntimeError, "inner() the last dimension must match on both input tensors")
    return tensordot(a, other, ([-1], [-1]))


@when_dynamic(torch.kron, Tensor.kron)
def kron(a: Tensor, other: Tensor) -> Tensor:
    rank = max(a.dim(), other.dim())
    pairs = list(zip(*([1] * (rank - x.dim()) + list(x.shape) for x in (a, other))))
    blocks = aten._unsafe_view(a, [size for m, _ in pairs for size in (m, 1)])
    cells = aten._unsafe_view(other, [size for _, n in pairs for size in (1, n)])
    return (blocks * cells).reshape([m * n for m, n in pairs])


@when_dynamic(torch.linalg.multi_dot)
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    if not 2 <= len(tensors) < len(string.ascii_letters) or any(x.dim() != 2 for x in tensors):
        return NotImplemented
    for a, b in itertools.pairwise(tensors):
        check(a.size(1) == b.size(0), RuntimeError, "multi_dot(): the tensors cannot be multiplied")
    letters = string.ascii_letters[: len(tensors) + 1]
    product = einsum(f"{','.join(map(''.join, itertools.pairwise(letters)))}->{letters[0]}{letters[-1]}", *tensors)
    return product if product is NotImplemented else product.contiguous()


def _speck(x: Tensor) -> Tensor:
    """A stand-in on which the CPU can refuse bad dtypes, ranks and dimensions."""
    return torch.ones([1] * x.dim(), dtype=x.dtype, device="cpu")


def _grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """One dimension for each group of dimensions."""
    return x.permute([d for group in groups for d in group]).reshape([math.prod(map(x.size, g)) for g in groups])


def _labels(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each operand and of the result. An ellipsis stands for ints, counted from its end."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = inputs.split(",")
    widths = [x.dim() - len(term) + 1 if "." in term else 0 for term, x in zip(terms, operands)]
    if not arrow:
        output = "." + "".join(sorted(letter for letter in string.ascii_letters if inputs.count(letter) == 1))

    def spelt(term: str, width: int) -> list[_Label]:
        return [label for letter in term for label in (range(-width, 0) if letter == "." else [letter])]

    return list(map(spelt, terms, widths)), spelt(output, max(widths))


def _aligned(x: Tensor, labels: list[_Label], order: list[_Label]) -> Tensor:
    """`x` with one dimension for each label of `order`. A repeated label takes the diagonal."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        i, j = [d for d, label in enumerate(labels) if label == repeated[0]][:2]
        check(x.size(i) == x.size(j), RuntimeError, f"einsum(): subscript {repeated[0]} is repeated with another size")
        x, labels = x.diagonal(0, i, j), [*(label for d, label in enumerate(labels) if d not in (i, j)), repeated[0]]
    x = x.permute([labels.index(label) for label in order if label in labels])
    for dim, label in enumerate(order):
        x = x if label in labels else x.unsqueeze(dim)
    return x


def _sum_of_products(a: Tensor, b: Tensor, summed: list[int]) -> Tensor:
    """The summed dimensions stay, with size 1."""
    shape = common_shape(a.shape, b.shape)
    a, b = matched(a, shape), matched(b, shape)
    in_a, in_b = ({d for d in range(x.dim()) if not is_one(x.size(d))} for x in (a, b))
    for dim in summed:
        a = a.sum(dim, keepdim=True, dtype=a.dtype) if dim in in_a - in_b else a
        b = b.sum(dim, keepdim=True, dtype=b.dtype) if dim in in_b - in_a else b
    if not in_a.intersection(in_b, summed):
        return a * b
    rest = [d for d in range(a.dim()) if d not in summed]
    batch, rows = [d for d in rest if d in in_a & in_b], [d for d in rest if d in in_a - in_b]
    columns = [d for d in rest if d not in in_a]
    if rows and columns and columns[-1] < rows[0]:
        a, b, rows, columns = b, a, columns, rows
    product = _grouped(a, batch, rows, summed + columns).bmm(_grouped(b, batch, summed + rows, columns))
    order = batch + rows + summed + columns
    product = product.view([*map(a.size, batch + rows), *[1] * len(summed), *map(b.size, columns)])
    return product.permute([order.index(d) for d in range(a.dim())])


def _path(equation: str, operands: Sequence[Tensor]) -> Sequence[Sequence[int]]:
    """Which two operands to contract at each step. Only speed depends on it, so a bound may stand in for a size."""
    planner = torch.backends.opt_einsum
    if len(operands) > 2 and planner.enabled and planner.is_available():
        shapes = [[bounds(size)[1] or 1024 for size in x.shape] for x in operands]
        with contextlib.suppress(ValueError):  # sizes that are equal may have different bounds
            path = planner.get_opt_einsum().contract_path(equation, *shapes, shapes=True, optimize=planner.strategy)[0]
            if all(len(step) == 2 for step in path):
                return path
    return [(0, 1), *((0, left - 1) for left in range(len(operands) - 1, 1, -1))][: len(operands) - 1]


@when_dynamic(torch.einsum)
def einsum(equation: str, *operands: Any) -> Tensor:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len({x.dtype for x in operands}) > 1:
        return NotImplemented
    torch.einsum(equation, *map(_speck, operands))
    inputs, output = _labels(equation, operands)
    order = list(dict.fromkeys(label for labels in (output, *inputs) for label in labels))
    pending = [_aligned(x, labels, order) for x, labels in zip(operands, inputs)]
    summed = range(len(output), len(order))
    for step in _path(equation, operands):
        b, a = (pending.pop(i) for i in sorted(step, reverse=True))
        pending.append(_sum_of_products(a, b, [d for d in summed if all(is_one(x.size(d)) for x in pending)]))
    if len(operands) == 1 and summed:
        return pending[0].sum(list(summed))
    return pending[0].view(pending[0].shape[: len(output)]) if summed else pending[0]


@when_dynamic(torch.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    torch.bilinear(_speck(a), _speck(b), _speck(weight), None if bias is None else _speck(bias))
    sizes = (*a.shape, b.size(-1), *(() if bias is None else bias.shape))
    for have, want in zip(sizes, (*b.shape[:-1], *weight.shape[1:], weight.size(0))):
        check(have == want, RuntimeError, "bilinear(): the sizes of the inputs, the weight and the bias do not match")
    product = einsum("...i,oij,...j->...o", a, weight, b).contiguous()
    return product if bias is None else product + bias
