"""PyTorch's order of elements, as integers: NaN is above everything, and the two zeros are equal.

XLA sorts and reduces one array of integers several times faster than floats with their positions beside them. So a key
of 32 bits shares an int64 with its position, which also settles ties in favour of the first.
"""

import jax.numpy as jnp
from jax import lax

from ..backend import target
from ..dtypes import cast, highest, is_float, lowest, widened
from ..padded import Padded
from ..rule import Array

_POSITION_BITS = 32
#: Up to this many of the first positions are found by one pass each.
_MOST_PASSES = 4


def _unsign(bits: Array) -> Array:
    """Between sign-and-magnitude and two's complement, either way."""
    return jnp.where(bits < 0, bits ^ highest(bits.dtype), bits)


def keys_of(array: Array) -> Array:
    """An int32 or an int64 for each element, in the same order."""
    integer = jnp.int64 if array.dtype.itemsize > 4 else jnp.int32
    if is_float(array.dtype):
        array = cast(array, widened(array.dtype))
        keys = jnp.where(array == 0, 0, _unsign(lax.bitcast_convert_type(array, integer)))
        return jnp.where(jnp.isnan(array), highest(integer), keys)
    is_wide_unsigned = array.dtype in (jnp.uint32, jnp.uint64)
    return cast(array, integer) ^ lowest(integer) if is_wide_unsigned else cast(array, integer)


def ranked(x: Padded, axis: int, descending: bool = False) -> Array:
    """Keys that rise in the order wanted along an axis, with the padding last."""
    keys = keys_of(x.array)
    return x.where_real(~keys if descending else keys, highest(keys.dtype), along=axis)


def _packed(keys: Array, axis: int) -> Array:
    return cast(keys, jnp.int64) << _POSITION_BITS | lax.broadcasted_iota(jnp.int64, keys.shape, axis)


def _unpacked(packed: Array) -> Array:
    return cast(packed, jnp.int32)


def sorting_positions(keys: Array, axis: int) -> Array:
    """The positions that sort the keys, with equal ones in their order."""
    if keys.dtype == jnp.int32:
        return _unpacked(target().sorted(_packed(keys, axis), axis))
    return target().sorting_positions(keys, axis)


def first_positions(keys: Array, axis: int, count: int) -> Array:
    """The first `count` of the sorting positions."""
    count = min(count, keys.shape[axis])
    if keys.dtype != jnp.int32:
        if count == 1:
            return jnp.expand_dims(lax.argmin(keys, axis, jnp.int32), axis)
        return lax.slice_in_dim(sorting_positions(keys, axis), 0, count, axis=axis)
    if count > _MOST_PASSES:
        return jnp.moveaxis(target().top_positions(jnp.moveaxis(~keys, axis, -1), count), -1, axis)
    packed = _packed(keys, axis)
    found = [jnp.min(packed, axis, keepdims=True)]
    while len(found) < count:
        found.append(jnp.min(jnp.where(packed > found[-1], packed, highest(jnp.int64)), axis, keepdims=True))
    return _unpacked(lax.concatenate(found, axis))


def extreme_keys(x: Padded, axis: int, largest: bool) -> Array:
    """Keys that are least at a maximum, or at a minimum. A NaN counts as either."""
    keys = ranked(x, axis, descending=largest)
    if largest or not is_float(x.dtype):
        return keys
    return jnp.where(x.where_real(jnp.isnan(x.array), False, along=axis), lowest(keys.dtype), keys)


def sorted_elements(x: Padded, axis: int) -> Array:
    """The elements in rising order, for when their positions are not wanted. A negative zero loses its sign."""
    if not is_float(x.dtype):
        return target().sorted(x.filled(highest(x.dtype), along=axis), axis)
    keys = target().sorted(ranked(x, axis), axis)
    return cast(lax.bitcast_convert_type(_unsign(keys), widened(x.dtype)), x.dtype)


def picked(array: Array, positions: Array, axis: int) -> Array:
    return jnp.take_along_axis(array, positions, axis, mode="clip")
