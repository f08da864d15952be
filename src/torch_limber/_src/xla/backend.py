"""The XLA device behind this process: starting it, compiling for it, and moving arrays to and from it."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import pxla
from jaxlib import xla_client

from ..graph import Value
from . import host

_COMPILE_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # YNNPACK's reductions need no compiling and its products are quick, but Eigen's convolutions are quicker.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        # This pass would drop the barriers that break up long chains.
        "xla_disable_hlo_passes": "cse_barrier_expander",
    },
}
#: For a draft. On the CPU they make a compile ten times quicker, and the code about that much slower.
_DRAFT_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_backend_optimization_level": 0,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_cpu_experimental_ynn_fusion_type": "",
    },
}

_started_in: int | None = None


def is_started() -> bool:
    return _started_in is not None


def is_in_bad_fork() -> bool:
    return _started_in not in (None, os.getpid())


@functools.cache
def device() -> Any:
    global _started_in
    _started_in = os.getpid()
    with host.as_batch_work():
        first = jax.local_devices()[0]
    host.collect_less_often()
    if first.platform == "cpu":
        host.keep_freed_memory()
    return first


def compile_options(is_draft: bool) -> dict[str, Any]:
    name = device().platform
    return _COMPILE_OPTIONS.get(name, {}) | (_DRAFT_OPTIONS.get(name, {}) if is_draft else {})


def has_drafts() -> bool:
    return device().platform in _DRAFT_OPTIONS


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
    real: Any = (*map(slice, value.form.sizes), ...)
    return np.asarray(value.data)[real]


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
