"""Looking elements up among others."""

import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form
from ...layout.shapes import Shape, require_same
from ..checks import in_range
from ..dtypes import JAX_DTYPE, cast
from ..padded import Padded
from ..pointwise import Promotable, common_dtype
from ..rule import Array, aten, rule
from .ordering import picked, sorted_elements

#: Up to this many candidates are compared with every element, and more are sorted first.
_MOST_COMPARED = 128


def insertion_points(among: Padded, values: Array, right: bool) -> Array:
    """A binary search along the last axis. A single row serves values of any shape."""
    flat = values.ravel() if among.ndim == 1 else values

    def halve(_: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = span
        middle = low + ((high - low) >> 1)
        found = picked(among.array, middle, -1)
        is_after = (low < high) & ~(found > flat if right else found >= flat)
        return jnp.where(is_after, middle + 1, low), jnp.where(is_after, high, middle)

    start = jnp.zeros(flat.shape, jnp.int32), jnp.full(flat.shape, among.sizes[-1], jnp.int32)
    return lax.fori_loop(0, among.capacities[-1].bit_length(), halve, start)[0].reshape(values.shape)


def _searched_sizes(among: Form, x: Promotable, sorter: Form | None = None) -> Shape:
    sizes = x.sizes if isinstance(x, Form) else ()
    if sorter:
        require_same(among.sizes, sorter.sizes, "searchsorted(): boundary and sorter must have the same size")
    if among.ndim > 1:
        require_same(
            among.sizes[:-1], sizes[:-1], "searchsorted(): all but the last sizes of the two tensors must match"
        )
    return sizes


def _common(among: Form, x: Promotable) -> dict[str, torch.dtype]:
    return {"common": common_dtype(among, x)}


def _search(among: Padded, x: Array, right: bool, common: torch.dtype) -> Array:
    return insertion_points(among.astype(JAX_DTYPE[common]), cast(x, JAX_DTYPE[common]), right)


@rule(aten.searchsorted, sizes=_searched_sizes, constants=_common, unused=["out_int32"], weight=16)
def searchsorted(
    among: Padded, x: Array, right: bool, side: str | None, sorter: Padded | None, common: torch.dtype
) -> Array:
    if sorter is not None:
        order = in_range(sorter, among.sizes[-1], RuntimeError, "searchsorted(): sorter index out of range")
        among = among.like(picked(among.array, order, -1))
    return _search(among, x, right or side == "right", common)


@rule(aten.bucketize, sizes=_searched_sizes, constants=_common, unused=["out_int32"], weight=16)
def bucketize(x: Array, among: Padded, right: bool, common: torch.dtype) -> Array:
    return _search(among, x, right, common)


def _element_sizes(x: Promotable) -> Shape:
    return x.sizes if isinstance(x, Form) else ()


@rule(
    aten.isin.Tensor_Tensor,
    aten.isin.Scalar_Tensor,
    sizes=_element_sizes,
    constants=_common,
    unused=["assume_unique"],
    weight=16,
)
def isin(x: Array, among: Padded, invert: bool, common: torch.dtype) -> Array:
    x, candidates = cast(x, JAX_DTYPE[common]), among.astype(JAX_DTYPE[common]).flattened()
    if candidates.capacities[0] <= _MOST_COMPARED:
        return jnp.any(candidates.where_real(x[..., None] == candidates.array, False), -1) != invert
    candidates = candidates.like(sorted_elements(candidates, 0))
    numbers = jnp.sum(candidates.where_real(~jnp.isnan(candidates.array), False))  # a NaN would mislead the search
    place = insertion_points(Padded(candidates.array, [numbers]), x, right=False)
    return ((place < numbers) & (candidates.array.at[place].get(mode="clip") == x)) != invert


@rule(aten.isin.Tensor_Scalar, sizes=_element_sizes, constants=_common, unused=["assume_unique"])
def is_equal_to(x: Array, among: Array, invert: bool, common: torch.dtype) -> Array:
    return (cast(x, JAX_DTYPE[common]) == cast(among, JAX_DTYPE[common])) != invert
