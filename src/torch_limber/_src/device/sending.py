"""Tensors that `multiprocessing` sends to another process. The device's memory cannot be shared, so they are copied."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

import torch

from ..record.naming import device
from ..record.storages import DeviceStorage, as_tensor
from ..runtime import pending


def _send(storage: DeviceStorage) -> tuple[Callable[[bytearray], torch.UntypedStorage], tuple[bytearray]]:
    """As bytes. A CPU storage would go through shared memory, which is gone if the sender lets go of it too soon."""
    if storage._storage in pending.to_be_shared:
        raise RuntimeError(pending.NOT_SHARED)
    return _receive, (bytearray(as_tensor(storage.cpu()).numpy()),)


def _receive(data: bytearray) -> torch.UntypedStorage:
    host = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")
    return host.to(device()).untyped_storage()


ForkingPickler.register(DeviceStorage, _send)
