"""XLA's collectives, each as a program of its own.

A message is a matrix whose rows all have the same capacity on every rank. Nothing else is in the program, so ranks may
pad, cut and run again as they please between two collectives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ... import caches
from ...policy import capacity
from .. import report
from ..exchanges import Worker

_RANKS = "ranks"
_LEAST_CAPACITY = 1 << 10

#: Each reduction's name in NumPy, and in JAX.
_COMBINE = {
    **{"sum": "add", "avg": "add", "max": "maximum", "min": "minimum", "product": "multiply"},
    **{"band": "bitwise_and", "bor": "bitwise_or", "bxor": "bitwise_xor"},
}


def room_for(length: int) -> int:
    """A row's capacity. Short rows share a few programs, and long ones waste little."""
    return max(capacity.rung(length, 1 if length <= 1 << 16 else 8), _LEAST_CAPACITY)


def all_gather(rows: jax.Array, _: str) -> jax.Array:
    return lax.all_gather(rows, _RANKS, tiled=True)


def all_to_all(rows: jax.Array, _: str) -> jax.Array:
    return lax.all_to_all(rows, _RANKS, 0, 0, tiled=True)


def combined(rows: Any, how: str, numpy: Any = jnp) -> Any:
    """Reduces a matrix to one row."""
    total = functools.reduce(getattr(numpy, _COMBINE[how]), rows)[None]
    return _finished(total, how, len(rows), numpy)


def _finished(total: Any, how: str, count: int, numpy: Any = jnp) -> Any:
    if how != "avg":
        return total
    is_whole = numpy.issubdtype(total.dtype, np.integer)
    return (numpy.sign(total) * (abs(total) // count) if is_whole else total / count).astype(total.dtype)


def _is_native(rows: jax.Array, how: str) -> bool:
    """XLA's own maximum and minimum may drop a NaN, and a TPU may lack them for integers."""
    return _COMBINE[how] == "add" and rows.dtype != np.bool_


def all_reduce(rows: jax.Array, how: str) -> jax.Array:
    if _is_native(rows, how):
        return _finished(lax.psum(rows, _RANKS), how, lax.axis_size(_RANKS))
    return combined(all_gather(rows, how), how)


def reduce_scatter(rows: jax.Array, how: str) -> jax.Array:
    if _is_native(rows, how):
        return _finished(lax.psum_scatter(rows, _RANKS, tiled=True), how, len(rows))
    return combined(all_to_all(rows, how), how)


def broadcast(rows: jax.Array, _: str) -> jax.Array:
    """All ranks but one give zeros. Adding the bits keeps what adding the numbers would not: -0.0 and denormals."""
    if rows.dtype == np.bool_:
        return lax.psum(rows.astype(np.uint8), _RANKS).astype(np.bool_)
    bits = lax.bitcast_convert_type(rows, np.dtype(f"uint{8 * rows.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.psum(bits, _RANKS), rows.dtype)


Collective = Callable[[jax.Array, str], jax.Array]


class Clique:
    """Some devices, one in each process, in the order of their ranks."""

    def __init__(self, device_ids: Sequence[int]) -> None:
        by_id = {device.id: device for device in jax.devices()}
        self._sharding = NamedSharding(Mesh(np.array([by_id[i] for i in device_ids]), (_RANKS,)), PartitionSpec(_RANKS))
        self._size = len(device_ids)
        self._worker = Worker()

    def run(self, collective: Collective, how: str, rows: jax.Array, seconds: float) -> jax.Array:
        """Runs a collective and waits for it. That takes another thread, since XLA's wait has no timeout."""
        shape = (self._size * rows.shape[0], rows.shape[1])
        program = _program(self._sharding, collective, how, shape, rows.dtype)
        with jax.enable_x64(True):
            whole = jax.make_array_from_single_device_arrays(shape, self._sharding, [rows])
        report.log.totals["run"] += 1
        return self._worker.submit(functools.partial(_execute, program, whole)).result(seconds)


def _execute(program: Any, whole: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return program(whole).addressable_data(0).block_until_ready()


@caches.lru()
def _program(sharding: NamedSharding, collective: Collective, how: str, shape: tuple[int, int], dtype: Any) -> Any:
    specs: dict[str, Any] = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    on_each = jax.shard_map(lambda rows: collective(rows, how), mesh=sharding.mesh, check_vma=False, **specs)
    report.log.totals["compile"] += 1
    with jax.enable_x64(True):
        return jax.jit(on_each).lower(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)).compile()
