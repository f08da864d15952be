"""Takes back what PyTorch itself keeps on the host between a failed call and the end of the step."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Concatenate

import torch
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim import Optimizer

from ..graph import Value
from ..graph.failure import Milestone
from ..record.false_history import end_history
from ..record.naming import NAME
from ..record.tensor import LimberTensor
from ..runtime import pending
from ..torch_internals import ambient, engine, patches, patching, sparse, tensors
from ..torch_internals.hooks import Parameters, Result, inlined_by_dynamo, unseen_by_dynamo
from .host_state import HostState
from .training import is_ours


def _starting_backward(_roots: object) -> None:
    if work := pending.existing():
        work.passed(Milestone.BACKWARD)


def _tidy_autograd(void: set[Value]) -> None:
    """Drops lost gradients and ends false histories. The collector finds the tensors, so nothing keeps books."""
    kinds, restored = set(_with_subclasses(LimberTensor)), {value.owner() for value in void} - {None}
    with tensors.without_torch_function():
        for tensor in [found for found in gc.get_referrers(*kinds) if type(found) in kinds]:
            grad = tensor.grad if _is_leaf(tensor) else None
            parts = sparse.parts(grad) if grad is not None and sparse.is_sparse(grad) else [grad]
            if any(isinstance(part, LimberTensor) and part._storage.value.error is not None for part in parts):
                tensor.grad = None
            if getattr(tensor, "_storage", None) in restored:
                end_history(tensor)


def _is_leaf(tensor: LimberTensor) -> bool:
    """Asked about a view whose base has been written to, autograd would call operators, or raise."""
    base = ambient.base_of(tensor)
    return (base is None or not base.requires_grad) and tensor.is_leaf


def _with_subclasses(kind: type[LimberTensor]) -> Iterator[type[LimberTensor]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _assigning_buffer(module: torch.nn.Module, name: str, new: torch.Tensor | None) -> None:
    buffers = module._buffers
    if isinstance(new, torch.Tensor) and new.device.type == NAME and name in buffers and buffers[name] is not new:
        _save_buffer(buffers, name, new)


def _save_buffer(buffers: dict[str, torch.Tensor | None], name: str, new: torch.Tensor) -> None:
    """A running statistic gets its old tensor back. A buffer that changes shape is a cache, and keeps the new one."""
    old = buffers[name]
    is_alike = isinstance(old, LimberTensor) and isinstance(new, LimberTensor) and old._form.sizes == new._form.sizes
    if (old is None or is_alike) and (work := pending.existing()):
        work.on_failure(functools.partial(buffers.__setitem__, name, old))


def _saving_scaler(
    method: Callable[Concatenate[GradScaler, Optimizer, Parameters], Result],
) -> Callable[Concatenate[GradScaler, Optimizer, Parameters], Result]:
    """A scaler notes how far each optimizer has come, and leaves its scale on a fused one for the length of a step."""

    @functools.wraps(method)
    def saving(self: GradScaler, optimizer: Optimizer, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if self.is_enabled() and is_ours(optimizer):
            state, names = HostState(self), set(vars(optimizer))

            def undo() -> None:
                state.restore()
                for name in vars(optimizer).keys() - names:
                    delattr(optimizer, name)

            pending.current().on_failure(undo)
        return method(self, optimizer, *args, **kwargs)

    return unseen_by_dynamo(saving)


engine.before_backward.append(_starting_backward)
pending.after_roll_back.append(_tidy_autograd)
register_module_buffer_registration_hook(inlined_by_dynamo(_assigning_buffer))
patching.apply(patches.SCALER, step=_saving_scaler, unscale_=_saving_scaler)
