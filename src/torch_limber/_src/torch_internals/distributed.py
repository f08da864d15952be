"""What a process group that is written in Python needs of `torch.distributed`."""

import os
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from .operators import Op

#: Collectives are not differentiated, and do not count as writes to a tensor that autograd has saved.
unseen_by_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class NamedGroup(dist.ProcessGroup):
    """PyTorch keeps a group's name and options in its C++ back ends, and a group like ours has none."""

    supports_splitting = False
    _name = _description = ""

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> dist.ProcessGroup:  # type: ignore[override]
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """None while the group is being made, or PyTorch would attach a flight recorder to a C++ back end."""
        names = torch._C._get_privateuse1_backend_name(), "cpu"
        return list(map(torch.device, names)) if self in dist.distributed_c10d._world.pg_map else []

    def _start_coalescing(self, device: torch.device) -> None:
        """Each collective is queued as it comes."""

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return done([])

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


class Gloo:
    """PyTorch's own collectives among hosts, on the bytes of NumPy's matrices."""

    def __init__(self, store: dist.Store, rank: int, size: int, host: str, seconds: float) -> None:
        kind: Any = c10d.ProcessGroupGloo
        options, interface = kind._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        options._devices = [kind.create_device(**{"interface": interface} if interface else {"hostname": host})]
        options._timeout, options._threads = timedelta(seconds=seconds), 1
        self._group, self._size = kind(store, rank, size, options), size

    def all_gather(self, row: np.ndarray, seconds: float) -> np.ndarray:
        return self.all_to_all(row.repeat(self._size, 0), seconds)

    def all_to_all(self, rows: np.ndarray, seconds: float) -> np.ndarray:
        result, options = np.empty(rows.shape, rows.dtype), c10d.AllToAllOptions()
        options.timeout = timedelta(seconds=seconds)
        sides = (torch.from_numpy(side.view(np.uint8)) for side in (result, np.ascontiguousarray(rows)))
        self._group.alltoall_base(*sides, [], [], options).wait()
        return result


def done(result: torch.Tensor | list[torch.Tensor]) -> dist.Work:
    future: torch.futures.Future[torch.Tensor | list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def functional_collectives() -> list[Op]:
    namespace = "_c10d_functional"
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]
    return [getattr(getattr(torch.ops, namespace), name.partition("::")[2]).default for name in names]
