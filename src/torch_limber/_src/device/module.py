"""`torch.limber`: the device module, shaped like `torch.cuda`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch.types import Device

from ..graph.form import DTYPES
from ..record.naming import NAME, is_ours
from ..record.random_state import get_rng_state, initial_seed, manual_seed, manual_seed_all, seed, set_rng_state
from ..runtime import memory, pending
from ..xla import backend, startup
from .streams import Event, Stream, current_stream, default_stream, set_stream, stream

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

# Checkpointing restores a device's random state only if this is true.
_initialized = True
_is_in_bad_fork = backend.is_in_bad_fork


@dataclasses.dataclass(frozen=True)
class Properties:
    name: str
    #: JAX's name for the kind of hardware: "cpu", "gpu" or "tpu".
    platform: str
    total_memory: int


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    """Always true: the device starts by itself when it is first needed."""
    return True


def init() -> None:
    backend.device()


def device_count() -> int:
    """A process has one device. To use several, start a process for each."""
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    """Before the first use, picks one of the host's accelerators. The index 0 always names this process's own."""
    place = torch.device(NAME, max(device, 0)) if isinstance(device, int) else torch.device(device or NAME)
    if place.type == NAME and place.index and place.index != startup.index() and not backend.is_started():
        startup.chosen = place.index
        try:
            backend.device()
        except RuntimeError:
            startup.chosen = None
            raise
    _check(device)


def _check(device: Device) -> None:
    if isinstance(device, int):
        device = torch.device(NAME, max(device, 0))
    if device is not None and not is_ours(device):
        raise ValueError(f"Expected a limber device, but got: {device}")


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    _check(device)
    yield


def synchronize(device: Device = None) -> None:
    _check(device)
    pending.sync()


def get_device_properties(device: Device = None) -> Properties:
    _check(device)
    return Properties(backend.device().device_kind, backend.device().platform, memory.total())


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> dict[str, set[torch.dtype]]:
    _check(device)
    return {"supported_dtypes": set(DTYPES)}


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        _check(index)
        set_rng_state(state)


seed_all = seed


def memory_stats(device: Device = None) -> dict[str, int]:
    _check(device)
    allocated = memory.allocated(), memory.peak()
    amounts = {"allocated": allocated, "reserved": tuple(map(max, allocated, memory.reserved()))}
    return {f"{kind}_bytes.all.{when}": n for kind in amounts for when, n in zip(("current", "peak"), amounts[kind])}


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def empty_cache() -> None:
    """Does nothing: XLA's allocator cannot be asked to give up its pool."""


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The bytes that no tensor holds, and the device's total."""
    used, total = memory_allocated(device), memory.total()
    return total - used, total


def reset_peak_memory_stats(device: Device = None) -> None:
    _check(device)
    memory.reset_peak()


def reset_accumulated_memory_stats(device: Device = None) -> None:
    _check(device)
