"""XLA's known faults, each with its report and its guard. A test for each says when XLA no longer needs it.

A rewrite that XLA makes on purpose has no report, and names its place in `algebraic_simplifier.cc` instead.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from .origins import Origin
from .rewriting import Guard, Remedy, Step

Picked: TypeAlias = Iterable[Origin]

#: YNNPACK, to which the CPU back end hands reductions and what is around them, leaves smaller arrays alone.
_LEAST_FOR_YNNPACK = 4096
#: No program counts on this many terms to cancel exactly.
_LONG_SUM = 32
_SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


def stored(x: Array) -> Array:
    """Written to memory before anything reads it."""
    return lax.optimization_barrier(x)


def sealed(x: Array) -> Array:
    """No pattern matches across this, and YNNPACK stops at it. A real number still fuses."""
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1:
        return rounded(x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return lax.clamp(x.dtype.type(jnp.iinfo(x.dtype).min), x, x.dtype.type(jnp.iinfo(x.dtype).max))
    return stored(x)


def sealed_for_free(x: Array) -> Array:
    """The same, at no cost, for the CPU alone. A GPU's compiler sees that it changes nothing, and removes it."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return sealed(x)


def rounded(x: Array) -> Array:
    """Not even LLVM sees through this, so it cannot make a product part of a fused multiply-add. It still fuses.

    It changes the last bit of one NaN. A test for NaN would not do: LLVM knows that `iota * 0.3` is none.
    """
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(rounded(x.real), rounded(x.imag))
    if x.dtype.itemsize == 8:  # a TPU's float64 has no bits to take
        return lax.platform_dependent(x, tpu=lambda x: x, default=_through_bits)
    return _through_bits(x) if x.dtype.itemsize > 1 else x


def _through_bits(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.min(bits, bits.dtype.type(jnp.iinfo(bits.dtype).max - 1)), x.dtype)


def placed(x: Array) -> Array:
    """Each element seems to depend on its position, so this is no broadcast. It still fuses."""
    positions = sum(lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in range(x.ndim))
    return lax.select(positions == -1, lax.full_like(x, jnp.nan), x)


def guard(remedy: Remedy, *primitives: str) -> Callable[[Callable[[Step], Picked]], Guard]:
    return lambda picks: Guard(primitives, remedy, picks)


def _inexact(operands: Sequence[Origin], *kinds: str) -> list[Origin]:
    return [x for x in operands if x.may_be(*kinds) and x.is_inexact and x.number is None]


@guard(stored, "dynamic_update_slice", *_SCATTERS)
def writes_that_read_their_buffer(step: Step) -> Picked:
    """openxla/xla#49176, jax-ml/jax#7461: a write runs in place while its own kernel still reads the old elements."""
    buffer, *others = step.operands
    if buffer.number is not None:
        return ()
    others = others if step.primitive in _SCATTERS else others[:1]
    return [x for x in others if x.number is None and (x.sources & buffer.sources or not buffer.sources)]


@guard(sealed, "add")
def sums_moved_into_a_write(step: Step) -> Picked:
    """`HandleAdd`: `x + scatter_add(zeros, terms)` adds each term to `x` in place, where small ones are lost."""
    return [x for x in step.operands if x.may_be("scatter", "scatter-add", "dynamic_update_slice")]


@guard(sealed, "add", "sub")
def constants_added_up(step: Step) -> Picked:
    """`HandleAdd`: `(x + c) - c` becomes `x`."""
    return [x for x in _inexact(step.operands, "offset") if step.others(x)[0].may_be("constant")]


@guard(stored, "add")
def zeros_not_added(step: Step) -> Picked:
    """`HandleAdd`: `x + 0.0` becomes `x`, and so a negative zero stays negative."""
    return [x for x in step.operands if x.number == 0 and x.is_inexact and not x.aval.shape]


