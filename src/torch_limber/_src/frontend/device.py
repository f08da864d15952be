"""`torch.limber`: the device module, shaped like `torch.cuda`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..runtime import backend, stream
from .generator import get_rng_state, initial_seed, manual_seed, manual_seed_all, seed, set_rng_state
from .tensor import is_ours

__all__ = [
    "current_device",
    "device",
    "device_count",
    "get_amp_supported_dtype",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "set_device",
    "set_rng_state",
    "synchronize",
]

# Checkpointing restores a device's random state only if this is true.
_initialized = True
_is_in_bad_fork = backend.is_in_bad_fork


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def device_count() -> int:
    """A process has one device. To use several, start a process for each."""
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if isinstance(device, int):
        device = torch.device("limber", max(device, 0))
    if device is not None and not is_ours(device):
        raise ValueError(f"Expected a limber device, but got: {device}")


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    set_device(device)
    yield


def synchronize(device: Any = None) -> None:
    set_device(device)
    stream.sync()
