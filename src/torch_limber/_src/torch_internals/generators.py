"""`torch.Generator`, for a device that has no generator in C++."""

import ctypes
from collections.abc import Callable

import torch
from torch.types import Device

from . import patches, patching


def identity(generator: torch.Generator) -> int:
    """The same for all Python objects that stand for one generator."""
    return generator._cdata  # type: ignore[attr-defined]


def on_construction(is_ours: Callable[[torch.device | str | int], bool], make: Callable[[], torch.Generator]) -> None:
    """Has `torch.Generator(device)` call `make` for one device.

    The class is written in C, so it takes no `__new__`, and another in its place would be unknown to pickle, Dynamo and
    all that has imported it. What is left is to give it a metaclass.
    """

    class Constructing(type(torch.Generator)):  # type: ignore[misc]
        # Or else this class's own would hide those of a class that is written in C, and pickle would not find it.
        __module__, __doc__ = vars(type)["__module__"], vars(type)["__doc__"]

        def __call__(cls, *args: Device, **kwargs: Device) -> torch.Generator:
            given = [*args, *(place for name, place in kwargs.items() if name == "device")]
            is_place = len(given) == len(args) + len(kwargs) == 1 and isinstance(given[0], torch.device | str | int)
            if cls is torch.Generator and is_place and is_ours(given[0]):  # type: ignore[arg-type]
                return make()
            return super().__call__(*args, **kwargs)

    patching.apply(patches.GENERATOR)
    if patches.GENERATOR.is_applied:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(Constructing))  # an object holds a reference to its type
        patches.type_pointer(torch.Generator).value = id(Constructing)
