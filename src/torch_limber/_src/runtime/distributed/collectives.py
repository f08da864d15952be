"""XLA's collectives, each as a program of its own.

A message is a matrix whose rows all have the same capacity on every rank. Nothing else is in the program, so ranks may
pad, cut and run again as they please between two collectives.
"""

import concurrent.futures
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ... import caches, interrupts
from ...policy import capacity
from ...xla import backend
from .. import report

_RANKS = "ranks"
_LEAST_CAPACITY = 1 << 10

_NATIVE: dict[str, Callable[..., jax.Array]] = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}
_COMBINE: dict[str, Callable[..., jax.Array]] = {
    "sum": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "product": jnp.multiply,
    "band": jnp.bitwise_and,
    "bor": jnp.bitwise_or,
    "bxor": jnp.bitwise_xor,
}


def room_for(length: int) -> int:
    """A row's capacity. Short rows share a few programs, and long ones waste little."""
    return max(capacity.rung(length, 1 if length <= 1 << 16 else 8), _LEAST_CAPACITY)


def all_gather(rows: jax.Array, _: str) -> jax.Array:
    return lax.all_gather(rows, _RANKS, tiled=True)


def all_to_all(rows: jax.Array, _: str) -> jax.Array:
    return lax.all_to_all(rows, _RANKS, 0, 0, tiled=True)


def all_reduce(rows: jax.Array, how: str) -> jax.Array:
    # XLA's own maximum and minimum drop a NaN or keep it, depending on the order of the ranks.
    if how in _NATIVE and rows.dtype != np.bool_ and (how == "sum" or jnp.issubdtype(rows.dtype, jnp.integer)):
        return _NATIVE[how](rows, _RANKS)
    return functools.reduce(_COMBINE[how], all_gather(rows, how))[None]


def reduce_scatter(rows: jax.Array, how: str) -> jax.Array:
    if how == "sum" and rows.dtype != np.bool_:
        return lax.psum_scatter(rows, _RANKS, tiled=True)
    return functools.reduce(_COMBINE[how], all_to_all(rows, how))[None]


def broadcast(rows: jax.Array, _: str) -> jax.Array:
    """All ranks but one give zeros. Adding the bits keeps what adding the numbers would not: -0.0 and denormals."""
    if rows.dtype == np.bool_:
        return lax.psum(rows.astype(np.uint8), _RANKS).astype(np.bool_)
    bits = lax.bitcast_convert_type(rows, np.dtype(f"uint{8 * rows.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.psum(bits, _RANKS), rows.dtype)


Collective = Callable[[jax.Array, str], jax.Array]


class Lost(RuntimeError):
    """A collective did not finish."""


class Clique:
    """Some devices, one in each process, in the order of their ranks."""

    def __init__(self, device_ids: Sequence[int]) -> None:
        by_id = {device.id: device for device in jax.devices()}
        self._sharding = NamedSharding(Mesh(np.array([by_id[i] for i in device_ids]), (_RANKS,)), PartitionSpec(_RANKS))
        self._size = len(device_ids)
        self._lost: str | None = None
        self._jobs: queue.SimpleQueue[Any] | None = None

    def run(self, collective: Collective, how: str, rows: Any, seconds: float) -> jax.Array:
        """Runs a collective on a NumPy or device array, and waits for it."""
        if self._lost:
            raise Lost(f"an earlier collective failed, and the ranks are no longer in step: {self._lost}")
        self._lost = "it was interrupted"
        shape = (self._size * rows.shape[0], rows.shape[1])
        program = _program(self._sharding, collective, how, shape, rows.dtype)
        own = backend.put(rows) if isinstance(rows, np.ndarray) else rows
        with jax.enable_x64(True):
            whole = jax.make_array_from_single_device_arrays(shape, self._sharding, [own])
        report.log.totals["run"] += 1
        try:
            result = self._in_background(functools.partial(_execute, program, whole)).result(seconds)
        except interrupts.unless_signalled(TimeoutError):
            self._lost = f"some rank did not take part within the timeout of {seconds:g} s"
            raise Lost(self._lost) from None
        except interrupts.unless_signalled(Exception) as error:
            self._lost = f"another rank has probably died ({error})"
            raise Lost(self._lost) from None
        self._lost = None
        return result

    def _in_background(self, job: Callable[[], jax.Array]) -> concurrent.futures.Future[jax.Array]:
        """XLA's wait has no timeout. An executor would not do, since Python waits for its threads on exit."""
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), name="limber collectives", daemon=True).start()
        future: concurrent.futures.Future[jax.Array] = concurrent.futures.Future()
        self._jobs.put((job, future))
        return future


#: Groups of the same devices share one communicator, and so one order of collectives.
clique = functools.cache(Clique)


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    while True:
        job, future = jobs.get()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        del job, future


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
