"""Matrix products."""

from typing import Any

import jax.numpy as jnp

from ..graph import Form
from ..layout.shapes import Shape, require_same
from ..layout.views import expand
from .arithmetic import scaled
from .dtypes import cast, widened
from .padded import Padded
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


@rule(aten.mm.default, aten.bmm.default, sizes=_product_sizes, weight=CONTRACTION)
def mm(a: Padded, b: Padded) -> Array:
    return matmul(a, b)


@rule(aten.addmm.default, aten.baddbmm.default, sizes=_product_sizes, weight=CONTRACTION)
def addmm(x: Array, a: Padded, b: Padded, beta: Scalar, alpha: Scalar) -> Array:
    return plus_scaled(x, beta, matmul(a, b), alpha)
