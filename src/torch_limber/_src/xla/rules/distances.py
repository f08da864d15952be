"""Distances between all pairs of rows."""

import math

import jax.numpy as jnp

from ...graph import Form, dense_form
from ...layout.shapes import Shape, broadcast, require_same
from ...sizes import maximum, require, require_equal
from ..backend import target
from ..dtypes import cast
from ..padded import Extent, Padded, take
from ..rule import Array, aten, is_among, out_of_key, rule
from .products import CONTRACTION
from .reductions import NAMED_ORDERS

_ORDER = out_of_key("p", *NAMED_ORDERS)


def _differences(a: Padded, b: Padded) -> Array:
    return a.filled(0, along=-1)[..., :, None, :] - b.filled(0, along=-1)[..., None, :, :]


def _lengths(differences: Array, p: float) -> Array:
    gaps = abs(differences)
    if is_among(p, 0, math.inf):
        return target().extremes(gaps, -1, largest=True).squeeze(-1) if p else jnp.minimum(jnp.ceil(gaps), 1).sum(-1)
    return jnp.sqrt((gaps * gaps).sum(-1)) if is_among(p, 2) else (gaps**p).sum(-1) ** (1 / p)


def _slopes(differences: Array, lengths: Array, p: float) -> Array:
    gaps, lengths = abs(differences), lengths[..., None]
    if is_among(p, 0, 1, math.inf):
        return jnp.sign(differences) * (gaps == lengths if p > 1 else p)
    slopes = differences / lengths if is_among(p, 2) else jnp.sign(differences) * (gaps / lengths) ** (p - 1)
    return jnp.where((lengths == 0) | (gaps == 0), 0, slopes)


def _pair_sizes(x1: Form, x2: Form) -> Shape:
    require_equal(x1.sizes[-1], x2.sizes[-1], f"X1 and X2 must have the same number of columns, got {x1} and {x2}")
    return (*broadcast(x1.sizes[:-2], x2.sizes[:-2]), x1.sizes[-2], x2.sizes[-2])


@rule(aten._cdist_forward, sizes=_pair_sizes, unused=["compute_mode"], constants=_ORDER, weight=CONTRACTION)
def cdist(x1: Padded, x2: Padded, p: float) -> Array:
    return _lengths(_differences(x1, x2), p)


def _cdist_gradient_form(grad: Form, x1: Form, x2: Form) -> Form:
    require_same(grad.sizes, _pair_sizes(x1, x2), f"the gradient {grad} does not match {x1} and {x2}")
    return dense_form(x1.dtype, (*grad.sizes[:-1], x1.sizes[-1]))


@rule(aten._cdist_backward, forms=_cdist_gradient_form, constants=_ORDER, weight=CONTRACTION)
def cdist_backward(grad: Padded, x1: Padded, x2: Padded, p: float, cdist: Array) -> Array:
    return _pulled(grad, _slopes(_differences(x1, x2), cdist, p))


def _pulled(grad: Padded, slopes: Array) -> Array:
    """Sums over each row's partners."""
    terms = grad.array[..., None] * slopes
    mask = grad.mask(-1)
    return (terms if mask is None else jnp.where(mask[..., None], terms, 0)).sum(-2)


def _places(x: Extent) -> tuple[Array, Array, Array]:
    """For every two rows, the lower and the higher of their numbers, and the place of the pair in `pdist`'s result."""
    rows = cast(x.positions(0), jnp.int64)
    low, high = jnp.minimum(rows, rows.T), jnp.maximum(rows, rows.T)
    return low, high, low * x.sizes[0] - low * (low + 1) // 2 + high - low - 1


def _pdist_sizes(x: Form) -> Shape:
    require(x.ndim == 2, f"pdist only supports 2D tensors, got {x}")
    return (x.sizes[0] * maximum(x.sizes[0] - 1, 0) // 2,)


@rule(aten._pdist_forward, sizes=_pdist_sizes, constants=_ORDER, weight=CONTRACTION)
def pdist(x: Padded, p: float, *, out: Extent) -> Array:
    low, high, places = _places(x)
    places = jnp.where((low < high) & (high < x.sizes[0]), places, out.capacities[0])
    return jnp.zeros(out.capacities, out.dtype).at[places].set(_lengths(_differences(x, x), p), mode="drop")


@rule(aten._pdist_backward, forms=lambda x: dense_form(x.dtype, x.sizes), constants=_ORDER, weight=CONTRACTION)
def pdist_backward(grad: Array, x: Padded, p: float, pdist: Array) -> Array:
    low, high, places = _places(x)
    grad, lengths = (jnp.where(low < high, take(pairs, places, 0), 0) for pairs in (grad, pdist))
    return _pulled(Padded(grad, x.sizes[:1] * 2), _slopes(_differences(x, x), lengths, p))
