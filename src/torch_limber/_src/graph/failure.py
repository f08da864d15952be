"""An error that arrives after the call that caused it."""

import collections
import enum


class Milestone(enum.Enum):
    """A point in a training loop that a late error has to account for."""

    BACKWARD = enum.auto()
    STEP = enum.auto()
    #: The end of an optimizer's step that had a cut in its middle.
    END_OF_SPLIT_STEP = enum.auto()


class Failure(Exception):
    """Why the call at `position` cannot be carried out.

    A program lists one for each of its checks, the runtime raises one to have a tape rolled back, and the values that
    are lost keep it. What the user gets is made anew each time, so that no traceback keeps tensors alive.
    """

    def __init__(self, position: int, kind: type[Exception], message: str, blames_call: bool = True) -> None:
        self.position, self.kind, self.message = position, kind, message
        #: Whether the message is to be followed by the call's name and line.
        self.blames_call = blames_call

    def __str__(self) -> str:
        return f"call {self.position}: {self.kind.__name__}: {self.message}"

    def error(self, undone: collections.Counter[Milestone]) -> Exception:
        if not undone:
            return self.kind(self.message)
        steps, passes = undone[Milestone.STEP], undone[Milestone.BACKWARD]
        lines = [
            self.message,
            f"limber took back {steps} optimizer step{'s' * (steps != 1)} "
            f"and {passes} backward pass{'es' * (passes != 1)}.",
        ]
        if undone[Milestone.END_OF_SPLIT_STEP] > steps:
            lines.append("It came in the middle of a step that was cut in two, so some weights may have been updated.")
        lines.append("Variables, counters and schedulers that your own code has changed since are not taken back.")
        return self.kind("\n".join(lines))

    def again(self) -> Exception:
        return self.kind(
            f"{self.message}\nThis tensor was made after that error, so it has no value: compute it again."
        )
