"""The ways that are quicker on XLA's CPU back end."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ... import tuning
from ..dtypes import cast, highest, widened
from ..guards import EVERYWHERE, ON_THE_CPU, barriers, extremes_with_nan
from ..guards.faults import sealed, sealed_for_free
from ..padded import index_dtype
from ..plan import Plan
from ..target import Function, Options, Prices, Target, dot
from . import process, transposes

_OPTIONS: Options = {
    # YNNPACK's reductions need no compiling and its products are quick, but Eigen's convolutions are quicker.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # This pass would drop the barriers that break up long chains.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
#: These make a small compile several times quicker, and its loops about that much slower.
_DRAFT_OPTIONS: Options = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_experimental_ynn_fusion_type": "",
}
#: The compile of a program with fewer nodes leaves little memory behind.
_SMALL = 128
#: Each part of a program is compiled in a thread, and takes mappings of its own.
_NODES_FOR_A_THREAD = 40
#: The newer emitters are slower to compile, but compile equal kernels once. That pays where each call comes this often.
_REPEATS = 12
#: The CPU back end finds a kernel's gradient for this many images at once, and is up to three times slower for fewer.
_LANES = 8
#: From this many keys of 64 bits on, it pays to look whether they need them all.
_LEAST_TO_NARROW = 1024
_HALVES = jnp.bfloat16, jnp.float16
#: So many elements of a weight fit in the second-level cache as float32.
_BLOCK = 1 << 16


def _times_half(x: Array, weight: Array, axis: int) -> Array:
    """XLA would first copy the whole weight to float32, unless that is in bfloat16 and there are several rows."""
    if weight.dtype == jnp.bfloat16:
        rows = lax.optimization_barrier(jnp.concatenate([x, x])) if len(x) == 1 else x
        return lax.optimization_barrier(dot(rows, weight, 1, axis))[: len(x)]
    width, wide = weight.shape[1 - axis], cast(x, jnp.float32)
    step = min(max(_BLOCK // x.shape[1], 16), width)

    def with_block(index: Array, result: Array) -> Array:
        """The last block is moved back to fit."""
        block = cast(lax.dynamic_slice_in_dim(weight, index * step, step, 1 - axis), jnp.float32)
        return lax.dynamic_update_slice_in_dim(result, dot(wide, block, 1, axis), index * step, 1)

    return lax.fori_loop(0, math.ceil(width / step), with_block, jnp.zeros((len(x), width), jnp.float32))


class Cpu(Target):
    prices = Prices(element=0.1e-9, launch=40e-6, program=0.03, node=0.005, draft=(3, 30))
    guards = tuple(g._replace(remedy=sealed_for_free) if g.remedy is sealed else g for g in EVERYWHERE + ON_THE_CPU)
    copies_shared_chains = True

    def compile_options(self, plan: Plan | None = None) -> Options:
        options = super().compile_options() | _OPTIONS
        if plan and (plan.is_draft or plan.is_piece):
            nodes, patterns = plan.grouping.graph.node_count, plan.grouping.graph.patterns
            options["xla_cpu_parallel_codegen_split_count"] = min(1 + nodes // _NODES_FOR_A_THREAD, 32)
            options["xla_cpu_use_fusion_emitters"] = len(patterns) > _REPEATS * len(set(patterns))
        return options | _DRAFT_OPTIONS if plan and plan.is_draft else options

    def needs_barriers_apart(self, hlo: Callable[[], str]) -> bool:
        return barriers.may_overwrite_an_operand(hlo())

    def tune_process(self) -> None:
        if tuning.on.kept_memory:
            process.keep_freed_memory()
        if tuning.on.yielding_threads:
            process.yield_to_python()

    def prefetch(self, arrays: Iterable[Array]) -> None:
        pass

    def compiled(self, nodes: int) -> None:
        if nodes >= _SMALL:
            process.return_freed_memory()

    def rewritten(self, program: Function, rules: Collection[str]) -> Function:
        has_images = tuning.on.transposes and "aten.convolution" in rules
        return transposes.carried_forward(program, self.column_sums) if has_images else program

    def times_weight(self, x: Array, weight: Array, axis: int, is_final: bool = False) -> Array:
        if len(x) <= min(weight.shape) // 3 and weight.dtype in _HALVES:
            return _times_half(x, weight, axis)
        is_short = axis == 1 and 1 < len(x) <= min(weight.shape) // 3  # the right operand is repacked on each call
        return lax.optimization_barrier(dot(weight, x, 1, 1)).T if is_short else dot(x, weight, 1, axis)

    def outer_sums(self, a: Array, b: Array, is_final: bool = False) -> Array:
        """A left operand is slow to read down its columns, so that is the narrower."""
        is_wide = a.shape[1] > b.shape[1] and len(a) >= 3 * b.shape[1]
        return lax.optimization_barrier(dot(b, a, 0, 0)).T if is_wide else dot(a, b, 0, 0)

    def column_sums(self, x: Array) -> Array:
        """As a product with ones, which is several times faster than a reduction down the rows."""
        wide = cast(x, widened(x.dtype))
        return lax.dot_general(jnp.ones(len(x), wide.dtype), wide, (([0], [0]), ([], [])), lax.Precision.HIGHEST)

    def extremes(self, x: Array, axes: int | Sequence[int] | None, largest: bool) -> Array:
        return extremes_with_nan(super().extremes(x, axes, largest), x, axes)

    def convolution_dtype(self, dtype: np.dtype) -> np.dtype:
        return widened(dtype)

    def bands(self, batch: int, rows: int, span: int) -> int:
        bands = _LANES // math.gcd(batch, _LANES)
        return bands if batch < _LANES <= rows // span and rows % bands == 0 else 1

    def kept_positions(self, mask: Array, capacity: int) -> Array:
        """A loop this small becomes one kernel, and that is five times quicker than a scan and a scatter."""
        dtype = index_dtype(len(mask))

        def visit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Writes each position to the next free place, and moves on from there if the mask keeps the position."""
            position, count, found = state
            is_kept = lax.dynamic_index_in_dim(mask, position, keepdims=False, allow_negative_indices=False)
            found = lax.dynamic_update_index_in_dim(found, position, count, 0, allow_negative_indices=False)
            return position + 1, count + is_kept, found

        start = cast(0, dtype), cast(0, dtype), jnp.zeros(capacity + 1, dtype)
        return lax.while_loop(lambda state: state[0] < len(mask), visit, start)[2][:capacity]

    def top_positions(self, keys: Array, count: int) -> Array:
        """There is a partial sort for float32 alone, and it orders every pattern of bits."""
        bits = jnp.where(keys < 0, keys ^ highest(keys.dtype), keys)
        return lax.top_k(lax.bitcast_convert_type(bits, jnp.float32), count)[1]

    def sorted(self, keys: Array, axis: int) -> Array:
        return lax.sort(keys, axis, is_stable=True)  # here the stable sort is the quicker

    def sorting_positions(self, keys: Array, axis: int) -> Array:
        """Most int64 keys lie close enough together to leave room for a position. Only the padding is far off."""
        in_pairs = functools.partial(super().sorting_positions, keys, axis)
        if keys.size < _LEAST_TO_NARROW:
            return in_pairs()
        bits = keys.shape[axis].bit_length()
        rises, most = cast(keys - keys.min(), jnp.uint64), jnp.uint64((1 << 64 - bits) - 1)

        def as_one() -> Array:
            packed = jnp.minimum(rises, most) << bits | lax.broadcasted_iota(jnp.uint64, keys.shape, axis)
            return cast(self.sorted(packed, axis) & (1 << bits) - 1, jnp.int32)

        return lax.cond(((rises < most) | (keys == highest(keys.dtype))).all(), as_one, in_pairs)
