"""Activation functions and their gradients."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from .elementwise import pointwise
from .rule import Array, Scalar, aten


@pointwise(aten.relu)
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@pointwise(aten.threshold_backward)
def threshold_backward(grad: Array, x: Array, threshold: Scalar) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(y * (1 - y))


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@pointwise(aten.silu)
def silu(x: Array) -> Array:
    return x * lax.logistic(x)


@pointwise(aten.silu_backward)
def silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu(x: Array, approximate: str) -> Array:
    return jax.nn.gelu(x) if approximate == "tanh" else 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@pointwise(aten.gelu)
def gelu(x: Array, approximate: str) -> Array:
    return _gelu(x, approximate)


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    return grad * jax.jvp(lambda x: _gelu(x, approximate), (x,), (jnp.ones_like(x),))[1]


@pointwise(aten.softplus)
def softplus(x: Array, beta: Scalar, threshold: Scalar) -> Array:
    return jnp.where(x * beta > threshold, x, jnp.log1p(jnp.exp(x * beta)) / beta)


@pointwise(aten.softplus_backward)
def softplus_backward(grad: Array, x: Array, beta: Scalar, threshold: Scalar) -> Array:
    return jnp.where(x * beta > threshold, grad, grad * lax.logistic(x * beta))
