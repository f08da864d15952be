"""The XLA device behind this process: starting it, compiling for it, and moving arrays to and from it."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jaxlib import xla_client

from .. import debug
from ..graph import Value
from .cpu.target import Cpu
from .target import Target

_TARGETS: dict[str, Target] = {"cpu": Cpu()}
_ACCELERATOR = Target()
#: About as many objects as a tape of two thousand calls holds.
_YOUNG_OBJECTS = 20_000

_started_in: int | None = None


def is_started() -> bool:
    return _started_in is not None


def is_in_bad_fork() -> bool:
    return _started_in not in (None, os.getpid())


@functools.cache
def device() -> Any:
    global _started_in
    _started_in = os.getpid()
    first = jax.local_devices()[0]
    if debug.tunes_process:
        _collect_less_often()
        _TARGETS.get(first.platform, _ACCELERATOR).tune_process()
    return first


def _collect_less_often() -> None:
    """A tape's objects die together, at its cut. The cycle collector would first walk them and take them for old ones.

    That in turn brings on full collections, each as long as ten training steps.
    """
    young, *older = gc.get_threshold()
    if young:
        gc.set_threshold(max(young, _YOUNG_OBJECTS), *older)


def target() -> Target:
    return _TARGETS.get(device().platform, _ACCELERATOR)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """The JAX settings that the rules are written for, whatever the user's own JAX code has chosen."""
    with (
        jax.enable_x64(True),
        jax.default_device(device()),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        # Nothing reads JAX's own source locations, and writing them takes a quarter of the time to lower.
        frames = jax.config.values["jax_traceback_in_locations_limit"]
        jax.config.update("jax_traceback_in_locations_limit", 0)
        try:
            yield
        finally:
            jax.config.update("jax_traceback_in_locations_limit", frames)


@functools.lru_cache(maxsize=1 << 10)
def _described(shape: tuple[int, ...], dtype: np.dtype, place: Any) -> tuple[Any, Any]:
    with jax.enable_x64(True):
        return jax.core.ShapedArray(shape, dtype), jax.sharding.make_single_device_sharding(place)


def put(array: np.ndarray) -> jax.Array:
    """As `jax.device_put` does, in a fifteenth of the time."""
    place = device()
    return xla_client.batched_device_put(
        *_described(array.shape, array.dtype, place), [array], [place], enable_x64=True
    )


def receiver(results: Sequence[jax.ShapeDtypeStruct]) -> Callable[[Any], list[jax.Array]]:
    """Makes arrays of what an executable returns, without a call into Python for each."""
    handlers = [pxla.global_aval_to_result_handler(*_described(r.shape, r.dtype, device()), True) for r in results]
    return operator.methodcaller("consume_with_handlers", handlers)


def fetch(value: Value) -> np.ndarray:
    """A finished value's elements, without its padding. They may share memory with the device: never write."""
    array, sizes = np.asarray(value.data), value.form.sizes
    return array if array.shape == sizes else array[tuple(map(slice, sizes))]


def staged(value: Value, capacities: Sequence[int]) -> jax.Array:
    """A finished value as a device array of the given capacities. The host does any refitting, so nothing compiles."""
    data = value.data
    if data.shape != capacities:
        real = fetch(value)
        data = np.zeros(capacities, real.dtype)
        data[tuple(map(slice, real.shape))] = real
    if isinstance(data, np.ndarray):
        data = value.data = put(data)
    return data
