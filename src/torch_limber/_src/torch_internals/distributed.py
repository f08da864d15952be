"""What a process group that is written in Python needs of `torch.distributed`."""

import torch
import torch.distributed as dist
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

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


def done(result: torch.Tensor | list[torch.Tensor]) -> dist.Work:
    future: torch.futures.Future[torch.Tensor | list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def functional_collectives() -> list[Op]:
    namespace = "_c10d_functional"
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]
    return [getattr(getattr(torch.ops, namespace), name.partition("::")[2]).default for name in names]
