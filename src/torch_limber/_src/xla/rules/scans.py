"""Running sums, products and extremes. The padding comes last, so a scan from the front never meets it."""

import jax.numpy as jnp
from jax import lax

from ...graph import Form, dense_form
from ...layout.shapes import Shape
from ...torch_internals.operators import Packet
from ..dtypes import cast, is_complex, widened
from ..padded import Extent, Padded
from ..rule import Array, Axis, aten, rule
from .arithmetic import log_add_exp
from .ordering import extreme_keys, picked
from .reductions import accumulable
from .softmax import same_sizes


def same_sizes_twice(x: Form) -> list[Shape]:
    return [x.sizes] * 2


@rule(aten.cumsum, sizes=same_sizes, weight=4)
def cumsum(x: Padded, dim: Axis, *, out: Extent) -> Array:
    return lax.cumsum(accumulable(x, out).array, dim)


@rule(aten.cumprod, sizes=same_sizes, weight=4)
def cumprod(x: Padded, dim: Axis, *, out: Extent) -> Array:
    return lax.cumprod(accumulable(x, out).array, dim)


def _moved(array: Array, by: int, fill: int, axis: int) -> Array:
    """The array, `by` places further along an axis."""
    return lax.pad(
        array, cast(fill, array.dtype), [(by, -by, 0) if a == axis else (0, 0, 0) for a in range(array.ndim)]
    )


@rule(forms=lambda grad: dense_form(grad.dtype, grad.sizes), weight=8)
def cumprod_gradient(grad: Padded, x: Padded, y: Padded, dim: Axis) -> Array:
    """`y[i - 1] * tail[i]`, where `tail[i] = grad[i] + x[i + 1] * tail[i + 1]`. Nothing divides, so zeros are fine."""

    def compose(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], earlier[1] + earlier[0] * later[1]

    dtype = widened(grad.dtype)
    factors = _moved(jnp.conj(x.astype(dtype).filled(0, along=dim)), -1, 0, dim)
    tail = lax.associative_scan(compose, (factors, grad.astype(dtype).filled(0, along=dim)), reverse=True, axis=dim)[1]
    return _moved(jnp.conj(y.astype(dtype).array), 1, 1, dim) * tail


@rule(aten.logcumsumexp, aten._logcumsumexp, sizes=same_sizes, weight=16)
def logcumsumexp(x: Padded, dim: Axis, *, out: Extent) -> Array:
    array = accumulable(x, out).array
    if not is_complex(array.dtype):
        return lax.cumlogsumexp(array, dim)
    rows = jnp.moveaxis(array, dim, 0)  # one at a time, since the branch of each logarithm depends on the order
    sums = lax.scan(lambda so_far, row: (log_add_exp(row, so_far),) * 2, jnp.full_like(rows[0], -jnp.inf), rows)[1]
    return jnp.moveaxis(sums, 0, dim)


def _running_extreme(op: Packet, largest: bool) -> None:
    @rule(op, sizes=same_sizes_twice, weight=8)
    def running_extreme(x: Padded, dim: Axis) -> tuple[Array, Array]:
        keys = extreme_keys(x, dim, largest)
        positions = lax.cummax(jnp.where(keys <= lax.cummin(keys, dim), x.positions(dim), 0), dim)
        return picked(x.array, positions, dim), positions


_running_extreme(aten.cummax, largest=True)
_running_extreme(aten.cummin, largest=False)
