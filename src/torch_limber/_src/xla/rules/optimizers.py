"""One parameter's step of the optimizers, and one gradient's share of what `GradScaler` does.

Each step returns the new parameter, gradient and state, in the order in which it takes them. If `found_inf` is 1,
they are the old ones.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike, DTypeLike

from ...graph import Form, dense_form, form_of
from ...layout.layout import preserved
from ...layout.shapes import require_same
from ..dtypes import cast, widened
from ..padded import Padded
from ..rule import Array, Scalar, rule


def _like_state(state: Sequence[Form]) -> list[Form]:
    for form in state[1:]:
        require_same(
            state[0].sizes, form.sizes, "a fused optimizer's gradient and state must have the parameter's size"
        )
    return [form_of(form.dtype, preserved(form.layout)) for form in state]


def _number(x: ArrayLike, dtype: DTypeLike) -> Array:
    return cast(x, dtype).reshape(())


def _begin(state: Sequence[Array], grad_scale: Array | None, maximize: bool) -> tuple[Array, list[Array]]:
    """The gradient to descend along, and the state in the dtype of the arithmetic, with its gradient unscaled."""
    param, grad, *rest = (cast(x, widened(x.dtype)) for x in state)
    if grad_scale is not None:
        grad = grad / _number(grad_scale, grad.dtype)
    return -grad if maximize else grad, [param, grad, *rest]


def _unless_skipped(found_inf: Array | None, old: Sequence[Array], new: Sequence[Array]) -> list[Array]:
    if found_inf is None:
        return list(new)
    return [jnp.where(found_inf.reshape(()) == 1, before, cast(after, before.dtype)) for before, after in zip(old, new)]


def _adam(state: Sequence[Array], slope: Array, scalars: Sequence[ArrayLike], decay: str | None) -> list[Array]:
    """`scalars` are those of `adam_update`."""
    param, grad, mean, square, *most = state
    rate, correction, share1, beta2, share2, factor, eps = (cast(x, param.dtype) for x in scalars)
    if decay == "decoupled":
        param = param * factor
    elif decay:
        slope = slope + param * factor
    is_near = share1 < 0.5  # as `lerp`, which starts from the nearer end
    mean = jnp.where(is_near, mean, slope) + jnp.where(is_near, share1, share1 - 1) * (slope - mean)
    square = square * beta2 + share2 * slope * slope
    most = [jnp.maximum(x, square) for x in most]
    spread = jnp.sqrt([square, *most][-1]) / correction + eps
    return [param - rate * mean / spread, grad, mean, square, *most]


@rule(forms=_like_state)
def adam_update(
    state: Sequence[Array],
    rate: Scalar,
    correction: Scalar,
    share1: Scalar,
    beta2: Scalar,
    share2: Scalar,
    factor: Scalar,
    eps: Scalar,
    maximize: bool,
    decay: str | None,
) -> list[Array]:
    """For steps that the host counts, and so has put into `rate` and `correction`. A share is 1 less its beta."""
    slope, wide = _begin(state, None, maximize)
    return _adam(wide, slope, (rate, correction, share1, beta2, share2, factor, eps), decay)


@rule(forms=_like_state)
def adam_step(
    state: Sequence[Array],
    step: Array,
    lr: Array,
    beta1: Scalar,
    beta2: Scalar,
    weight_decay: Scalar,
    eps: Scalar,
    grad_scale: Array | None,
    found_inf: Array | None,
    maximize: bool,
    decay: str | None,
) -> list[Array]:
    slope, wide = _begin(state, grad_scale, maximize)
    lr, step = _number(lr, np.float64), _number(step, np.float64)
    factor = 1 - lr * weight_decay if decay == "decoupled" else weight_decay
    scalars = lr / (1 - beta1**step), jnp.sqrt(1 - beta2**step), 1 - beta1, beta2, 1 - beta2, factor, eps
    return _unless_skipped(found_inf, state, _adam(wide, slope, scalars, decay))


@rule(forms=_like_state)
def sgd_step(
    state: Sequence[Array],
    lr: Array,
    momentum: Scalar,
    dampening: Scalar,
    weight_decay: Scalar | None,
    grad_scale: Array | None,
    found_inf: Array | None,
    maximize: bool,
    nesterov: bool,
    is_first_step: bool,
) -> list[Array]:
    slope, (param, grad, *buffers) = _begin(state, grad_scale, maximize)
    if weight_decay is not None:
        slope = slope + param * cast(weight_decay, param.dtype)
    if buffers:
        momentum = cast(momentum, param.dtype)
        buffers = [slope if is_first_step else buffers[0] * momentum + slope * cast(1 - dampening, param.dtype)]
        slope = slope + momentum * buffers[0] if nesterov else buffers[0]
    return _unless_skipped(found_inf, state, [param - slope * _number(lr, param.dtype), grad, *buffers])


@rule(forms=_like_state)
def adagrad_step(
    state: Sequence[Array],
    step: Array,
    lr: Array,
    lr_decay: Scalar,
    weight_decay: Scalar | None,
    eps: Scalar,
    grad_scale: Array | None,
    found_inf: Array | None,
    maximize: bool,
) -> list[Array]:
    slope, (param, grad, total) = _begin(state, grad_scale, maximize)
    if weight_decay is not None:
        slope = slope + param * cast(weight_decay, param.dtype)
    rate = _number(lr, np.float64) / (1 + (_number(step, np.float64) - 1) * lr_decay)
    total = total + slope * slope
    param = param - cast(rate, param.dtype) * slope / (jnp.sqrt(total) + cast(eps, param.dtype))
    return _unless_skipped(found_inf, state, [param, grad, total])


@rule(forms=lambda: dense_form(torch.bool, []), weight=2)
def has_overflowed(grad: Padded) -> Array:
    return ~jnp.isfinite(grad.filled(0)).all()


@rule(forms=_like_state)
def unscaled(state: Sequence[Array], inv_scale: Array) -> list[Array]:
    return [cast(grad, widened(grad.dtype)) * _number(inv_scale, widened(grad.dtype)) for grad in state]
