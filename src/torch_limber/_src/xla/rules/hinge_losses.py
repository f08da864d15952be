"""The hinge losses that set a sample's true classes against all of its others."""

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import require_same
from ...sizes import require
from ..checks import ensure, in_range
from ..dtypes import cast
from ..padded import Extent, Padded, take
from ..rule import Array, Scalar, aten, rule
from .losses import NONE, reduced, unreduced


def _check(x: Form, target: Form) -> None:
    require(x.ndim <= 2, f"Expected non-empty vector or matrix with optional 0-dim batch size, but got: {x}")
    require(not x.sizes or x.sizes[-1] > 0, f"Expected at least one class, but got: {x}")
    require(target.dtype == torch.int64, f"expected scalar type Long for the target but found {target.dtype}")
    if x.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"margin losses are not implemented for {x.dtype}")


def _matrix(x: Padded) -> Padded:
    return Padded(jnp.atleast_2d(x.array), (1,) * (2 - x.ndim) + x.sizes)


def _samples(x: Extent) -> Extent:
    return Extent(x.dtype, x.sizes[:1], x.capacities[:1])


def _gradient_form(x: Form) -> Form:
    return dense_form(x.dtype, x.sizes)


def _margin_form(x: Form, target: Form, p: float, weight: Form | None, reduction: int) -> Form:
    _check(x, target)
    require(p in (1, 2), "only p == 1 and p == 2 supported")
    samples, classes = (1,) * (2 - x.ndim) + x.sizes
    require_same(target.sizes or (1,), [samples], f"inconsistent target size, expected {samples} but got {target}")
    if weight:
        require_same(weight.sizes or (1,), [classes], f"inconsistent weight size, expected {classes} but got {weight}")
        require(weight.dtype == x.dtype, f"expected scalar type {x.dtype} for the weight but found {weight.dtype}")
    return dense_form(x.dtype, target.sizes if reduction == NONE else ())


def _shortfalls(x: Padded, target: Padded, margin: Scalar, weight: Array | None) -> tuple[Array, Array, Array]:
    """By how much each class misses the margin, which class is true, and each sample's weight."""
    labels = in_range(target, x.sizes[1], RuntimeError, "target out of range").reshape(-1, 1)
    gaps, is_true = margin - jnp.take_along_axis(x.array, labels, 1, mode="clip") + x.array, x.positions(1) == labels
    weights = cast(1, x.dtype) if weight is None else take(weight.ravel(), labels, 0)
    return x.where_real(jnp.where((gaps > 0) & ~is_true, gaps, 0), 0, along=1), is_true, weights / x.sizes[1]


@rule(aten.multi_margin_loss, forms=_margin_form, weight=2)
def multi_margin_loss(x: Padded, target: Padded, p: int, margin: Scalar, weight: Array | None, reduction: int) -> Array:
    x = _matrix(x)
    gaps, _, weights = _shortfalls(x, target, margin, weight)
    return reduced(jnp.sum(gaps**p * weights, 1), _samples(x), reduction)


@rule(aten.multi_margin_loss_backward, forms=_gradient_form, weight=2)
def multi_margin_loss_backward(
    grad: Array, x: Padded, target: Padded, p: int, margin: Scalar, weight: Array | None, reduction: int
) -> Array:
    x = _matrix(x)
    gaps, is_true, weights = _shortfalls(x, target, margin, weight)
    slopes = (gaps > 0 if p == 1 else 2 * gaps) * weights
    slopes = jnp.where(is_true, -slopes.sum(1, keepdims=True), slopes)
    return slopes * unreduced(grad, _samples(x), reduction).reshape(-1, 1)


def _multilabel_forms(x: Form, target: Form, reduction: int) -> list[Form]:
    _check(x, target)
    require_same(target.sizes or (1,), x.sizes or (1,), f"inconsistent target size: {target} for input of size: {x}")
    return [dense_form(x.dtype, x.sizes[:-1] if reduction == NONE else ()), dense_form(x.dtype, target.sizes)]


def _pair_shortfalls(x: Padded, target: Padded) -> tuple[Array, Array]:
    """For each sample, label and class: how far the class is within the margin, and whether it is the label."""
    labels = target.filled(-1)
    ensure((labels >= -1) & (labels < x.sizes[1]), RuntimeError, "argument #2 'target' is out of range")
    is_listed = (jnp.cumsum(labels < 0, 1) == 0)[..., None]
    is_label = is_listed & (labels[..., None] == x.positions(1))
    gaps = 1 - jnp.take_along_axis(x.array, labels, 1, mode="clip")[..., None] + x.filled(-jnp.inf, along=1)[:, None]
    return jnp.where(is_listed & ~is_label.any(1, keepdims=True) & (gaps > 0), gaps, 0), is_label


@rule(aten.multilabel_margin_loss_forward, forms=_multilabel_forms, weight=16)
def multilabel_margin_loss(x: Padded, target: Padded, reduction: int) -> tuple[Array, Array]:
    x = _matrix(x)
    gaps, is_label = _pair_shortfalls(x, _matrix(target))
    return reduced(gaps.sum((1, 2)) / x.sizes[1], _samples(x), reduction), is_label.any(1)


@rule(aten.multilabel_margin_loss_backward, forms=_gradient_form, unused=["is_target"], weight=16)
def multilabel_margin_loss_backward(grad: Array, x: Padded, target: Padded, reduction: int) -> Array:
    x = _matrix(x)
    gaps, is_label = _pair_shortfalls(x, _matrix(target))
    misses = cast(gaps > 0, x.dtype)
    slopes = jnp.sum(misses - is_label * misses.sum(2, keepdims=True), 1) / x.sizes[1]
    return slopes * unreduced(grad, _samples(x), reduction).reshape(-1, 1)
