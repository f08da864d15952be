"""The one seam for what differs between XLA's back ends. This class is the way for an accelerator."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .dtypes import cast, widened
from .guards import EVERYWHERE, Guard
from .padded import index_dtype
from .plan import Plan

Function: TypeAlias = Callable[..., list[Array]]
Options: TypeAlias = dict[str, bool | int | str]


def dot(a: Array, b: Array, axis_a: int, axis_b: int) -> Array:
    return lax.dot_general(a, b, (([axis_a], [axis_b]), ([], [])), preferred_element_type=widened(a.dtype))


class Attention(NamedTuple):
    """What a kernel is asked. The arrays are [batch, heads, length, width], in whole blocks and padded with zeros."""

    query: Array
    key: Array
    value: Array
    #: Booleans of the sizes [batch or 1, heads or 1, queries, keys].
    mask: Array | None
    #: The true numbers of queries and of keys, for each of the batch.
    queries: Array
    keys: Array
    is_causal: bool
    scale: float


class AttentionKernel(Protocol):
    #: It takes lengths that are multiples of this.
    block: int

    def forward(self, asked: Attention) -> tuple[Array, Array]:
        """The result, and each query's log-sum-exp. Both are 0 for a query that sees no key."""

    def backward(self, asked: Attention, result: Array, log_total: Array, grad: Array) -> Sequence[Array]:
        """The gradients of the query, the key and the value."""


class Prices(NamedTuple):
    """What the budget takes things to cost, in seconds."""

    #: One element touched by one elementwise rule, which is the unit of *work*.
    element: float
    launch: float
    #: A compile, and each node in it.
    program: float
    node: float
    #: How many times sooner a draft compiles, and how many times slower it runs. None where there are no drafts.
    draft: tuple[float, float] | None = None


class Target:
    """A subclass may change how fast a method is, and never what it gives, but for rounding."""

    #: As measured on an H100.
    prices: ClassVar[Prices] = Prices(element=2e-12, launch=50e-6, program=0.05, node=0.008)
    #: What keeps this back end's compiler from a wrong answer.
    guards: ClassVar[Sequence[Guard]] = EVERYWHERE
    #: Whether it fuses a chain into each of its readers, whatever that costs (`fusion.py`).
    copies_shared_chains: ClassVar[bool] = False
    #: Whether the order of a scatter's sums differs from run to run, outside deterministic mode.
    has_races: ClassVar[bool] = False
    #: If not, the host waits on each turn of a loop whose length only the device knows.
    has_cheap_loops: ClassVar[bool] = True

    def compile_options(self, plan: Plan | None = None) -> Options:
        """With excess precision XLA drops a cast to 16 bits and back, and with it the rounding and the overflow."""
        return {"xla_allow_excess_precision": False}

    def needs_barriers_apart(self, hlo: Callable[[], str]) -> bool:
        """Given a compiled program that had barriers: whether it has to be made again (`guards/barriers.py`)."""
        return False

    def tune_process(self) -> None:
        """Called once the back end is up, unless the user has forbidden it."""

    def prefetch(self, arrays: Iterable[Array]) -> None:
        """Has small arrays follow their program to the host, so that a read is no round trip of its own."""
        for array in arrays:
            array.copy_to_host_async()

    def compiled(self, nodes: int) -> None:
        """Called after a program has been optimised."""

    def rewritten(self, program: Function, rules: Collection[str]) -> Function:
        """What to compile for a program that is made of some built-in rules."""
        return program

    def times_weight(self, x: Array, weight: Array, axis: int, is_final: bool = False) -> Array:
        """The rows of `x` times a matrix, along one of its axes. A final product may be rounded to their dtype."""
        return dot(x, weight, 1, axis)

    def outer_sums(self, a: Array, b: Array, is_final: bool = False) -> Array:
        """`a.T @ b`"""
        return dot(a, b, 0, 0)

    def column_sums(self, x: Array) -> Array:
        return cast(x, widened(x.dtype)).sum(0)

    def extremes(self, x: Array, axes: int | Sequence[int] | None, largest: bool) -> Array:
        """The maxima or minima along axes, which stay with the size 1. A NaN wins."""
        return (jnp.max if largest else jnp.min)(x, axes, keepdims=True)

    def correctly_rounded(self, function: Callable[..., Array], *operands: Array) -> Array:
        """A quotient or a square root, to the last bit."""
        return function(*operands)

    def attention_kernel(self, dtype: np.dtype, width: int, has_mask: bool) -> AttentionKernel | None:
        return None

    def convolution_dtype(self, dtype: np.dtype) -> np.dtype:
        """An accelerator adds up in float32 in any case. Asked for a wider result, XLA would widen the operands."""
        return dtype

    def bands(self, batch: int, rows: int, span: int) -> int:
        """Into how many bands of rows each image is cut for a convolution's weight gradient."""
        return 1

    def kept_positions(self, mask: Array, capacity: int) -> Array:
        """Where a flat mask is true, in order. Past their number the result is garbage."""
        dtype = index_dtype(len(mask))
        ranks = jnp.where(mask, jnp.cumsum(mask, dtype=dtype) - 1, capacity)
        return jnp.zeros(capacity, dtype).at[ranks].set(lax.iota(dtype, len(mask)), mode="drop")

    def top_positions(self, keys: Array, count: int) -> Array:
        """Of the largest int32 keys along the last axis. As floats, a GPU would misplace some (openxla/xla#48119)."""
        return lax.top_k(keys, count)[1]

    def sorted(self, keys: Array, axis: int) -> Array:
        return lax.sort(keys, axis, is_stable=False)

    def sorting_positions(self, keys: Array, axis: int) -> Array:
        """The positions that sort int64 keys, with equal ones in their order."""
        return lax.sort((keys, lax.broadcasted_iota(jnp.int32, keys.shape, axis)), axis, is_stable=True)[1]