@guard(sealed, "mul", "div", "square", "integer_pow")
def constants_multiplied_out(step: Step) -> Picked:
    """`HandleMultiply`: `(x * 1e30) * 1e-30` no longer overflows, and `(x * 1e30) * 1e30` always does."""
    return _inexact(step.operands, "scaled")


@guard(sealed, "mul", "div", "dot_general")
def masks_that_select(step: Step) -> Picked:
    """`HandleMultiply`: `x * mask` becomes a selection, which hides an infinity or a NaN."""
    return _inexact(step.operands, "mask")


_INVERSES = {
    "log": ("exp", "pow", "sqrt", "rsqrt"),
    "sqrt": ("square",),
    "rsqrt": ("pow", "div"),
    "pow": ("exp", "sqrt", "rsqrt", "div"),
    "integer_pow": ("exp", "sqrt", "rsqrt", "div"),
    "square": ("exp", "sqrt", "rsqrt"),
}


@guard(sealed, *_INVERSES)
def inverses_cancelled(step: Step) -> Picked:
    """openxla/xla#42732, jax-ml/jax#37919: `log(exp(x))` and `sqrt(x * x)` lose an overflow, and `log(pow)` a NaN."""
    return _inexact(step.operands[:1], *_INVERSES[step.primitive])


@guard(sealed, "mul")
def powers_merged(step: Step) -> Picked:
    """openxla/xla#48186: `exp(x) * exp(y)` becomes `exp(x + y)`, and `sqrt(x) * sqrt(x)` becomes `x`."""
    return step.operands[:1] if len(_inexact(step.operands, "exp", "sqrt", "rsqrt")) == 2 else ()


@guard(sealed, "div")
def quotients_rearranged(step: Step) -> Picked:
    """`HandleDivide`: `(x / y) / z` becomes `x / (y * z)`, and `x / exp(y)` becomes `x * exp(-y)`."""
    return _inexact(step.operands[:1], "div") + _inexact(step.operands[1:], "div", "exp", "pow", "sqrt", "rsqrt")


@guard(placed, "div")
def divisors_inverted(step: Step) -> Picked:
    """`HandleDivide`: a broadcast divisor becomes its reciprocal, which makes 49 / 49 < 1, and 3e38 / 3e38 = 0."""
    return [x for x in step.operands[1:] if x.is_broadcast and x.is_inexact]


@guard(sealed, "abs", "lt", "le", "gt", "ge")
def signs_assumed(step: Step) -> Picked:
    """`IsNonNegative`: `abs(x) >= 0` holds for a NaN, and `abs(x * x)` is `x * x` for an integer that has wrapped."""
    if step.primitive != "abs" and not any(x.may_be("constant") and x.number in (None, 0) for x in step.operands):
        return ()
    unsigned = [x for x in step.operands if x.may_be("abs", "square")]
    if step.primitive in ("le", "ge"):
        return unsigned + _inexact(step.operands, "exp", "max", "select_n")
    return [x for x in unsigned if not x.is_inexact]


#: These add to an operand, or XLA's formulas for them do. A scan of one turn is inlined, and its body has no guards.
_SUMS = (
    *("add", "sub", "scatter-add", "scatter-sub", "cumsum", "reduce_window_sum", "reduce_sum"),
    *("log1p", "asin", "acos", "acosh", "atanh", "lgamma", "digamma", "scan"),
)


@guard(rounded, *_SUMS)
def products_left_unrounded(step: Step) -> Picked:
    """jax-ml/jax#37234, #38609: one kernel rounds a product, and another makes it part of a fused multiply-add.

    It then has two values, so `1 - (x * c) ** 2` can be negative where `x * c` is 1, and `y - y.max()` far from 0.
    A long sum of a large array stays in one kernel of YNNPACK's, since its order moves it more than this would.
    """
    size = step.operands[0].aval.size
    is_long = step.primitive == "reduce_sum" and size >= max(_LEAST_FOR_YNNPACK, _LONG_SUM * step.result.aval.size)
    return () if is_long else [x for x in step.operands if x.is_product and x.is_inexact]


