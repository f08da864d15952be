"""Elementwise operators, which leave zeros as they are."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...record.dispatch import Kernel
from ...record.recorder import apply
from ...runtime import pending
from ...torch_internals import sparse
from ...torch_internals.sparse import COO
from ...torch_internals.symbolic import check
from ...xla.rules import entries as rules
from ..writes import hand_over
from .entries import Entries, is_table, read_at, with_values
from .table import assign, for_sparse

aten = torch.ops.aten
Number = complex
_UNARY = (
    *("abs", "asin", "asinh", "atan", "atanh", "ceil", "deg2rad", "erf", "erfinv", "expm1", "floor", "frac", "isinf"),
    *("isnan", "isneginf", "isposinf", "log1p", "nan_to_num", "rad2deg", "relu", "round", "sgn", "sign", "signbit"),
    *("sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)


def _linear(function: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A function that may be applied to each of the entries that add up to an element."""
    return with_values(x, function(sparse.parts(x)[-1], *args, **kwargs))


def _unary(function: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _linear(function, x.coalesce() if x.layout == COO else x, *args, **kwargs)


for _name in _UNARY:
    for_sparse(_op := getattr(aten, _name).default)(functools.partial(_unary, _op))
for _op in (aten.neg.default, aten._conj_physical.default):
    for_sparse(_op)(functools.partial(_linear, _op))


def _in_place(function: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Writes to the values that it has, as the CPU does. A view of them may be held."""
    function(sparse.parts(x)[-1], *args, **kwargs)
    return x


def _unary_in_place(function: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.layout == COO and not x.is_coalesced():
        assign(x, x.coalesce())
    return _in_place(function, x, *args, **kwargs)


for _name in filter(functools.partial(hasattr, aten), [f"{name}_" for name in _UNARY]):
    for_sparse(_op := getattr(aten, _name).default)(functools.partial(_unary_in_place, _op))
for_sparse(aten.neg_.default)(functools.partial(_in_place, Tensor.neg_))


def _is_number(x: Tensor | Number) -> bool:
    return not isinstance(x, Tensor) or (x.dim() == 0 and not sparse.is_sparse(x))


@for_sparse(aten.pow.Tensor_Scalar)
def _pow(x: Tensor, exponent: Number) -> Tensor:
    check(exponent != 0, RuntimeError, "pow: cannot raise to zeroth power on sparse tensor; it would make it dense")
    return _unary(torch.pow, x, exponent)


@for_sparse(aten.threshold_backward.default)
def _threshold_backward(grad: Tensor, x: Tensor, threshold: Number) -> Tensor:
    if not (sparse.is_sparse(grad) and sparse.is_sparse(x)):
        return NotImplemented
    own = Entries.of(grad).coalesced()
    return own._replace(values=aten.threshold_backward(own.values, own.found_in(Entries.of(x))[1], threshold)).like(
        grad
    )


@for_sparse(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode)
def _div(x: Tensor, divisor: Tensor | Number, rounding_mode: str | None = None) -> Tensor:
    check(_is_number(divisor), RuntimeError, "Sparse division requires a scalar or zero-dim dense tensor divisor")
    return (_unary if rounding_mode else _linear)(torch.div, x, divisor, rounding_mode=rounding_mode)


@for_sparse(aten.div_.Tensor_mode)
def _div_in_place(x: Tensor, divisor: Tensor | Number, rounding_mode: str | None = None) -> Tensor:
    check(_is_number(divisor), RuntimeError, "Sparse division requires a scalar or zero-dim dense tensor divisor")
    return (_unary_in_place if rounding_mode else _in_place)(Tensor.div_, x, divisor, rounding_mode=rounding_mode)


@for_sparse(aten.mul.Tensor, aten.mul.Scalar)
def _mul(a: Tensor, b: Any) -> Tensor:
    a, b = (a, b) if sparse.is_sparse(a) else (b, a)
    if _is_number(b):
        return _linear(torch.mul, a, b)
    if torch.broadcast_shapes(a.shape, b.shape) != a.shape:
        return NotImplemented
    own = Entries.of(a)
    if not sparse.is_sparse(b):
        return with_values(a, own.values * read_at(b.expand(a.shape), own.indices))
    if (a.shape, a.layout, a.sparse_dim()) != (b.shape, b.layout, b.sparse_dim()):
        return NotImplemented
    other = Entries.of(b)
    if not (own.is_coalesced and other.is_coalesced):  # the CPU keeps all entries of one, and a gradient shows which
        is_fewer = (own.values.shape[0] < other.values.shape[0]) is True  # and no size is read
        own, other = (own, other) if other.is_coalesced or (is_fewer and not own.is_coalesced) else (other, own)
        is_found, values = own.found_in(other)
        products = torch.where(is_found.view(-1, *[1] * (values.dim() - 1)), own.values * values, False)
        return own._replace(values=products).like(a)
    is_found, values = own.found_in(other)
    return own._replace(indices=own.indices[:, is_found], values=(own.values * values)[is_found]).like(a)


def _scaling(function: Kernel, functional: Kernel, x: Tensor, other: Tensor | Number) -> Tensor:
    if sparse.is_sparse(x) and _is_number(other):
        return _in_place(function, x, other)
    result = functional(x, other)
    return result if result is NotImplemented else x.copy_(result if sparse.is_sparse(x) else result.to_dense())


for_sparse(aten.mul_.Tensor, aten.mul_.Scalar)(functools.partial(_scaling, Tensor.mul_, _mul))
for_sparse(aten.div_.Tensor, aten.div_.Scalar)(functools.partial(_scaling, Tensor.div_, _div))


def _terms(a: Tensor, b: Tensor, alpha: Number) -> Entries:
    """What `a + alpha * b` adds to `a`."""
    check(sparse.is_sparse(b), RuntimeError, "add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    check(a.shape == b.shape, RuntimeError, f"add: expected the same sizes, but got {a.shape} and {b.shape}")
    terms, dtype = Entries.of(b), torch.promote_types(a.dtype, b.dtype)
    values = terms.values.to(dtype)
    return terms._replace(values=values if alpha == 1 else (values * alpha).to(dtype))


@for_sparse(aten.add.Tensor)
def _add(a: Tensor, b: Tensor, alpha: Number = 1) -> Tensor:
    if sparse.is_sparse(a) and a.layout != COO and not _is_number(b) and not sparse.is_sparse(b):
        return _add(b * alpha, a)
    terms = _terms(a, b, alpha)
    if not sparse.is_sparse(a):
        return _add_to(a.to(terms.values.dtype, copy=True), b, alpha)
    own = Entries.of(a)
    check((a.layout, own.rank) == (b.layout, terms.rank), RuntimeError, "add: expected the same layout and density")
    both = Entries(torch.cat([own.indices, terms.indices], 1), torch.cat([own.values, terms.values]), own.sizes, False)
    return (both.coalesced() if own.is_coalesced and terms.is_coalesced else both).like(a)


@for_sparse(aten.add_.Tensor)
def _add_to(a: Any, b: Tensor, alpha: Number = 1) -> Tensor:
    """To a dense tensor, in a time that follows the entries."""
    dtype = torch.result_type(a, b)
    check(torch.can_cast(dtype, a.dtype), RuntimeError, f"Can't convert result type {dtype} to output {a.dtype}")
    if sparse.is_sparse(a):
        return a.copy_(_add(a, b, alpha))
    work = pending.current()
    if work.tape.origins and work.tape.is_real and is_table(a._form):
        work.await_sizes(work.tape)
    terms = _terms(a, b, alpha)
    if not terms.rank or a.dtype != dtype:
        return a.add_(terms.dense())
    with pending.lock:
        hand_over(apply(rules.added_at, a, terms.indices, terms.values), a)
    return a


for_sparse(aten.sub.Tensor)(lambda a, b, alpha=1: _add(a, b, -alpha))
for_sparse(aten.sub_.Tensor)(lambda a, b, alpha=1: _add_to(a, b, -alpha))
