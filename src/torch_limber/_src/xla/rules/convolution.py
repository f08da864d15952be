"""Convolution in one to three dimensions, plain and transposed, and its gradients.

Three products make all of them: `correlate`, and its transposes `spread` and `kernel_gradient`. They work with the
channels last, which is the order that XLA runs fastest.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form, dense_form
from ...layout.layout import suggested_format
from ...layout.shapes import Shape, require_same
from ...sizes import require, require_equal, typical
from ..backend import target
from ..dtypes import cast, widened
from ..padded import Extent, Padded, refit
from ..rule import Array, aten, rule
from .windows import per_axis

#: A convolution does far more for each element than a matrix product does.
_WEIGHT = 32
_GEOMETRY = ["stride", "padding", "dilation", "output_padding", "groups"]


@dataclasses.dataclass(frozen=True)
class Geometry:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def spans(self) -> list[int]:
        return [dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation)]

    def _convolve(self, x: Array, kernel: Array, orders: tuple[str, str, str], *args: Any, **kwargs: Any) -> Array:
        numbers: Any = tuple(order.replace("*", "012"[: x.ndim - 2]) for order in orders)
        kwargs |= {"dimension_numbers": numbers, "preferred_element_type": target().convolution_dtype(x.dtype)}
        return lax.conv_general_dilated(x, kernel, *args, **kwargs)

    def correlate(self, x: Array, weight: Array) -> Array:
        padding = [(p, max(p, span - n - p)) for p, span, n in zip(self.padding, self.spans, x.shape[1:])]
        kernel = jnp.moveaxis(weight, (1, 0), (-2, -1))
        orders = ("N*C", "*IO", "N*C")
        return self._convolve(
            x, kernel, orders, self.stride, padding, None, self.dilation, feature_group_count=self.groups
        )

    def spread(self, y: Array, weight: Array, lengths: Sequence[int]) -> Array:
        """The transpose of `correlate` in its input, which has the given spatial lengths."""
        axes = zip(self.padding, self.spans, self.stride, y.shape[1:], lengths)
        padding = [(span - 1 - p, length + p - 1 - (n - 1) * stride) for p, span, stride, n, length in axes]
        by_group = lax.rev(weight, range(2, weight.ndim)).reshape(self.groups, -1, *weight.shape[1:])
        kernel = jnp.moveaxis(by_group, (1, 0, 2), (-3, -2, -1)).reshape(*self.kernel, by_group.shape[1], -1)
        orders, ones = ("N*C", "*IO", "N*C"), [1] * len(lengths)
        return self._convolve(
            y, kernel, orders, ones, padding, self.stride, self.dilation, feature_group_count=self.groups
        )

    def kernel_gradient(self, x: Array, y: Array) -> Array:
        """The transpose of `correlate` in its weight."""
        rows = y.shape[1]
        if self.groups == 1 and (bands := target().bands(len(x), rows, self.spans[0])) > 1:
            y = y.reshape(len(y) * bands, -1, *y.shape[2:])
            unpadded = dataclasses.replace(self, padding=(0, *self.padding[1:]))
            return unpadded.kernel_gradient(self._in_bands(x, rows, bands), y)
        axes = zip(self.padding, self.spans, self.stride, y.shape[1:], x.shape[1:])
        padding = [(p, (n - 1) * stride + span - length - p) for p, span, stride, n, length in axes]
        orders = ("C*N", "I*O", "*NC")
        kernel = self._convolve(x, y, orders, self.dilation, padding, None, self.stride, batch_group_count=self.groups)
        return jnp.moveaxis(kernel, (-2, -1), (1, 0))

    def _in_bands(self, x: Array, rows: int, bands: int) -> Array:
        """A larger batch: for each image, what each band of its `rows` results is computed from."""
        step = rows // bands * self.stride[0]
        height = step - self.stride[0] + self.spans[0]
        margins = (self.padding[0], (bands - 1) * step + height - x.shape[1] - self.padding[0], 0)
        x = lax.pad(x, cast(0, x.dtype), [margins if axis == 1 else (0, 0, 0) for axis in range(x.ndim)])
        return jnp.stack([x[:, i * step : i * step + height] for i in range(bands)], 1).reshape(
            -1, height, *x.shape[2:]
        )


def _geometry(
    weight: Form, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> dict[str, Geometry]:
    rank = weight.ndim - 2
    stride, padding = per_axis(stride, rank, "stride"), per_axis(padding, rank, "padding")
    kernel = tuple(map(int, weight.sizes[2:]))
    return {"geometry": Geometry(kernel, stride, padding, per_axis(dilation, rank, "dilation"), int(groups))}


def _exact(weight: Form, groups: int) -> dict[str, Collection[int]]:
    """Zeros that padded a kernel would turn an infinite input into NaN, and groups need to know where they end."""
    if groups == 1:
        return {"weight": range(2, weight.ndim)}
    return {"weight": range(weight.ndim), "x": [1], "grad": [1], "bias": [0]}


def _output_sizes(x: Form, weight: Form, transposed: bool, output_padding: Sequence[int], **arguments: Any) -> Shape:
    require(weight.ndim in (3, 4, 5), f"weight should have three to five dimensions, got {weight}")
    require(x.ndim == weight.ndim, f"Expected {weight.ndim}-dimensional input for the weight {weight}, but got {x}")
    require(x.dtype == weight.dtype, f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same")
    if x.dtype == torch.bool or x.dtype.is_complex:
        raise NotImplementedError(f"convolution is not implemented for {x.dtype}")
    given = (arguments[name] for name in ("stride", "padding", "dilation", "groups"))
    geometry = _geometry(weight, *given)["geometry"]
    groups, extras = geometry.groups, per_axis(output_padding, x.ndim - 2, "output_padding")
    require(groups > 0, "non-positive groups is not supported")
    require(min(geometry.padding + extras) >= 0, "negative padding is not supported")
    require(min(geometry.stride) > 0, "non-positive stride is not supported")
    require(min(geometry.dilation) > 0, "dilation should be greater than zero")
    require(min(geometry.kernel) > 0, f"kernel size should be greater than zero, but got {list(geometry.kernel)}")
    require(weight.sizes[0] >= groups, f"Given groups={groups}, expected weight to be at least {groups} at dimension 0")
    require_equal(
        weight.sizes[0] % groups, 0, f"Given groups={groups}, the weight {weight} cannot be divided into them"
    )
    taken, made = (weight.sizes[1] * groups, weight.sizes[0])[:: -1 if transposed else 1]
    message = f"Given groups={groups} and the weight {weight}, expected the input {x} to have {taken} channels"
    require_equal(x.sizes[1], taken, message)
    lengths = []
    for i, (size, span) in enumerate(zip(x.sizes[2:], geometry.spans)):
        stride, padding = geometry.stride[i], geometry.padding[i]
        if x.sizes[0] != 0 and taken != 0:
            require(size > 0, f"Only zero batch or zero channel inputs are supported, but got the input {x}")
        if transposed:
            require(
                extras[i] < max(stride, geometry.dilation[i]), "output padding must be smaller than stride or dilation"
            )
            lengths.append((size - 1) * stride - 2 * padding + span + extras[i])
            require(lengths[-1] > 0, f"Given the input {x}, the calculated output size is too small")
        else:
            require(
                size + 2 * padding >= span, f"Kernel size can't be greater than actual input size, got {weight} and {x}"
            )
            lengths.append((size + 2 * padding - span) // stride + 1)
    return (x.sizes[0], 0 if taken == 0 else made, *lengths)


def _memory_format(x: Form, weight: Form, groups: int) -> torch.memory_format:
    """Channels go last if they do in either operand. In 3D only oneDNN, which takes the larger jobs, does so."""
    found = {suggested_format(x.layout), suggested_format(weight.layout)} - {torch.contiguous_format}
    if found and x.ndim == 5:
        is_large = x.sizes[0] != 1 or groups > 1 or min(weight.sizes[-2:]) > 3 or typical(x.numel) > 20480
        if not (is_large and x.dtype.is_floating_point and x.dtype != torch.float64):
            return torch.contiguous_format
    return found.pop() if found else torch.contiguous_format


def _output_form(x: Form, weight: Form, bias: Form | None, **arguments: Any) -> Form:
    sizes = _output_sizes(x, weight, **arguments)
    if bias and x.sizes[1] != 0:
        require_same(
            bias.sizes, sizes[1:2], f"Given the weight {weight}, expected a bias of size {sizes[1]}, got {bias}"
        )
        require(bias.dtype == x.dtype, f"Input type ({x.dtype}) and bias type ({bias.dtype}) should be the same")
    return dense_form(x.dtype, sizes, _memory_format(x, weight, arguments["groups"]))


def _channels_last(x: Padded, keep_batch: bool = False) -> Array:
    """With zeros for padding, which is then just more of the convolution's own."""
    return jnp.moveaxis(x.filled(0, along=range(keep_batch, x.ndim)), 1, -1)


