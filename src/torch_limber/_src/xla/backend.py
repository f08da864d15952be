"""The XLA device behind this process: starting it, compiling for it, and moving arrays to and from it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax._src import config
from jax._src.interpreters import pxla
from jaxlib import xla_client

from .. import caches, debug, tuning
from ..graph import Value
from ..sites import Site
from . import startup, traffic
from .accelerators import Cuda, Gpu, Tpu
from .cpu.target import Cpu
from .target import Target

_TARGETS: dict[str, Target] = {"cpu": Cpu(), "cuda": Cuda(), "gpu": Gpu(), "tpu": Tpu()}
_ACCELERATOR = Target()
_chosen: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)

_started_in: int | None = None
_is_deterministic = False


def is_started() -> bool:
    return _started_in is not None


def is_in_bad_fork() -> bool:
    return _started_in not in (None, os.getpid())


@functools.cache
def device() -> Any:
    global _started_in
    first, _started_in = startup.start(), os.getpid()
    if debug.tunes_process:
        _collect_less_often()
        _TARGETS.get(_kind(first), _ACCELERATOR).tune_process()
    return first


def _collect_less_often() -> None:
    """A tape's objects die together, at its cut. The cycle collector would first walk them and take them for old ones.

    That in turn brings on full collections, each as long as ten training steps.
    """
    young, *older = gc.get_threshold()
    if young and tuning.on.rare_collections:
        gc.set_threshold(max(young, tuning.YOUNG_OBJECTS), *older)


@functools.cache
def _kind(place: jax.Device) -> str:
    """JAX says "gpu" for any maker's. Only NVIDIA's capability is a number."""
    major = place.compute_capability.partition(".")[0] if place.platform == "gpu" else ""
    return "cuda" if major.isdigit() and int(major) >= 8 else place.platform


def target() -> Target:
    return _chosen.get() or _TARGETS.get(_kind(device()), _ACCELERATOR)


def follow_deterministic_mode() -> None:
    """Where that mode changes how programs are compiled, those in memory go when it is switched."""
    global _is_deterministic
    if torch.are_deterministic_algorithms_enabled() != _is_deterministic:
        _is_deterministic = not _is_deterministic
        if target().has_races:
            caches.clear()


@contextlib.contextmanager
def tracing(for_target: Target | None = None) -> Iterator[None]:
    """The JAX settings that the rules are written for, whatever the user's own JAX code has chosen.

    With a target, the program is not for this process's device, which is then not started.
    """
    with (
        jax.enable_x64(True),
        jax.default_device(None if for_target else device()),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        # Nothing reads JAX's own source locations, and writing them takes a quarter of the time to lower.
        config.traceback_in_locations_limit(0),
    ):
        token = _chosen.set(for_target)
        try:
            yield
        finally:
            _chosen.reset(token)


@caches.lru()
def _described(shape: tuple[int, ...], dtype: np.dtype, place: Any) -> tuple[Any, Any]:
    with jax.enable_x64(True):
        return jax.core.ShapedArray(shape, dtype), jax.sharding.make_single_device_sharding(place)


def put(array: np.ndarray, site: Site | None = None) -> jax.Array:
    """As `jax.device_put` does, in a fifteenth of the time."""
    place = device()
    traffic.uploads.note(array.nbytes, site)
    return xla_client.batched_device_put(
        *_described(array.shape, array.dtype, place), [array], [place], enable_x64=True
    )


def get(array: jax.Array | np.ndarray, site: Site | None = None) -> np.ndarray:
    """Waits for an array, and downloads it."""
    host = np.asarray(array)
    if host is not array:
        traffic.downloads.note(host.nbytes, site)
    return host


def copied(array: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return jax.device_put(array, array.sharding, may_alias=False)


def receiver(results: Sequence[jax.ShapeDtypeStruct]) -> Callable[[Any], list[jax.Array]]:
    """Makes arrays of what an executable returns, without a call into Python for each."""
    handlers = [pxla.global_aval_to_result_handler(*_described(r.shape, r.dtype, device()), True) for r in results]
    return operator.methodcaller("consume_with_handlers", handlers)


def fetch(value: Value, site: Site) -> np.ndarray:
    """A finished value's elements, without its padding. They may share memory with the device: never write."""
    array = np.asarray(value.data) if value.is_downloaded else get(value.data, site)
    sizes, value.is_downloaded = value.form.sizes, array is not value.data
    return array if array.shape == sizes else array[tuple(map(slice, sizes))]


def put_padded(array: np.ndarray, capacities: tuple[int, ...], site: Site | None = None) -> jax.Array:
    """Uploads an array, with each axis padded or cropped at its end."""
    if array.shape != capacities:
        common, given = tuple(map(slice, map(min, array.shape, capacities))), array
        array = np.zeros(capacities, given.dtype)
        array[common] = given[common]
    return put(array, site)
