"""Looking rows up in a table, the gradient of the table, and one-hot vectors."""

import jax.numpy as jnp
import torch

from ...graph import Form, dense_form
from ...layout.shapes import Shape, require_same
from ...sizes import Size, require
from ..checks import in_range
from ..dtypes import cast, widened
from ..padded import Extent, Padded, index_dtype, take
from ..rule import Array, Length, Scalar, aten, out_of_key, rule
from .reductions import NAMED_ORDERS, norm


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


def _renormed_form(weight: Form, indices: Form) -> Form:
    require(weight.ndim == 2 and weight.dtype.is_floating_point, f"weight has to be a matrix of floats, got {weight}")
    require(indices.dtype in (torch.int32, torch.int64), f"Expected indices of int32 or int64, but got {indices}")
    return dense_form(weight.dtype, weight.sizes)


@rule(aten.embedding_renorm, forms=_renormed_form, constants=out_of_key("norm_type", *NAMED_ORDERS), weight=2)
def embedding_renorm(weight: Padded, indices: Padded, max_norm: Scalar, norm_type: float) -> Array:
    rows = in_range(indices, weight.sizes[0], IndexError, "index out of range in self", wrap=True)
    vectors = cast(take(weight.array, rows, 0), widened(weight.dtype))
    norms = norm(Padded(vectors, (*rows.shape, weight.sizes[1])), norm_type, [rows.ndim])
    vectors = cast(jnp.where(norms > max_norm, vectors * (max_norm / (norms + 1e-7)), vectors), weight.dtype)
    return weight.array.at[indices.where_real(rows, weight.capacities[0])].set(vectors, mode="drop")


@rule(forms=lambda labels, classes: dense_form(torch.int64, (*labels.sizes, classes)))
def one_hot(labels: Padded, classes: Length, *, out: Extent) -> Array:
    message = "Class values must be non-negative and smaller than num_classes."
    return in_range(labels, classes, RuntimeError, message)[..., None] == out.positions(-1)
