"""Losses and their gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ...graph import Form
from ...layout.shapes import Shape, broadcast, require_same
from ...sizes import require
from ..checks import ensure
from ..dtypes import cast, widened
from ..padded import Extent, Padded, Summed, index_dtype, take
from ..pointwise import Promotable
from ..rule import Array, Scalar, aten, rule

NONE, MEAN, SUM = range(3)


def _over(*operands: Padded) -> Extent:
    """The extent that the operands broadcast to."""
    rank = max(x.ndim for x in operands)
    axes = [
        [(x.sizes[a], x.capacities[a]) for x in operands if a >= -x.ndim and not x.is_one(a)] for a in range(-rank, 0)
    ]
    pairs = [found[0] if found else (1, 1) for found in axes]
    return Extent(operands[0].dtype, tuple(size for size, _ in pairs), tuple(capacity for _, capacity in pairs))


def reduced(losses: Array, over: Extent, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    total = jnp.sum(over.where_real(losses, 0))
    return total / cast(over.count(), total.dtype) if reduction == MEAN else total


def unreduced(grad: Array, over: Extent, reduction: int) -> Array:
    grad = cast(grad, widened(grad.dtype))
    return grad / cast(over.count(), grad.dtype) if reduction == MEAN else grad


def _wide(out: Extent, *operands: Padded) -> list[Array]:
    return [cast(x.array, widened(out.dtype)) for x in operands]


def _gradient_sizes(**arguments: Promotable | None) -> Shape:
    return broadcast(*(x.sizes for x in arguments.values() if isinstance(x, Form)))


def _loss_sizes(**arguments: Promotable | None) -> Shape:
    sizes = _gradient_sizes(**arguments)
    return sizes if arguments["reduction"] == NONE else ()


def _of_difference(name: str, loss: Callable[..., Array], slope: Callable[..., Array]) -> None:
    """A loss that depends on `x - target`, and perhaps on the width of a quadratic part."""

    @rule(getattr(aten, name), sizes=_loss_sizes)
    def forward(x: Padded, target: Padded, reduction: int, width: Scalar, *, out: Extent) -> Array:
        return reduced(loss(jnp.subtract(*_wide(out, x, target)), width), _over(x, target), reduction)

    @rule(getattr(aten, f"{name}_backward"), sizes=_gradient_sizes)
    def backward(grad: Array, x: Padded, target: Padded, reduction: int, width: Scalar, *, out: Extent) -> Array:
        return unreduced(grad, x, reduction) * slope(jnp.subtract(*_wide(out, x, target)), width)


_of_difference("mse_loss", lambda d, _: d * d, lambda d, _: 2 * d)
_of_difference(
    "smooth_l1_loss",
    lambda d, beta: jnp.where(abs(d) < beta, 0.5 * d * d / beta, abs(d) - 0.5 * beta),
    lambda d, beta: jnp.where(d <= -beta, -1, jnp.where(d >= beta, 1, d / beta)),
)
_of_difference(
    "huber_loss",
    lambda d, delta: jnp.where(abs(d) < delta, 0.5 * d * d, delta * (abs(d) - 0.5 * delta)),
    lambda d, delta: jnp.clip(d, -delta, delta),
)


def _logits_sizes(x: Form, target: Form, weight: Form | None, pos_weight: Form | None, reduction: int) -> Shape:
    sizes = broadcast(*(given.sizes for given in (x, target, weight, pos_weight) if given))
    require_same(
        sizes, target.sizes, f"output with shape {list(target.sizes)} doesn't match the broadcast shape {sizes}"
    )
    return sizes if reduction == NONE else ()


@rule(aten.binary_cross_entropy_with_logits, sizes=_logits_sizes, weight=2)
def binary_cross_entropy_with_logits(
    x: Padded, target: Padded, weight: Array | None, pos_weight: Array | None, reduction: int, *, out: Extent
) -> Array:
    logits, truth = _wide(out, x, target)
    log_p = jax.nn.log_sigmoid(logits)
    losses = (1 - truth) * logits - (log_p if pos_weight is None else log_p * ((pos_weight - 1) * truth + 1))
    return reduced(losses if weight is None else losses * weight, target, reduction)


def _class_axis(x: Form | Extent) -> int:
    return min(x.ndim - 1, 1)


def _check_labels(x: Form, target: Form, weight: Form | None) -> None:
    require(x.ndim > 0, "input tensor should be 1D or 2D")
    axis = _class_axis(x)
    if x.ndim == 1 and target.ndim == 1:
        require_same(target.sizes, [1], f"For 1D input, 1D target must have size 1, but got {target}", ValueError)
    else:
        require_same(
            x.sizes[:axis] + x.sizes[axis + 1 :], target.sizes, f"size mismatch (got input: {x}, target: {target})"
        )
    if weight:
        message = (
            f"weight tensor should be defined either for all {x.sizes[axis]} classes or no classes, but got {weight}"
        )
        require_same(weight.sizes, [x.sizes[axis]], message)


def _nll_sizes(x: Form, target: Form, reduction: int) -> list[Shape]:
    return [target.sizes if reduction == NONE and x.ndim > 1 else (), ()]


def _labels(x: Padded, target: Padded, weight: Array | None, ignore_index: Scalar) -> tuple[Array, Array, Array]:
    """The labels, which of them count, and their weights; all with an axis of 1 in place of the classes."""
    axis, labels = _class_axis(x), cast(target.array, jnp.int64)
    counts = target.where_real(labels != ignore_index, False)
    ensure(~counts | ((labels >= 0) & (labels < x.sizes[axis])), IndexError, "Target is out of bounds.")
    shape = [1 if a == axis else capacity for a, capacity in enumerate(x.capacities)]
    labels, dtype = cast(labels, index_dtype(x.capacities[axis])).reshape(shape), widened(x.dtype)
    return labels, counts.reshape(shape), cast(1 if weight is None else take(weight, labels, 0), dtype)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward, check=_check_labels, sizes=_nll_sizes)
def nll_loss(
    x: Padded, target: Padded, weight: Array | None, reduction: int, ignore_index: Scalar
) -> tuple[Array, ArrayLike]:
    labels, counts, weights = _labels(x, target, weight, ignore_index)
    losses = jnp.where(counts, -jnp.take_along_axis(x.array, labels, _class_axis(x), mode="clip") * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses, 0
    total, total_weight = jnp.sum(losses), jnp.sum(jnp.where(counts, weights, 0))
    return total / total_weight if reduction == MEAN else total, total_weight


def _nll_gradient_sizes(grad: Form, x: Form, target: Form, reduction: int) -> Shape:
    if reduction == NONE and x.ndim > 1:
        require_same(grad.sizes, target.sizes, f"Expected a gradient that matches the target {target}, but got {grad}")
    return x.sizes


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward, check=_check_labels, sizes=_nll_gradient_sizes)
def nll_loss_backward(
    grad: Array,
    x: Padded,
    target: Padded,
    weight: Array | None,
    reduction: int,
    ignore_index: Scalar,
    total_weight: Array,
) -> Padded:
    labels, counts, weights = _labels(x, target, weight, ignore_index)
    grad = cast(grad.reshape(labels.shape if reduction == NONE else ()), weights.dtype)
    slopes = jnp.where(counts, -weights * (grad / total_weight if reduction == MEAN else grad), 0)
    axis, slopes = _class_axis(x), cast(slopes, x.dtype)
    return Padded(jnp.where(x.positions(axis) == labels, slopes, 0), x.sizes, Summed(axis, slopes))


def _probability_sizes(x: Form, target: Form, weight: Form | None, reduction: int) -> Shape:
    require_same(x.sizes, target.sizes, f"Using a target {target} whose size is different to the input {x}")
    return _logits_sizes(x, target, weight, None, reduction)


@rule(aten.binary_cross_entropy, sizes=_probability_sizes, weight=2)
def binary_cross_entropy(x: Padded, target: Padded, weight: Array | None, reduction: int, *, out: Extent) -> Array:
    p, truth = _wide(out, x, target)
    for name, values in (("input", p), ("target", truth)):
        ensure((values >= 0) & (values <= 1), RuntimeError, f"all elements of {name} should be between 0 and 1", over=x)
    losses = (truth - 1) * jnp.maximum(jnp.log1p(-p), -100) - truth * jnp.maximum(jnp.log(p), -100)
    return reduced(losses if weight is None else losses * weight, x, reduction)


@rule(aten.binary_cross_entropy_backward, sizes=_gradient_sizes)
def binary_cross_entropy_backward(
    grad: Array, x: Padded, target: Padded, weight: Array | None, reduction: int, *, out: Extent
) -> Array:
    p, truth = _wide(out, x, target)
    slopes = unreduced(grad, x, reduction) * (p - truth) / jnp.maximum((1 - p) * p, 1e-12)
    return slopes if weight is None else slopes * weight
