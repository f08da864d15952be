"""The XLA device behind this process: starting it, compiling for it, and moving arrays to and from it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..graph import Value

_COMPILE_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # YNNPACK's reductions need no compiling, but its convolutions are slower than Eigen's.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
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
    first = jax.local_devices()[0]
    if first.platform == "cpu":
        _keep_freed_memory()
    return first


def _keep_freed_memory() -> None:
    """XLA's CPU back end has no memory pool: it asks glibc for all its scratch space on each run.

    By default glibc maps each large block afresh, and faulting its pages in takes as long as the run's arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        settings = {mmap_threshold: 1 << 28, trim_threshold: 1 << 30, top_pad: 1 << 26}
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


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


def put(array: np.ndarray) -> jax.Array:
    with jax.enable_x64(True):
        return jax.device_put(array, device())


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
