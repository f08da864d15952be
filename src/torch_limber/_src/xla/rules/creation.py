"""New tensors: filled with a number, or copied from another."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form, form_of
from ...layout import Layout
from ...layout.layout import packed, preserved, simplified
from ...layout.shapes import checked_dense
from ...sizes import SYMBOLIC, Expr, Real, Size, Undecided, require, require_equal
from ...sizes.bands import try_out
from ...torch_internals.operators import Op, Packet
from ..dtypes import cast, is_complex, is_inexact
from ..padded import Extent
from ..pointwise import Promotable
from ..rule import Array, FormsHook, Length, Lengths, Rule, Scalar, aten, rule

Format = torch.memory_format | None


def new(
    size: Sequence[Size], dtype: torch.dtype | None = None, memory_format: Format = None, self: Form | None = None
) -> Form:
    return form_of(dtype or (self.dtype if self else torch.get_default_dtype()), checked_dense(size, memory_format))


def like(self: Form, dtype: torch.dtype | None = None, memory_format: Format = None) -> Form:
    keeps = memory_format in (None, torch.preserve_format)
    return form_of(dtype or self.dtype, preserved(self.layout) if keeps else checked_dense(self.sizes, memory_format))


def _strided(size: Sequence[Size], stride: Sequence[Size], dtype: torch.dtype | None, self: Form | None = None) -> Form:
    require(
        len(size) == len(stride), f"dimensionality of sizes ({len(size)}) must match that of strides ({len(stride)})"
    )
    for step in stride:
        require(step >= 0, f"negative strides are not supported, got {list(stride)}")
    return new(size, dtype, None, self).with_layout(simplified(Layout(size, stride)))


def _holding(form: Form, value: Promotable) -> Form:
    """Refuses a value that the dtype cannot hold, as the CPU does."""
    if isinstance(value, Form):
        require(
            not value.ndim, f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions"
        )
        return form
    fill = torch.empty(2, dtype=form.dtype, device="cpu").fill_
    if isinstance(value, SYMBOLIC):
        try_out(value, fill)
    else:
        fill(value)
    return form


def _full(
    size: Sequence[Size], fill_value: complex | Expr | Real, dtype: torch.dtype | None, self: Form | None = None
) -> Form:
    sample = 1 if isinstance(fill_value, Expr) else 1.0 if isinstance(fill_value, Real) else fill_value
    return _holding(new(size, dtype or (self or torch.full((), sample, device="cpu")).dtype), fill_value)


def _full_like(self: Form, fill_value: complex | Expr | Real, dtype: torch.dtype | None, memory_format: Format) -> Form:
    return _holding(like(self, dtype, memory_format), fill_value)


@rule(weight=0)
def full(value: Scalar, *, out: Extent) -> Array:
    return jnp.broadcast_to(cast(value, out.dtype), out.capacities)


def _constant(value: int, forms: FormsHook, *ops: Op | Packet) -> Rule:
    return rule(*ops, forms=forms, unused=["self", "size", "stride"], weight=0)(lambda: value)


#: The rules whose results need not be written at all.
UNWRITTEN = [
    _constant(0, new, aten.empty.memory_format, aten.new_empty),
    _constant(0, like, aten.empty_like),
    _constant(0, _strided, aten.empty_strided, aten.new_empty_strided),
]
_constant(0, new, aten.zeros.default, aten.new_zeros, aten._efficientzerotensor)
_constant(1, new, aten.ones.default, aten.new_ones)
_constant(0, like, aten.zeros_like, aten.zero)
_constant(1, like, aten.ones_like)


@rule(aten.full.default, aten.new_full, forms=_full, unused=["self", "size"], weight=0)
def full_of_size(fill_value: Scalar) -> Scalar:
    return fill_value


@rule(aten.full_like, forms=_full_like, unused=["self"], weight=0)
def full_like(fill_value: Scalar) -> Scalar:
    return fill_value


@rule(aten.fill, forms=lambda self, value: _holding(like(self), value), unused=["self"], weight=0)
def fill(value: Array) -> Array:
    return value


@rule(aten.scalar_tensor, forms=lambda s, dtype: _holding(new((), dtype), s), weight=0)
def scalar_tensor(s: Scalar) -> Scalar:
    return s


@rule(aten.clone, aten._to_copy, forms=like, weight=0, only_moves=True)
def clone(self: Array) -> Array:
    return self


@rule(forms=lambda x, dtype, order: form_of(dtype, packed(x.sizes, order)), weight=0)
def relaid(x: Array) -> Array:
    """A copy of the given `dtype`, whose dimensions run from fast to slow in the given `order`."""
    return x


def require_broadcastable(sizes: Sequence[Size], target: Sequence[Size], message: str) -> None:
    for size, wanted in zip(reversed(sizes), reversed(target)):
        if size not in (1, wanted):
            if isinstance(size, Expr):
                raise Undecided  # it may turn out to be 1
            require_equal(size, wanted, message)


def _copy(self: Form, src: Promotable) -> Form:
    sizes = src.sizes if isinstance(src, Form) else ()
    message = f"The size of tensor a {list(self.sizes)} must match the size of tensor b {list(sizes)}"
    require(len(sizes) <= self.ndim, message)
    require_broadcastable(sizes, self.sizes, message)
    return like(self)


@rule(aten.copy.default, forms=_copy, unused=["self"], weight=0, only_moves=True)
def copy(src: Array, *, out: Extent) -> Array:
    return jnp.broadcast_to(cast(src, out.dtype), out.capacities)


@rule(forms=lambda size, dtype: dense_form(dtype, size), weight=0)
def ramp(size: Lengths, start: Scalar, step: Scalar, *, out: Extent) -> Array:
    wide = jnp.float64 if is_inexact(out.dtype) and is_inexact(jnp.result_type(start, step)) else jnp.int64
    return cast(start, wide) + cast(out.positions(0), wide) * cast(step, wide)


@rule(aten.eye, sizes=lambda n, m: (n, n if m is None else m), weight=0)
def eye(n: Length, m: Length | None, *, out: Extent) -> Array:
    return out.positions(0) == out.positions(1)


def _evenly_spaced(start: Array, end: Array, out: Extent) -> Array:
    """Each half is measured from its own end, so that both ends are exact."""
    wide = jnp.complex128 if is_complex(out.dtype) else jnp.float64
    start, end = (cast(cast(number, out.dtype), wide) for number in (start, end))
    index, steps = out.positions(0), out.sizes[0]
    step = (end - start) / jnp.maximum(steps - 1, 1)
    return jnp.where(index < jnp.maximum(steps // 2, 1), start + step * index, end - step * (steps - 1 - index))


@rule(aten.linspace, sizes=lambda steps: (steps,), weight=0)
def linspace(start: Array, end: Array, steps: Length, *, out: Extent) -> Array:
    return _evenly_spaced(start, end, out)


@rule(aten.logspace, sizes=lambda steps: (steps,))
def logspace(start: Array, end: Array, steps: Length, base: Scalar, *, out: Extent) -> Array:
    exponents = _evenly_spaced(start, end, out)
    return jnp.power(cast(base, exponents.dtype), exponents)
