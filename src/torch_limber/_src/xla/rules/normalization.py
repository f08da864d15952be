"""Layer, batch and group normalisation, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax
from jax.typing import ArrayLike

from ...graph import Form, dense_form
from ...layout.layout import suggested_format
from ...layout.shapes import Shape, require_same
from ...sizes import Size, require, require_equal
from ..backend import target
from ..dtypes import cast, widened
from ..padded import Extent, Padded
from ..rule import Array, Lengths, Scalar, aten, rule
from .windows import along


def _wide(x: Padded) -> Padded:
    return x.astype(widened(x.dtype))


def _total(x: Extent, array: Array, axes: Sequence[int]) -> Array:
    return jnp.sum(x.where_real(array, 0, along=axes), tuple(axes), keepdims=True)


def _mean(x: Extent, array: Array, axes: Sequence[int]) -> Array:
    """Of no elements it is 0."""
    return _total(x, array, axes) / cast(jnp.maximum(x.count(axes), 1), array.dtype)


def _moments(x: Padded, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = _mean(x, x.array, axes)
    return mean, _mean(x, jnp.square(x.array - mean), axes)


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _wanted(output_mask: Sequence[bool], *gradients: Array) -> list[Array]:
    """XLA drops the work for the others."""
    return [gradient for gradient, wanted in zip(gradients, output_mask) if wanted]


def _check_layer(x: Form, normalized_shape: Sequence[Size], weight: Form | None, bias: Form | None) -> None:
    require(len(normalized_shape) > 0, "Expected normalized_shape to be at least 1-dimensional")
    message = f"Given normalized_shape={normalized_shape}, expected an input that ends in those sizes, but got {x}"
    require_same(x.sizes[-len(normalized_shape) :], normalized_shape, message)
    for given in filter(None, (weight, bias)):
        message = (
            f"Expected weight and bias to be of same shape as normalized_shape {normalized_shape}, but got {given}"
        )
        require_same(given.sizes, normalized_shape, message)


def _layer_sizes(x: Form, normalized_shape: Sequence[Size]) -> list[Shape]:
    rank = len(normalized_shape)
    return [x.sizes, *[x.sizes[:-rank] + (1,) * rank] * 2]


@rule(aten.native_layer_norm, check=_check_layer, sizes=_layer_sizes, weight=3)
def layer_norm(
    x: Padded, normalized_shape: Lengths, weight: Array | None, bias: Array | None, eps: Scalar
) -> tuple[Array, Array, Array]:
    x = _wide(x)
    mean, variance = _moments(x, x.axes(range(-len(normalized_shape), 0)))
    rstd = lax.rsqrt(variance + eps)
    return _affine((x.array - mean) * rstd, weight, bias), mean, rstd


def _layer_gradient_sizes(grad: Form, x: Form, normalized_shape: Sequence[Size]) -> list[Shape]:
    require_same(grad.sizes, x.sizes, f"Expected a gradient of the same sizes as the input {x}, but got {grad}")
    return [x.sizes, *[tuple(normalized_shape)] * 2]


@rule(aten.native_layer_norm_backward, check=_check_layer, sizes=_layer_gradient_sizes, weight=3)
def layer_norm_backward(
    grad: Padded,
    x: Padded,
    normalized_shape: Lengths,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: Sequence[bool],
) -> list[Array]:
    x, g = _wide(x), _wide(grad).array
    outer, inner = range(x.ndim - len(normalized_shape)), x.axes(range(-len(normalized_shape), 0))
    unit, scaled = (x.array - mean) * rstd, _affine(g, weight)
    back = (scaled - _mean(x, scaled, inner) - unit * _mean(x, scaled * unit, inner)) * rstd
    shape = x.capacities[len(outer) :]
    rows = (x.where_real(terms, 0, along=outer).reshape(-1, math.prod(shape)) for terms in (g * unit, g))
    return _wanted(output_mask, back, *(target().column_sums(terms).reshape(shape) for terms in rows))


def _check_channels(x: Form, **arguments: Any) -> None:
    require(x.ndim >= 2, f"Expected an input with a batch and a channel dimension, but got {x}", IndexError)
    for name in ("running_mean", "running_var", "weight", "bias"):
        if given := arguments.get(name):
            require_equal(given.numel, x.sizes[1], f"{name} should contain {x.sizes[1]} elements not {given.numel}")
            require(given.ndim == 1, f"{name} should be a vector, but got {given}")


def _check_batch(x: Form, **arguments: Any) -> None:
    _check_channels(x, **arguments)
    kept = [name for name in ("running_mean", "running_var") if arguments[name]]
    if not (arguments.get("training") or arguments.get("train")):
        require(len(kept) == 2, "running_mean and running_var must be defined in evaluation mode")
    require(len(kept) != 1, "running_mean and running_var must either both be None or neither be None", ValueError)


def _per_channel(x: Padded, *vectors: Array | None) -> list[Any]:
    return [None if vector is None else along(cast(vector, x.dtype), 1, x.ndim) for vector in vectors]


def _all_but_channels(x: Extent) -> list[int]:
    return [0, *range(2, x.ndim)]


def _batch_sizes(x: Form, training: bool) -> list[Shape]:
    return [x.sizes, *[x.sizes[1:2] if training else (0,)] * 2]


@rule(aten.native_batch_norm, check=_check_batch, sizes=_batch_sizes, unused=["momentum"], weight=3)
def batch_norm(
    x: Padded,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    eps: Scalar,
) -> tuple[Array, ArrayLike, ArrayLike]:
    """The frontend updates the running statistics."""
    x = _wide(x)
    mean, variance = _moments(x, _all_but_channels(x)) if training else _per_channel(x, running_mean, running_var)
    rstd = lax.rsqrt(variance + eps)
    rstd = jnp.where(variance + eps == 0, 0, rstd) if training else rstd
    weight, bias = _per_channel(x, weight, bias)
    y = _affine(x.array - mean, _affine(rstd, weight), bias)
    return (y, mean, rstd) if training else (y, 0, 0)


def _running_forms(running_mean: Form, running_var: Form) -> list[Form]:
    return [dense_form(kept.dtype, kept.sizes) for kept in (running_mean, running_var)]


@rule(forms=_running_forms, weight=0)
def running_statistics(x: Padded, running_mean: Array, running_var: Array, momentum: Scalar) -> list[Array]:
    """What a batch makes of them. XLA shares the moments with `batch_norm`, and an empty batch changes nothing."""
    x, axes = _wide(x), _all_but_channels(x)
    (mean, variance), count = _moments(x, axes), cast(x.count(axes), x.dtype)
    pairs = ((cast(running_mean, x.dtype), mean), (cast(running_var, x.dtype), variance * count / (count - 1)))
    return [jnp.where(count > 0, momentum * new.ravel() + (1 - momentum) * old, old) for old, new in pairs]


def _channel_gradient_sizes(grad: Form, x: Form) -> list[Shape]:
    require_same(grad.sizes, x.sizes, f"Expected a gradient of the same sizes as the input {x}, but got {grad}")
    return [x.sizes, *[x.sizes[1:2]] * 2]


@rule(aten.native_batch_norm_backward, check=_check_batch, sizes=_channel_gradient_sizes, weight=3)
def batch_norm_backward(
    grad: Padded,
    x: Padded,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    save_mean: Array | None,
    save_invstd: Array | None,
    train: bool,
    eps: Scalar,
    output_mask: Sequence[bool],
) -> list[Array]:
    x, g, axes = _wide(x), _wide(grad).array, _all_but_channels(x)
    mean, spread = _per_channel(x, *((save_mean, save_invstd) if train else (running_mean, running_var)))
    rstd, centred = spread if train else lax.rsqrt(spread + eps), x.array - mean
    total, dot = _total(x, g, axes), _total(x, g * centred, axes)
    if train:
        count = cast(x.count(axes), x.dtype)
        g = g - total / count - centred * (dot * rstd * rstd / count)
    return _wanted(output_mask, g * _affine(rstd, *_per_channel(x, weight)), dot * rstd, total)


def _check_groups(x: Form, group: int, **arguments: Any) -> None:
    _check_channels(x, **arguments)
    require(group > 0, f"Expected num_groups to be greater than 0, got {group}")
    require_equal(x.sizes[1] % group, 0, f"Expected the channels of {x} to be divisible by num_groups={group}")
    message = f"the sizes given for a group norm do not match its input {x}"
    require_same(
        (*x.sizes[:2], x.numel), (arguments["N"], arguments["C"], x.sizes[0] * x.sizes[1] * arguments["HxW"]), message
    )


class _Groups:
    """Moves between numbers for each channel, shaped to broadcast against `x`, and for each group of channels."""

    def __init__(self, x: Padded, statistics: Extent) -> None:
        self.x, self.statistics, self.spatial = x, statistics, range(2, x.ndim)
        self.width = x.sizes[1] // statistics.sizes[1]
        self.of_channel = x.positions(1).ravel() // jnp.maximum(self.width, 1)

    def mean(self, totals: Array) -> Array:
        """From each channel's total to each group's mean."""
        x, totals, capacity = self.x, totals.reshape(self.x.capacities[:2]), self.statistics.capacities[1]
        if x.is_padded(1) or self.statistics.is_padded(1):
            sums = jnp.zeros((len(totals), capacity), x.dtype).at[:, self.of_channel].add(totals, mode="drop")
        else:
            sums = totals.reshape(len(totals), capacity, -1).sum(-1)
        return sums / cast(jnp.maximum(self.width * x.count(self.spatial), 1), x.dtype)

    def repeated(self, values: Array) -> Array:
        return along(jnp.take(cast(values, self.x.dtype), self.of_channel, 1, mode="clip"), 0, self.x.ndim)


def _group_forms(x: Form, weight: Form | None, bias: Form | None, group: int) -> list[Form]:
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"group norm is not implemented for {x.dtype}")
    if 0 in x.sizes[1:]:  # the CPU is asked, since only newer releases refuse this
        torch.group_norm(torch.zeros([int(size != 0) for size in x.sizes], device="cpu"), 1)
    dtypes = {given.dtype for given in (weight, bias) if given} or {x.dtype}
    is_mixed = dtypes == {torch.float32} and x.dtype.itemsize == 2
    require(is_mixed or dtypes == {x.dtype}, f"mixed dtype: the parameters of a group norm do not suit its input {x}")
    statistics = dense_form(dtypes.pop(), (x.sizes[0], group))
    return [dense_form(x.dtype, x.sizes, suggested_format(x.layout)), statistics, statistics]


_GROUP_SIZES = ["N", "C", "HxW", "group"]


@rule(aten.native_group_norm, check=_check_groups, forms=_group_forms, unused=_GROUP_SIZES, weight=3)
def group_norm(
    x: Padded, weight: Array | None, bias: Array | None, eps: Scalar, *, outs: Sequence[Extent]
) -> tuple[Array, Array, Array]:
    x = _wide(x)
    groups, (weight, bias) = _Groups(x, outs[1]), _per_channel(x, weight, bias)
    mean = groups.mean(_total(x, x.array, groups.spatial))
    centred = x.array - groups.repeated(mean)
    rstd = lax.rsqrt(groups.mean(_total(x, centred * centred, groups.spatial)) + eps)
    return _affine(centred, _affine(groups.repeated(rstd), weight), bias), mean, rstd


def _group_gradient_forms(
    grad: Form, x: Form, mean: Form, group: int, output_mask: Sequence[bool]
) -> list[Form | None]:
    sizes = _channel_gradient_sizes(grad, x)
    require_same(mean.sizes, (x.sizes[0], group), f"Expected a mean for each of {group} groups, but got {mean}")
    forms = [dense_form(x.dtype, x.sizes, suggested_format(x.layout)), *[dense_form(mean.dtype, sizes[1])] * 2]
    return [form if wanted else None for form, wanted in zip(forms, output_mask)]


@rule(aten.native_group_norm_backward, check=_check_groups, forms=_group_gradient_forms, unused=_GROUP_SIZES, weight=3)
def group_norm_backward(
    grad: Padded, x: Padded, mean: Padded, rstd: Array, weight: Array | None, output_mask: Sequence[bool]
) -> list[Array]:
    x, g = _wide(x), _wide(grad).array
    groups, (weight,) = _Groups(x, mean), _per_channel(x, weight)
    rstd = groups.repeated(rstd)
    unit = (x.array - groups.repeated(mean.array)) * rstd
    total, dot = _total(x, g, groups.spatial), _total(x, g * unit, groups.spatial)
    shift, slope = (groups.repeated(groups.mean(_affine(sums, weight))) for sums in (total, dot))
    back = (_affine(g, weight) - shift - unit * slope) * rstd
    return _wanted(output_mask, back, _total(x, dot, [0]), _total(x, total, [0]))
