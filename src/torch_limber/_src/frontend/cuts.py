"""The points of a training loop at which the graph is cut although nothing is read. Python does not wait at them."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from ..runtime import stream
from ..torch_internals.checkpointing import before_recomputation


def _end_of_step(*_: Any) -> None:
    """With a cut here, a loop has one program however often it reads."""
    current = stream.existing()
    if current is not None and current.tape.writes:
        current.cut("an optimizer finished a step", wait=False)


def _recomputing() -> None:
    """Within one program XLA would spot the repeated work, and keep the activations that were meant to be dropped."""
    current = stream.existing()
    if current is not None:
        current.cut("a checkpoint was recomputed", wait=False)


register_optimizer_step_post_hook(_end_of_step)
before_recomputation(_recomputing)
