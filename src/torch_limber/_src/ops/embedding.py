"""Looking rows up in a table, and the gradient of the table."""

import jax.numpy as jnp

from ..graph import Form
from ..layout.shapes import Shape, require_same
from ..sizes import Size
from .checks import in_range
from .dtypes import cast, widened
from .padded import Extent, Padded, index_dtype, take
from .rule import Array, Length, aten, rule


def _looked_up(weight: Form, indices: Form) -> Shape:
    return (*indices.sizes, *weight.sizes[1:])


@rule(aten.embedding, sizes=_looked_up, unused=["padding_idx", "scale_grad_by_freq", "sparse"], weight=2)
def embedding(weight: Padded, indices: Padded) -> Array:
    rows = in_range(indices, weight.sizes[0], IndexError, "index out of range in self")
    return take(weight.array, cast(rows, index_dtype(weight.capacities[0])), 0)


def _table_sizes(grad: Form, indices: Form, num_weights: Size) -> Shape:
    require_same(grad.sizes[:-1], indices.sizes, f"the gradient {grad} does not match the indices {indices}")
    return num_weights, grad.sizes[-1]


@rule(aten.embedding_dense_backward, sizes=_table_sizes, weight=4)
def embedding_backward(
    grad: Array, indices: Padded, num_weights: Length, padding_idx: Length, scale_grad_by_freq: bool, *, out: Extent
) -> Array:
    nowhere, dtype = out.capacities[0], widened(out.dtype)
    rows = indices.where_real(jnp.where(indices.array == padding_idx, nowhere, indices.array), nowhere)

    def totals(values: Array, *width: int) -> Array:
        place = jnp.zeros((nowhere, *width), dtype).at[cast(rows, index_dtype(nowhere))]
        return place.add(cast(values, dtype), mode="drop", wrap_negative_indices=False)

    table = totals(grad, grad.shape[-1])
    return table / jnp.maximum(totals(jnp.ones(()), 1), 1) if scale_grad_by_freq else table
