"""Activation functions and their gradients."""

import math

import jax.numpy as jnp
from jax import lax

from ...graph import Form, dense_form
from ...layout.shapes import Shape, require_same, wrap_dim
from ...sizes import equal, require
from ..dtypes import cast, widened
from ..padded import Extent, Padded, shifted
from ..pointwise import broadcast_twice, pointwise
from ..rule import Array, Axis, Scalar, aten, rule
from .rearranging import join

_CUBIC = 0.044715


@pointwise(aten.relu, widen=False)
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@pointwise(aten.threshold)
def threshold(x: Array, threshold: Array, value: Array) -> Array:
    return jnp.where(x <= threshold, value, x)


@pointwise(aten.threshold_backward)
def threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@pointwise(aten.leaky_relu)
def leaky_relu(x: Array, negative_slope: Scalar) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@pointwise(aten.leaky_relu_backward, unused=["self_is_result"])
def leaky_relu_backward(grad: Array, x: Array, negative_slope: Scalar) -> Array:
    return jnp.where(x > 0, grad, grad * negative_slope)


@pointwise(aten._prelu_kernel)
def prelu(x: Array, weight: Array) -> Array:
    return jnp.where(x > 0, x, x * weight)


@pointwise(aten._prelu_kernel_backward, sizes=broadcast_twice)
def prelu_backward(grad: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    return jnp.where(x > 0, grad, grad * weight), jnp.where(x > 0, 0, grad * x)


@pointwise(aten.elu)
def elu(x: Array, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Array:
    return jnp.where(x > 0, x * scale, jnp.expm1(x * input_scale) * (alpha * scale))


@pointwise(aten.elu_backward)
def elu_backward(grad: Array, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, x: Array) -> Array:
    slope = x + alpha * scale if is_result else alpha * scale * jnp.exp(x * input_scale)
    return grad * jnp.where(x <= 0, input_scale * slope, scale)


@pointwise(aten.hardtanh_backward)
def hardtanh_backward(grad: Array, x: Array, min_val: Array, max_val: Array) -> Array:
    return jnp.where((x <= min_val) | (x >= max_val), 0, grad)


@pointwise(aten.hardsigmoid)
def hardsigmoid(x: Array) -> Array:
    return jnp.clip(x + 3, 0, 6) / 6


@pointwise(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Array, x: Array) -> Array:
    return jnp.where(abs(x) < 3, grad / 6, 0)


@pointwise(aten.hardswish)
def hardswish(x: Array) -> Array:
    return x * jnp.clip(x + 3, 0, 6) / 6


@pointwise(aten.hardswish_backward)
def hardswish_backward(grad: Array, x: Array) -> Array:
    return jnp.where(x <= -3, 0, jnp.where(x < 3, grad * (x / 3 + 0.5), grad))


@pointwise(aten.hardshrink, widen=False)
def hardshrink(x: Array, lambd: Array) -> Array:
    return jnp.where(abs(x) <= lambd, 0, x)


@pointwise(aten.softshrink)
def softshrink(x: Array, lambd: Scalar) -> Array:
    return x - jnp.clip(x, -lambd, lambd)


@pointwise(aten.hardshrink_backward, aten.softshrink_backward, widen=False)
def shrink_backward(grad: Array, x: Array, lambd: Array) -> Array:
    return jnp.where(abs(x) <= lambd, 0, grad)


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(y * (1 - y))


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@pointwise(aten.log_sigmoid_forward, sizes=broadcast_twice)
def log_sigmoid(x: Array) -> tuple[Array, Array]:
    small = jnp.exp(-abs(x))
    return jnp.minimum(x, 0) - jnp.log1p(small), small


@pointwise(aten.log_sigmoid_backward, unused=["buffer"])
def log_sigmoid_backward(grad: Array, x: Array) -> Array:
    return grad * lax.logistic(-x)


@pointwise(aten.silu)
def silu(x: Array) -> Array:
    return x * lax.logistic(x)


@pointwise(aten.silu_backward.default)
def silu_backward(grad: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return grad * jnp.conj(gate * (1 + x * (1 - gate)))


@pointwise(aten.mish)
def mish(x: Array) -> Array:
    return x * jnp.tanh(jnp.log1p(jnp.exp(x)))


@pointwise(aten.mish_backward.default)
def mish_backward(grad: Array, x: Array) -> Array:
    gate = jnp.tanh(jnp.log1p(jnp.exp(x)))
    return grad * (gate + x * lax.logistic(x) * (1 - gate * gate))


def _gelu_gate(x: Array, approximate: str) -> tuple[Array, Array]:
    """The normal distribution function, or its approximation, and its slope."""
    if approximate != "tanh":
        return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)), jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    scale = math.sqrt(2 / math.pi)
    step = jnp.tanh(scale * (x + _CUBIC * x * x * x))
    return 0.5 + 0.5 * step, 0.5 * scale * (1 - step * step) * (1 + 3 * _CUBIC * x * x)


@pointwise(aten.gelu)
def gelu(x: Array, approximate: str) -> Array:
    return x * _gelu_gate(x, approximate)[0]


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)


def _halved_sizes(x: Form, dim: int) -> Shape:
    dim = wrap_dim(dim, x.ndim)
    require(equal(x.sizes[dim] % 2, 0), f"Halving dimension must be even, but dimension {dim} is size {x.sizes[dim]}")
    return tuple(size // 2 if axis == dim else size for axis, size in enumerate(x.sizes))


def _halves(x: Padded, half: Extent, dim: int) -> tuple[Array, Array]:
    """The values, and their gates."""
    array = cast(x.array, widened(x.dtype))
    values, logits = (shifted(array, start, half.capacities[dim], dim) for start in (0, half.sizes[dim]))
    return values, lax.logistic(logits)


@rule(aten.glu, sizes=_halved_sizes)
def glu(x: Padded, dim: Axis, *, out: Extent) -> Array:
    values, gates = _halves(x, out, dim)
    return values * gates


def _glu_gradient_form(grad: Form, x: Form, dim: int) -> Form:
    require_same(grad.sizes, _halved_sizes(x, dim), "the gradient and the output of glu must have the same sizes")
    return dense_form(x.dtype, x.sizes)


@rule(aten.glu_backward, forms=_glu_gradient_form)
def glu_backward(grad: Padded, x: Padded, dim: Axis) -> Array:
    values, gates = _halves(x, grad, dim)
    return join([grad.like(grad.array * gates), grad.like(grad.array * gates * (1 - gates) * values)], dim)


@pointwise(aten.softplus)
def softplus(x: Array, beta: Scalar, threshold: Scalar) -> Array:
    return jnp.where(x * beta > threshold, x, jnp.log1p(jnp.exp(x * beta)) / cast(beta, x.dtype))


@pointwise(aten.softplus_backward)
def softplus_backward(grad: Array, x: Array, beta: Scalar, threshold: Scalar) -> Array:
    return jnp.where(x * beta > threshold, grad, grad * lax.logistic(x * beta))
