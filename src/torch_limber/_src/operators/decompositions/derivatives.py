"""Reductions and scans whose derivative formulas, in PyTorch's C++, would read a size or a value."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...layout.shapes import wrap_dims
from ...record.dispatch import Function, lazily
from ...record.recorder import apply
from ...record.tensor import DynamicTensor, LimberTensor
from ...replay.calls import composite
from ...torch_internals import autograd, registration
from ...torch_internals.operators import Op
from ...xla.rules import scans

aten = torch.ops.aten
Tensor = torch.Tensor


def differentiated_as(op: Op) -> Callable[[Function], Function]:
    """Has autograd follow a function's own calls in place of `op`, where its first argument is dynamic."""

    def register(function: Function) -> Function:
        usual = autograd.autograd_kernel(op)

        def choose(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_needed = isinstance(x, DynamicTensor) and x.requires_grad and torch.is_grad_enabled() and x.dim()
            return (function if is_needed and not autograd.is_transforming() else usual)(x, *args, **kwargs)

        registration.register_kernel(op, "AutogradPrivateUse1", lambda *args, **kwargs: lazily(choose, args, kwargs))
        return function

    return register


class _Cumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        return x.cumsum(dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].cumsum(ctx.dim)


@differentiated_as(aten.cumsum.default)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _Cumsum.apply(x.to(dtype or x.dtype), dim)


class _Logcumsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        y = x.logcumsumexp(dim)
        ctx.dim = dim
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (grad,), (x, y) = grads, ctx.saved_tensors

        def through(logarithm: Tensor) -> Tensor:
            return ((logarithm - y.conj()).flip(ctx.dim).logcumsumexp(ctx.dim).flip(ctx.dim) + x.conj()).exp()

        if grad.is_complex():
            return through(grad.log()), None
        size, nothing = grad.abs().log(), torch.finfo(grad.dtype).min  # each sign has a logarithm of its own
        return through(size.where(grad > 0, nothing)) - through(size.where(grad < 0, nothing)), None


@differentiated_as(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _Logcumsumexp.apply(x, dim)


@composite(aten.cumprod_backward.default)
def cumprod_backward(grad: Tensor, x: Tensor, dim: int, y: Tensor) -> Tensor:
    if not all(isinstance(tensor, LimberTensor) for tensor in (grad, x, y)):
        return NotImplemented
    if torch.is_grad_enabled() or torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
        return NotImplemented  # it is to be differentiated in turn
    return apply(scans.cumprod_gradient, grad, x, y, dim)


@composite(aten.cummaxmin_backward.default)
def cummaxmin_backward(grad: Tensor, x: Tensor, indices: Tensor, dim: int) -> Tensor:
    return grad.new_zeros(x.shape).scatter_add(dim, indices, grad)


@differentiated_as(aten.prod.dim_int)
def prod_along(x: Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    rows = x.movedim(dim, 0)
    product = torch.cat([rows.new_ones(1, *rows.shape[1:]), rows]).cumprod(0, dtype=dtype)[-1]
    return (product.unsqueeze(dim) if keepdim else product).clone()


@differentiated_as(aten.prod.default)
def prod(x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return prod_along(x.flatten(), 0, dtype=dtype)


def _spread(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    root: bool,
    mean: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    dims = wrap_dims(dim, x.dim())
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    deviations = wide - wide.mean(dims, keepdim=True)
    count = torch.full((), math.prod(x.shape[axis] for axis in dims), dtype=wide.dtype.to_real(), device=x.device)
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    if root:  # the norm has the same gradient at 0 as the standard deviation
        spread = torch.linalg.vector_norm(deviations, 2, dims, keepdim) / freedom.sqrt()
    else:
        spread = (deviations * deviations.conj()).real.sum(dims, keepdim) / freedom
    spread = spread.to(x.dtype.to_real())
    return (spread, x.mean(dims, keepdim)) if mean else spread


differentiated_as(aten.var.correction)(functools.partial(_spread, root=False, mean=False))
differentiated_as(aten.std.correction)(functools.partial(_spread, root=True, mean=False))
differentiated_as(aten.var_mean.correction)(functools.partial(_spread, root=False, mean=True))
differentiated_as(aten.std_mean.correction)(functools.partial(_spread, root=True, mean=True))
