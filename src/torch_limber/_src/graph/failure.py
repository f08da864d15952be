"""An error that arrives after the call that caused it."""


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

    def error(self) -> Exception:
        return self.kind(self.message)

    def again(self) -> Exception:
        return self.kind(
            f"{self.message}\nThis tensor was made after that error, so it has no value: compute it again."
        )
