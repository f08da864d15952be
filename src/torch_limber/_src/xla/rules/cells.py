"""One step of an LSTM or a GRU, after its two linear layers."""

from collections.abc import Sequence

import jax

from ...graph import Form, dense_form
from ...layout.shapes import require_same
from ..dtypes import cast, widened
from ..rule import Array, rule
from .recurrence import _CELLS, GATES


def _forms(tensors: Sequence[Form], cell: str, grads: Sequence[Form]) -> list[Form]:
    inputs, hidden, *state = tensors
    batch, width = state[0].sizes
    message = f"a cell's input, state and weights do not fit a state of shape {[batch, width]}"
    for form, columns in [(inputs, GATES[cell] * width), (hidden, GATES[cell] * width), (state[-1], width)]:
        require_same(form.sizes, (batch, columns), message)
    for grad in grads:
        require_same(grad.sizes, (batch, width), message)
    return [dense_form(x.dtype, x.sizes) for x in (tensors if grads else state)]


@rule(forms=_forms, exact=lambda: {"tensors": [1], "grads": [1]}, weight=2)
def cell_step(tensors: Sequence[Array], cell: str, grads: Sequence[Array]) -> Sequence[Array]:
    """`tensors` are the gates from the input, those from h, and the state.

    Gives the next state; or, from that state's `grads`, the gradients of `tensors`.
    """

    def step(inputs: Array, hidden: Array, *state: Array) -> list[Array]:
        return _CELLS[cell](*(x.reshape(len(x), GATES[cell], -1) for x in (inputs, hidden)), state)

    tensors, grads = ([cast(x, widened(x.dtype)) for x in group] for group in (tensors, grads))
    return jax.vjp(step, *tensors)[1](grads) if grads else step(*tensors)
