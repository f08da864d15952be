"""The device's name."""

import functools

import torch

from ..xla import startup

NAME = "limber"


@functools.cache
def device() -> torch.device:
    return torch.device(NAME, 0)


def is_ours(place: torch.device | str | int) -> bool:
    """Whether a `device=` argument names this device. An index that it does not have is an error."""
    place = place if isinstance(place, torch.device) else torch.device(place)
    # Under torchrun a script names its one device by its local rank, and after `set_device` by that index.
    if place.type == NAME and place.index and place.index != startup.index():
        raise RuntimeError(f"there is no device {place}: a process has one limber device, so start one for each")
    return place.type == NAME
