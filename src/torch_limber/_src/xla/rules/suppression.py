"""Non-maximum suppression: a box is dropped if it overlaps a better one that was kept."""

import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form, dense_form
from ...sizes import Size, require, require_equal
from ..backend import target
from ..dtypes import cast, widened
from ..guards import rounded
from ..padded import Integer, Padded, refit, take
from ..rule import Array, Length, Scalar, rule
from .ordering import ranked, sorting_positions

#: Boxes are compared this many with this many, so memory stays linear in their number.
_TILE = 256


def _overlaps(one: Array, other: Array, threshold: Array) -> Array:
    """For each pair, whether intersection over union passes the threshold. A box is a column of four rows."""
    a, b = one[:, :, None], other[:, None, :]
    width, height = (jnp.maximum(jnp.minimum(a[i + 2], b[i + 2]) - jnp.maximum(a[i], b[i]), 0) for i in (0, 1))
    area_a, area_b = (rounded((box[2] - box[0]) * (box[3] - box[1])) for box in (a, b))
    shared = rounded(width * height)
    return shared / (area_a + area_b - shared) > threshold


def _among_themselves(boxes: Array, is_candidate: Array, threshold: Array) -> Array:
    """Each round settles at least one more box, and as a rule a few rounds settle all."""
    rank = lax.iota(jnp.int32, len(is_candidate))
    beats = _overlaps(boxes, boxes, threshold) & (rank[:, None] < rank)

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        is_kept = is_candidate & ~(state[0][:, None] & beats).any(0)
        return is_kept, (is_kept != state[0]).any()

    return lax.while_loop(lambda state: state[1], again, (is_candidate, jnp.asarray(True)))[0]


def _kept(boxes: Array, count: Integer, threshold: Array) -> Array:
    """Which of the first `count` boxes are kept, when the better come first. The padding costs nothing."""
    capacity = boxes.shape[1]
    if capacity <= _TILE:
        return _among_themselves(boxes, lax.iota(jnp.int32, capacity) < count, threshold)
    tiles = refit(boxes, (4, -(-capacity // _TILE) * _TILE)).reshape(4, -1, _TILE).swapaxes(0, 1)

    def settle(tile: Array, kept: Array) -> Array:
        def without_the_beaten(earlier: Array, is_left: Array) -> Array:
            return is_left & ~(kept[earlier][:, None] & _overlaps(tiles[earlier], tiles[tile], threshold)).any(0)

        is_left = lax.fori_loop(0, tile, without_the_beaten, tile * _TILE + lax.iota(jnp.int32, _TILE) < count)
        return kept.at[tile].set(_among_themselves(tiles[tile], is_left, threshold))

    return lax.fori_loop(0, -(-count // _TILE), settle, jnp.zeros((len(tiles), _TILE), bool)).ravel()[:capacity]


def _rounded_down(number: Scalar, like: Array) -> Array:
    """What exceeds this in a narrow dtype exceeds `number` in float64, which is how the CPU compares."""
    near = cast(number, like.dtype)
    return jnp.where(cast(near, jnp.float64) > number, jnp.nextafter(near, -jnp.inf), near)


def _survivor_forms(boxes: Form, scores: Form) -> list[Form]:
    require(boxes.ndim == 2, f"boxes should be a 2d tensor, got {boxes.ndim}D")
    require_equal(boxes.sizes[1], 4, f"boxes should have 4 elements in dimension 1, got {boxes.sizes[1]}")
    require(scores.ndim == 1, f"scores should be a 1d tensor, got {scores.ndim}D")
    require_equal(boxes.sizes[0], scores.sizes[0], f"nms needs one score for each box, but got {boxes} and {scores}")
    if not boxes.dtype.is_floating_point or scores.dtype.is_complex:
        raise NotImplementedError(f"nms is not implemented for boxes of {boxes.dtype} and scores of {scores.dtype}")
    return [dense_form(torch.int64, boxes.sizes[:1]), dense_form(torch.int64, ())]


@rule(forms=_survivor_forms, weight=128)
def survivors(boxes: Padded, scores: Padded, threshold: Scalar) -> tuple[Array, Array]:
    """The positions of the boxes that are kept, from the best down and then garbage; and how many they are."""
    order = sorting_positions(ranked(scores, 0, descending=True), 0)
    columns = take(cast(boxes.array[:, :4], widened(boxes.dtype)), order, 0).T
    is_kept = _kept(columns, boxes.sizes[0], _rounded_down(threshold, columns))
    return take(order, target().kept_positions(is_kept, len(order)), 0), is_kept.sum()


def _leading_form(x: Form, count: Size) -> Form:
    return dense_form(x.dtype, [count])


@rule(forms=_leading_form, weight=0)
def leading(x: Array, count: Length) -> Array:
    """A vector's first elements. A slice would have the size `min(count, len(x))`, and be a view."""
    return x
