"""The points of a training loop at which the graph is cut although nothing is read. Python does not wait at them."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..record.naming import NAME
from ..runtime import pending
from ..torch_internals.checkpointing import before_recomputation

#: With fewer weights than this, a second program on each step costs more than it saves.
_LEAST_WEIGHTS = 1 << 14
#: For each optimizer that has taken a step, whether its update is a program of its own.
_is_separate: weakref.WeakKeyDictionary[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()


def _is_ours(optimizer: torch.optim.Optimizer) -> bool:
    firsts = (parameter for group in optimizer.param_groups for parameter in group["params"][:1])
    return pending.existing() is not None and any(parameter.device.type == NAME for parameter in firsts)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """The gradients are a program of their own. It runs while the update is recorded, and is the same on every step.

    A first step makes the optimizer's state, which a late error would leave without values, so that one waits.
    """
    if _is_ours(optimizer):
        is_first = optimizer not in _is_separate
        if is_first or _is_separate[optimizer]:
            pending.current().cut("an optimizer began a step", wait=is_first)
        if is_first:
            weights = sum(parameter.numel() for group in optimizer.param_groups for parameter in group["params"])
            _is_separate[optimizer] = bool(weights >= _LEAST_WEIGHTS)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """With a cut here, a loop has the same programs however often it reads."""
    if _is_ours(optimizer):
        stepped = [
            state for parameter, state in optimizer.state.items() if getattr(parameter, "grad", None) is not None
        ]
        pending.current().on_failure(lambda: _uncount(stepped))
        if _is_separate.get(optimizer):
            pending.current().close("an optimizer finished a step")  # to launch it would be to wait for the gradients
        else:
            pending.current().cut("an optimizer finished a step", wait=False)


def _uncount(states: list[dict[str, Any]]) -> None:
    """Adam and its kin count their steps on the host, where a roll-back does not reach."""
    for state in states:
        if "step" in state and getattr(state["step"], "is_cpu", True):
            state["step"] -= 1


def _recomputing() -> None:
    """Within one program XLA would spot the repeated work, and keep the activations that were meant to be dropped."""
    current = pending.existing()
    if current is not None:
        current.cut("a checkpoint was recomputed", wait=False)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
before_recomputation(_recomputing)
