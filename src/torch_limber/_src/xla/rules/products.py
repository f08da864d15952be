"""Matrix products."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from ...graph import Form, dense_form
from ...layout.shapes import Shape, require_same
from ...layout.views import expand
from ...sizes import require_equal
from ..backend import target
from ..dtypes import cast, widened
from ..padded import Extent, Padded, merged
from ..rule import Array, Scalar, aten, rule
from .arithmetic import scaled

#: The weight of a rule that does many multiplications for each element that it touches.
CONTRACTION = 8


def matmul(a: Padded, b: Padded) -> Array:
    """Both sides are masked, since zero times NaN is NaN."""
    x, y = a.filled(0, along=-1), b.filled(0, along=-2)
    is_plain = x.ndim == y.ndim == 2 and x.dtype == y.dtype
    return target().times_weight(x, y, 0) if is_plain else jnp.matmul(x, y, preferred_element_type=widened(a.dtype))


def plus_scaled(x: Array, beta: Scalar, product: Array, alpha: Scalar) -> Array:
    """`beta * x + alpha * product`, where a beta of 0 hides even a NaN."""
    x = scaled(cast(x, product.dtype), beta)
    return scaled(product, alpha) + (x if isinstance(beta, int) and beta else jnp.where(beta == 0, 0, x))


def _product_sizes(a: Form, b: Form, x: Form | None = None) -> Shape:
    message = f"mat1 and mat2 shapes cannot be multiplied ({list(a.sizes)} and {list(b.sizes)})"
    require_same((*a.sizes[:-2], a.sizes[-1]), b.sizes[:-1], message)
    sizes = (*a.sizes[:-1], b.sizes[-1])
    return sizes if x is None else expand(x.layout, sizes).sizes


def _product(
    a: Padded, b: Padded, out: Extent, finish: Callable[[Array], Array], is_rowwise: bool = True
) -> Array | Padded:
    """`finish(a @ b)`, on unmerged rows where there are any and `finish` treats all rows alike."""
    left, right = a.unmerged, b.unmerged
    if left and not left.is_transposed and is_rowwise:
        product = finish(_over_rows(left.parts, b))
        return merged(Padded(cast(product, out.dtype), (*left.parts.sizes[:-1], out.sizes[1])), out)
    if left and right and left.is_transposed and not right.is_transposed and left.has_rows(right.parts.sizes[:-1]):
        rows = range(left.parts.ndim - 1)
        x, y = (side.parts.filled(0, along=rows).reshape(-1, side.parts.capacities[-1]) for side in (left, right))
        return finish(target().outer_sums(x, y))
    return finish(matmul(a, b))


def _over_rows(parts: Padded, b: Padded) -> Array:
    rows = Padded(parts.array.reshape(-1, parts.capacities[-1]), (math.prod(parts.capacities[:-1]), parts.sizes[-1]))
    return matmul(rows, b).reshape(*parts.capacities[:-1], -1)


@rule(aten.mm.default, aten.bmm.default, sizes=_product_sizes, precision="matmul", weight=CONTRACTION)
def mm(a: Padded, b: Padded, *, out: Extent) -> Array | Padded:
    return _product(a, b, out, lambda product: product)


@rule(aten.addmm.default, aten.baddbmm.default, sizes=_product_sizes, precision="matmul", weight=CONTRACTION)
def addmm(x: Padded, a: Padded, b: Padded, beta: Scalar, alpha: Scalar, *, out: Extent) -> Array | Padded:
    return _product(a, b, out, lambda product: plus_scaled(x.array, beta, product, alpha), x.ndim < 2 or x.is_one(0))


def _linear_form(input: Form, weight: Form, bias: Form | None) -> Form:
    message = f"mat1 and mat2 shapes cannot be multiplied ({list(input.sizes)} and {list(weight.sizes)[::-1]})"
    require_equal(input.sizes[-1], weight.sizes[1], message)
    if bias is not None:
        require_same(bias.sizes, weight.sizes[:1], f"a bias of shape {list(bias.sizes)} does not fit the weight")
    return dense_form(input.dtype, (*input.sizes[:-1], weight.sizes[0]))


@rule(forms=_linear_form, precision="matmul", weight=CONTRACTION)
def linear(input: Padded, weight: Padded, bias: Array | None) -> Array:
    y = target().times_weight(_rows(input), weight.filled(0, along=1), 1, is_final=bias is None)
    return (y if bias is None else y + bias).reshape(*input.capacities[:-1], -1)


def _rows(x: Padded) -> Array:
    """A matrix whose rows are all axes but the last. The padding between them stays where it is, as zeros."""
    return x.filled(0).reshape(-1, x.capacities[-1])


def _linear_gradient_forms(grad: Form, weight: Form | None, input: Form | None, has_bias: bool) -> list[Form | None]:
    *rows, width = grad.sizes
    sizes = weight and (*rows, weight.sizes[1]), input and (width, input.sizes[-1]), (width,) if has_bias else None
    return [dense_form(grad.dtype, shape) if shape else None for shape in sizes]


@rule(forms=_linear_gradient_forms, precision="matmul", weight=CONTRACTION)
def linear_backward(grad: Padded, weight: Padded | None, input: Padded | None, has_bias: bool) -> list[Array]:
    """The input's gradient if the weight is given, the weight's if the input is, and the bias's."""
    rows, gradients = _rows(grad), []
    if weight is not None:
        of_input = target().times_weight(rows, weight.filled(0, along=0), 0, is_final=True)
        gradients.append(of_input.reshape(*grad.capacities[:-1], -1))
    if input is not None:
        gradients.append(target().outer_sums(rows, _rows(input), is_final=True))
    return [*gradients, target().column_sums(rows)] if has_bias else gradients