@rule(
    aten.convolution,
    forms=_output_form,
    constants=_geometry,
    exact=_exact,
    unused=_GEOMETRY,
    precision="conv",
    weight=_WEIGHT,
)
def convolution(
    x: Padded, weight: Padded, bias: Array | None, transposed: bool, geometry: Geometry, *, out: Extent
) -> Array:
    image = _channels_last(x, keep_batch=True)
    if transposed:
        y = geometry.spread(image, weight.filled(0, along=0), out.capacities[2:])
    else:
        y = geometry.correlate(image, weight.filled(0, along=1))
    return jnp.moveaxis(y if bias is None else y + refit(bias, y.shape[-1:]), -1, 1)


def _gradient_forms(
    grad: Form, x: Form, weight: Form, output_mask: Sequence[bool], **arguments: Any
) -> list[Form | None]:
    sizes = _output_sizes(x, weight, **arguments)
    require_same(grad.sizes, sizes, f"Expected a gradient of sizes {list(sizes)}, but got {grad}")
    require(grad.dtype == x.dtype, f"Input type ({x.dtype}) and gradient type ({grad.dtype}) should be the same")
    memory_format = _memory_format(x, weight, arguments["groups"])
    forms = [dense_form(x.dtype, of.sizes, memory_format) for of in (x, weight)] + [dense_form(x.dtype, sizes[1:2])]
    return [form if wanted else None for form, wanted in zip(forms, output_mask)]


@rule(
    aten.convolution_backward,
    forms=_gradient_forms,
    constants=_geometry,
    exact=_exact,
    unused=[*_GEOMETRY, "bias_sizes"],
    precision="conv",
    weight=2 * _WEIGHT,
)
def convolution_backward(
    grad: Padded, x: Padded, weight: Padded, transposed: bool, output_mask: Sequence[bool], geometry: Geometry
) -> list[Array]:
    y, image, kernel = _channels_last(grad), _channels_last(x), weight.filled(0)
    results = []
    if output_mask[0]:
        back = geometry.correlate(y, kernel) if transposed else geometry.spread(y, kernel, x.capacities[2:])
        results.append(jnp.moveaxis(back, -1, 1))
    if output_mask[1]:
        results.append(geometry.kernel_gradient(y, image) if transposed else geometry.kernel_gradient(image, y))
    if output_mask[2]:
        results.append(jnp.sum(y, range(y.ndim - 1), widened(y.dtype)))
    return results