@guard(stored, "atan2")
def angles_of_nothing(step: Step) -> Picked:
    """openxla/xla#44705: where it finds out late that both operands are 0, the compiler takes `atan2` to be NaN."""
    return [x for x in step.operands if x.number is None][:1]


@guard(sealed, "conv_general_dilated")
def crops_undone(step: Step) -> Picked:
    """openxla/xla#48715: a negative padding cancels a convolution's own, which then reads what was cut off.

    The CPU back end makes a slice of such a padding first, but a back end is free not to.
    """
    return [x for x in step.operands if x.may_be("cropped")]


@guard(sealed, "mul", "div")
def biases_left_unscaled(step: Step) -> Picked:
    """jax-ml/jax#39336: on a GPU, `(a @ b + bias) * c` scales only the product."""
    return [x for x in _inexact(step.operands, "biased") if step.others(x)[0].may_be("constant")]


@guard(stored, "dynamic_slice")
def starts_swapped(step: Step) -> Picked:
    """openxla/xla#49119: on a GPU, a kernel that writes one slice and then reads another mixes up their starts."""
    return [x for x in step.operands[:1] if x.may_be("dynamic_update_slice")]


@guard(sealed, "reduce_sum", "mul")
def sums_of_a_high_rank(step: Step) -> Picked:
    """jax-ml/jax#39257, #40412: YNNPACK adds two axes to a sum of products, and crashes if that makes more than 8."""
    x = step.result if step.primitive == "mul" else step.operands[0]
    return [x] if x.aval.ndim > 6 and x.is_inexact else ()


@guard(stored, "dot_general")
def products_fused_into_a_sum(step: Step) -> Picked:
    """jax-ml/jax#39103: where YNNPACK both multiplies two matrices and sums the result, its last tile can be wrong."""
    return [step.result] if step.result.aval.size >= _LEAST_FOR_YNNPACK else ()


@guard(sealed, "add", "sub", "mul", "div", "neg", "abs", "square", "integer_pow", "convert_element_type")
def bytes_saturated(step: Step) -> Picked:
    """In YNNPACK an integer of 8 bits stops at its limits, where it should wrap, as in `(x * x).amax()`."""
    values = (*step.operands, step.result)
    are_bytes = all(x.aval.dtype in (jnp.int8, jnp.uint8) for x in values)
    return [x for x in values if x.number is None] if are_bytes else ()


@guard(sealed, "max", "min")
def nans_clamped_away(step: Step) -> Picked:
    """YNNPACK's maximum and minimum drop a NaN, so they must not join a reduction, as in `x.relu().sum()`."""
    return [x for x in (*step.operands, step.result) if x.number is None and x.is_inexact]


def extremes_with_nan(extremes: Array, x: Array, axes: int | Sequence[int] | None) -> Array:
    """YNNPACK's reductions drop a NaN too. A softmax finds it again in its sum, so only the rules that need to ask."""
    if x.size < _LEAST_FOR_YNNPACK or not jnp.issubdtype(x.dtype, jnp.floating):
        return extremes
    return jnp.where(jnp.isnan(abs(x).sum(axes, keepdims=True)), jnp.nan, extremes)


EVERYWHERE = (
    writes_that_read_their_buffer,
    sums_moved_into_a_write,
    constants_added_up,
    zeros_not_added,
    constants_multiplied_out,
    masks_that_select,
    inverses_cancelled,
    powers_merged,
    quotients_rearranged,
    divisors_inverted,
    signs_assumed,
    products_left_unrounded,
    angles_of_nothing,
    crops_undone,
    biases_left_unscaled,
    starts_swapped,
)
ON_THE_CPU = (
    sums_of_a_high_rank,
    products_fused_into_a_sum,
    bytes_saturated,
    nans_clamped_away,
)
