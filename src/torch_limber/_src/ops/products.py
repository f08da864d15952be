"""Matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..graph import Form, dense_form
from ..layout.shapes import Shape, require_same
from ..layout.views import expand
from ..sizes import require_equal
from .arithmetic import scaled
from .dtypes import cast, widened
from .padded import Extent, Padded, merged
from .rule import Array, Scalar, aten, rule

#: The weight of a rule that does many multiplications for each element that it touches.
CONTRACTION = 8


def matmul(a: Padded, b: Padded) -> Array:
    """Both sides are masked, since zero times NaN is NaN."""
    return jnp.matmul(a.filled(0, along=-1), b.filled(0, along=-2), preferred_element_type=widened(a.dtype))


def plus_scaled(x: Array, beta: Any, product: Array, alpha: Any) -> Array:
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
        return finish(jnp.matmul(x.T, y, preferred_element_type=widened(x.dtype)))
    return finish(matmul(a, b))


def _over_rows(parts: Padded, b: Padded) -> Array:
    rows = Padded(parts.array.reshape(-1, parts.capacities[-1]), (math.prod(parts.capacities[:-1]), parts.sizes[-1]))
    return matmul(rows, b).reshape(*parts.capacities[:-1], -1)


@rule(aten.mm.default, aten.bmm.default, sizes=_product_sizes, weight=CONTRACTION)
def mm(a: Padded, b: Padded, *, out: Extent) -> Array | Padded:
    return _product(a, b, out, lambda product: product)


@rule(aten.addmm.default, aten.baddbmm.default, sizes=_product_sizes, weight=CONTRACTION)
def addmm(x: Padded, a: Padded, b: Padded, beta: Scalar, alpha: Scalar, *, out: Extent) -> Array | Padded:
    return _product(a, b, out, lambda product: plus_scaled(x.array, beta, product, alpha), x.ndim < 2 or x.is_one(0))


def _linear_form(input: Form, weight: Form, bias: Form | None) -> Form:
    message = f"mat1 and mat2 shapes cannot be multiplied ({list(input.sizes)} and {list(weight.sizes)[::-1]})"
    require_equal(input.sizes[-1], weight.sizes[1], message)
    if bias is not None:
        require_same(bias.sizes, weight.sizes[:1], f"a bias of shape {list(bias.sizes)} does not fit the weight")
    return dense_form(input.dtype, (*input.sizes[:-1], weight.sizes[0]))


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


@rule(forms=_linear_form, weight=CONTRACTION)
def linear(input: Padded, weight: Padded, bias: Array | None, *, out: Extent) -> Array:
    """The padding between the rows stays where it is. Backward needs it masked, and so one copy serves both."""
    product = _dot(_rows(input.filled(0)), weight.filled(0, along=1), 1, 1)
    return (product if bias is None else product + bias).reshape(out.capacities)


def _linear_gradient_forms(input: Form, weight: Form, output_mask: Sequence[bool]) -> list[Form | None]:
    sizes = input.sizes, weight.sizes, weight.sizes[:1]
    return [dense_form(input.dtype, shape) if wanted else None for shape, wanted in zip(sizes, output_mask)]


@rule(aten.linear_backward.default, forms=_linear_gradient_forms, weight=CONTRACTION)
def linear_backward(input: Padded, grad_output: Padded, weight: Padded, output_mask: Sequence[bool]) -> list[Array]:
    grad = _rows(grad_output.filled(0))  # one masked copy serves all three
    gradients = (
        lambda: _dot(grad, weight.filled(0, along=0), 1, 0).reshape(input.capacities),
        lambda: _dot(grad, _rows(input.filled(0)), 0, 0),
        lambda: column_sums(grad),
    )
    return [gradient() for gradient, wanted in zip(gradients, output_mask) if wanted]


def _dot(a: Array, b: Array, axis_a: int, axis_b: int) -> Array:
    return lax.dot_general(a, b, (([axis_a], [axis_b]), ([], [])), preferred_element_type=widened(a.dtype))


def column_sums(x: Array) -> Array:
    """As a product with ones, which XLA's CPU back end does several times faster than a reduction down the rows."""
    wide = cast(x, widened(x.dtype))
    return lax.dot_general(jnp.ones(len(x), wide.dtype), wide, (([0], [0]), ([], [])), lax.Precision.HIGHEST)
