"""Traces: a function's calls, recorded once and then put on the tape as one call.

    @Traced
    def update(rate, weight, gradient):
        weight.sub_(gradient * rate)
        return [weight.norm()]

    [norm] = update(0.1, weight, gradient)

The arguments are flat: tensors of this device, ints, sizes, floats, and plain constants such as None or a dtype. The
function returns a sequence of tensors, numbers and None. It has to be *pure*: it may write to the tensors that it is
given and draw random numbers, but it must depend on nothing other than its arguments and change nothing else, since a
replay runs none of its Python. Whoever wraps it answers for that. All else is checked: a call that cannot be traced,
such as one that reads a value, just runs the function.

The first call is recorded with its sizes and floats as they are. Those that then change become parameters, and the
function gets a `SymInt` or a `SymFloat` for them. Arithmetic on these is done again on the host at each replay. A
comparison becomes a guard. What needs the very value, as `int` or `math.exp` does, makes each new one a recording.

| module | job |
| --- | --- |
| `arguments` | takes a call's arguments apart, and guesses which of their numbers are parameters |
| `scratch` | the tape on which a function is recorded, and the stand-ins that it is called with |
| `script` | the recorded calls as one fragment, for any values of the parameters |
| `results` | how the function's results are made from that fragment's outputs |
| `forward` | one recording, and its replay |
| `backward` | the gradient of a replay, which is a trace too |
| `traced` | finds the recording that holds for a call, or makes one |
| `standalone` | records a function for `to_jax`, which never replays it here |
"""

from .arguments import Argument
from .traced import Traced

__all__ = ["Argument", "Traced"]
