"""The points of a training loop at which the graph is cut although nothing is read.

No error gets past an optimizer's step, so what follows one (a scheduler, an average, a counter) sees only good batches.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import tuning
from ..graph import Tape
from ..graph.failure import Milestone
from ..record.dispatch import Args, Kwargs
from ..record.naming import NAME
from ..runtime import pending
from ..torch_internals.autograd import keep_grad_mode_across_steps
from ..torch_internals.checkpointing import before_recomputation
from ..torch_internals.hooks import Parameters, Result
from ..torch_internals.optimizers import make_state
from .host_state import HostState

_BEGAN, _FINISHED = "an optimizer began a step", "an optimizer finished a step"


class _Start(NamedTuple):
    """Where an update began, and the optimizer as it was then."""

    tape: Tape
    position: int
    state: HostState


#: For each optimizer that has taken a step, whether its update is a program of its own.
_is_separate: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
_starts: weakref.WeakKeyDictionary[Optimizer, _Start] = weakref.WeakKeyDictionary()


def is_ours(optimizer: Optimizer) -> bool:
    devices = [parameter.device.type for group in optimizer.param_groups for parameter in group["params"][:1]]
    return NAME in devices and pending.existing() is not None


def _is_large(optimizer: Optimizer) -> bool:
    sizes = [parameter.numel() for group in optimizer.param_groups for parameter in group["params"]]
    return len(sizes) >= tuning.LEAST_UPDATED_TENSORS or bool(sum(sizes) >= tuning.LEAST_UPDATED_WEIGHTS)


def _is_nested() -> bool:
    """Whether the step that has called a hook is inside another. A count would go wrong when a step raises."""
    step = sys._getframe(2)
    frame = step.f_back
    while frame and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None


def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    if not is_ours(optimizer):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if _is_nested():
        pending.current().on_failure(HostState(optimizer).restore)
    elif not callable(closure):
        _begin_update(optimizer)
    else:
        _save(optimizer, is_update=False)
        closure = _followed_by_update(closure, optimizer)
        if "closure" in kwargs:
            return args, kwargs | {"closure": closure}
        return (optimizer, closure, *args[2:]), kwargs
    return None


def _followed_by_update(closure: Callable[Parameters, Result], optimizer: Optimizer) -> Callable[Parameters, Result]:
    @functools.wraps(closure)
    def evaluate(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        loss = closure(*args, **kwargs)
        _begin_update(optimizer)
        return loss

    return evaluate


def _begin_update(optimizer: Optimizer) -> None:
    """The gradients are a program of their own. It runs while the update is recorded, and is the same on every step."""
    with pending.lock:
        work = pending.current()
        if work.tape.calls and _is_separate.get(optimizer, True):
            work.cut(_BEGAN, wait=False)
        _save(optimizer)
        work.tape.milestones.append((len(work.tape.calls) + 1, Milestone.STEP))


def _save(optimizer: Optimizer, is_update: bool = True) -> None:
    """What could not be taken back is not begun until all that is ahead of it has passed its checks."""
    with pending.lock:
        work, state = pending.current(), HostState(optimizer)
        if not state.is_complete:
            work.confirm(_BEGAN)
        elif is_update and not (optimizer in _is_separate or work.tape.calls) and _is_large(optimizer):
            make_state(optimizer)  # apart from the first update, which is then the same graph as all later ones
            work.close(_BEGAN)
        start = _starts[optimizer] = _Start(work.tape, len(work.tape.calls), state)
        # An update goes with its first call. What a step did before its closure failed stays, as on the CPU.
        start.tape.undo.append((start.position + is_update, state.restore))


def _after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    """With a cut here, a loop has the same programs however often it reads."""
    if optimizer not in _starts or _is_nested():
        return
    with pending.lock:
        work, start = pending.current(), _starts.pop(optimizer)
        if start.tape is work.tape:
            work.tape.step_start = start.position if work.tape.calls else work.tape.step_start
        else:
            work.on_failure(start.state.restore)
            work.passed(Milestone.END_OF_SPLIT_STEP)
        is_update = _is_separate.get(optimizer, False) and start.position == 0
        if optimizer not in _is_separate:
            _is_separate[optimizer] = _is_large(optimizer)
        work.confirm(_FINISHED, is_update)


def _recomputing() -> None:
    """Within one program XLA would spot the repeated work, and keep the activations that were meant to be dropped."""
    current = pending.existing()
    if current is not None:
        current.cut("a checkpoint was recomputed", wait=False)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
keep_grad_mode_across_steps()
before_recomputation(_recomputing)
