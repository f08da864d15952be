"""Cuts the graph at the end of each optimizer step, so that a loop has one program however often it reads."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from ..runtime import stream


def _end_of_step(*_: Any) -> None:
    current = stream.existing()
    if current is not None and current.tape.writes:
        current.cut("an optimizer finished a step", wait=False)


register_optimizer_step_post_hook(_end_of_step)
