"""Softmax, its logarithm, and their gradients."""

import jax.numpy as jnp

from ...graph import Form
from ...layout.shapes import Shape, require_same
from ..dtypes import widened
from ..padded import Padded
from ..rule import Array, Axis, aten, rule


def same_sizes(x: Form) -> Shape:
    return x.sizes


def _gradient_sizes(grad: Form, y: Form) -> Shape:
    require_same(grad.sizes, y.sizes, "the gradient and the output of a softmax must have the same sizes")
    return y.sizes


def _centred(x: Padded, dim: int) -> Array:
    filled = x.astype(widened(x.dtype)).filled(-jnp.inf, along=dim)
    return filled - jnp.max(filled, dim, keepdims=True)


@rule(aten._softmax, sizes=same_sizes, weight=3)
def softmax(x: Padded, dim: Axis) -> Array:
    weights = jnp.exp(_centred(x, dim))
    return weights / jnp.sum(weights, dim, keepdims=True)


@rule(aten._log_softmax, sizes=same_sizes, weight=3)
def log_softmax(x: Padded, dim: Axis) -> Array:
    centred = _centred(x, dim)
    return centred - jnp.log(jnp.sum(jnp.exp(centred), dim, keepdims=True))


@rule(aten._softmax_backward_data, sizes=_gradient_sizes, unused=["input_dtype"], weight=2)
def softmax_backward(grad: Padded, y: Array, dim: Axis) -> Array:
    grad = grad.astype(widened(grad.dtype))
    return y * (grad.array - jnp.sum(grad.where_real(grad.array * y, 0, along=dim), dim, keepdims=True))


@rule(aten._log_softmax_backward_data, sizes=_gradient_sizes, unused=["input_dtype"], weight=2)
def log_softmax_backward(grad: Padded, y: Array, dim: Axis) -> Array:
    dtype = widened(grad.dtype)
    return grad.astype(dtype).array - jnp.exp(y.astype(dtype)) * grad.sums(dim, dtype)
