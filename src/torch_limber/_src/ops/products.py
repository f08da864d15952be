"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ..graph import Form
from ..layout.shapes import Shape, require_same
from ..layout.views import expand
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
