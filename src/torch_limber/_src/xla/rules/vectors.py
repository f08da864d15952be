"""Products that involve vectors, and sums of products."""

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import Shape, broadcast, require_same, wrap_dim
from ...layout.views import expand
from ...sizes import require, require_equal
from ..dtypes import cast, widened
from ..padded import Padded
from ..rule import Array, Axis, Scalar, aten, rule
from .products import CONTRACTION, matmul, plus_scaled


def _contracted(a: Padded, b: Padded) -> Array:
    """Sums over the last axis of `a` and the vector `b`."""
    return jnp.matmul(a.filled(0, along=-1), b.filled(0), preferred_element_type=widened(a.dtype))


def _vector_product_sizes(a: Form, b: Form, x: Form | None = None) -> Shape:
    require_equal(a.sizes[-1], b.sizes[0], f"size mismatch, got {list(a.sizes)} and {list(b.sizes)}")
    return a.sizes[:-1] if x is None else expand(x.layout, a.sizes[:-1]).sizes


@rule(aten.dot.default, aten.mv.default, sizes=_vector_product_sizes, weight=2)
def dot(a: Padded, b: Padded) -> Array:
    return _contracted(a, b)


@rule(aten.vdot.default, sizes=_vector_product_sizes, weight=2)
def vdot(a: Padded, b: Padded) -> Array:
    return _contracted(a.like(jnp.conj(a.array)), b)


@rule(aten.addmv.default, sizes=_vector_product_sizes, weight=2)
def addmv(x: Array, a: Padded, b: Padded, beta: Scalar, alpha: Scalar) -> Array:
    return plus_scaled(x, beta, _contracted(a, b), alpha)


def _summed_product_sizes(x: Form, a: Form, b: Form) -> Shape:
    require_same(a.sizes[::2], b.sizes[:2], f"batches of shapes {list(a.sizes)} and {list(b.sizes)} do not multiply")
    return expand(x.layout, (a.sizes[1], b.sizes[2])).sizes


@rule(aten.addbmm.default, sizes=_summed_product_sizes, precision="matmul", weight=CONTRACTION)
def addbmm(x: Array, a: Padded, b: Padded, beta: Scalar, alpha: Scalar) -> Array:
    operands = a.filled(0, along=(0, 2)), b.filled(0, along=(0, 1))
    return plus_scaled(x, beta, jnp.einsum("bik,bkj->ij", *operands, preferred_element_type=widened(a.dtype)), alpha)


def _integer_product_sizes(a: Form, b: Form) -> Shape:
    require_equal(a.sizes[1], b.sizes[0], f"shapes {list(a.sizes)} and {list(b.sizes)} cannot be multiplied")
    return a.sizes[0], b.sizes[1]


@rule(aten._int_mm.default, sizes=_integer_product_sizes, weight=CONTRACTION)
def int_mm(a: Padded, b: Padded) -> Array:
    return matmul(a.astype(jnp.int32), b.astype(jnp.int32))


def _check_cross(a: Form, b: Form, dim: int) -> None:
    require(a.ndim == b.ndim, "linalg.cross: inputs must have the same number of dimensions.")
    for x in (a, b):
        size = (x.sizes or (1,))[wrap_dim(dim, x.ndim)]
        require_equal(size, 3, f"linalg.cross: inputs dimension {dim} must have length 3. Got {size}")
    require(a.dtype == b.dtype, f"Found dtype {b.dtype} but expected {a.dtype}")
    require(a.dtype != torch.bool, "linalg.cross is not implemented for booleans", NotImplementedError)


def _cross_form(a: Form, b: Form) -> Form:
    return dense_form(a.dtype, broadcast(a.sizes, b.sizes))


@rule(aten.linalg_cross.default, check=_check_cross, forms=_cross_form, exact=lambda dim: {"a": [dim], "b": [dim]})
def cross(a: Array, b: Array, dim: Axis) -> Array:
    return jnp.cross(cast(a, widened(a.dtype)), cast(b, widened(b.dtype)), axis=dim)
