"""One direction of a recurrent layer as a loop, so that its length can change without a compile; and a single step."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ...graph import Form, dense_form
from ...layout.shapes import require_same
from ..dtypes import cast, widened
from ..padded import Integer, Padded
from ..rule import Array, rule
from .products import CONTRACTION


def _lstm(inputs: Array, hidden: Array, state: Sequence[Array]) -> list[Array]:
    enter, forget, new, leave = jnp.unstack(inputs + hidden, axis=1)
    c = lax.logistic(forget) * state[-1] + lax.logistic(enter) * jnp.tanh(new)
    return [lax.logistic(leave) * jnp.tanh(c), c]


def _gru(inputs: Array, hidden: Array, state: Sequence[Array]) -> list[Array]:
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = (jnp.unstack(x, axis=1) for x in (inputs, hidden))
    new = jnp.tanh(new + lax.logistic(reset + hidden_reset) * hidden_new)
    return [new + lax.logistic(keep + hidden_keep) * (state[0] - new)]


GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_CELLS: dict[str, Callable[..., list[Array]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda inputs, hidden, _: [jnp.tanh(inputs + hidden)[:, 0]],
    "rnn_relu": lambda inputs, hidden, _: [jax.nn.relu(inputs + hidden)[:, 0]],
}


def _looped(
    cell: str, names: Sequence[str], lengths: Integer | None, reverse: bool, *arrays: Array
) -> tuple[Array, ...]:
    """Every h, and the last state. Past the end of its sequence a state stands still."""
    given = dict(zip(names, arrays))

    def step(state: list[Array], now: tuple[Array, Array]) -> tuple[list[Array], Array]:
        hidden = jnp.einsum("bp,ghp->bgh", state[0], given["weight"]) + given.get("bias", 0)
        new = _CELLS[cell](now[1][:, : GATES[cell]], hidden[:, : GATES[cell]], state)
        if "projection" in given:
            new[0] = new[0] @ given["projection"].T
        if lengths is not None:
            new = [jnp.where(now[0] < lengths, *pair) for pair in zip(new, state)]
        return new, new[0]

    first, inputs = [given[name] for name in ("h", "c") if name in given], given["inputs"]
    last, outputs = lax.scan(step, first, (jnp.arange(len(inputs)), inputs), reverse=reverse)
    return outputs, *last


def _pulled_back(function: Callable[..., tuple[Array, ...]], count: int, *arrays: Array) -> tuple[Array, ...]:
    """The gradients of a function's `count` operands, which come first, from those of its results."""
    return jax.vjp(function, *arrays[:count])[1](arrays[count:])


def _forms(tensors: Sequence[Form], names: Sequence[str], counts: Sequence[int]) -> list[Form]:
    if counts:
        return [dense_form(x.dtype, x.sizes) for x in tensors[: counts[-1]]]
    inputs, *states = (x for x, name in zip(tensors, names) if name in ("inputs", "h", "c"))
    return [
        dense_form(inputs.dtype, sizes) for sizes in (inputs.sizes[:1] + states[0].sizes, *(x.sizes for x in states))
    ]


@rule(forms=_forms, precision="rnn", weight=4 * CONTRACTION)
def recurrence(
    tensors: Sequence[Padded],
    lengths: Array | None,
    cell: str,
    names: Sequence[str],
    reverse: bool,
    counts: Sequence[int],
) -> tuple[Array, ...]:
    """The layer's outputs and last state, or one of their derivatives.

    `names` says what the first tensors are: "inputs" [steps, batch, gates, width], "h" and "weight"; and perhaps
    "c", "bias" and "projection". Each of `counts` takes one more derivative, of a function with that many operands,
    which are followed by the gradients of its results.
    """
    inputs = tensors[0]
    ends = lengths[:, None] if lengths is not None else inputs.sizes[0] if inputs.is_padded(0) else None
    function: Callable[..., tuple[Array, ...]] = functools.partial(_looped, cell, names, ends, reverse)
    for count in counts:
        function = functools.partial(_pulled_back, function, count)
    return function(*(cast(x.filled(0), widened(inputs.dtype)) for x in tensors))


def _cell_forms(tensors: Sequence[Form], cell: str, grads: Sequence[Form]) -> list[Form]:
    inputs, hidden, state = tensors
    batch, width = state.sizes
    message = f"a cell's input, state and weights do not fit a state of shape {[batch, width]}"
    for form in (inputs, hidden):
        require_same(form.sizes, (batch, GATES[cell] * width), message)
    for grad in grads:
        require_same(grad.sizes, (batch, width), message)
    return [dense_form(x.dtype, x.sizes) for x in (tensors if grads else [state] * (1 + (cell == "lstm")))]


@rule(forms=_cell_forms, exact=lambda: {"tensors": [1], "grads": [1]}, weight=2)
def cell_step(tensors: Sequence[Array], cell: str, grads: Sequence[Array]) -> Sequence[Array]:
    """`tensors` are the gates from the input, those from h, and an LSTM's c or a GRU's h.

    Gives the next state; or, from that state's `grads`, the gradients of `tensors`.
    """

    def step(inputs: Array, hidden: Array, *state: Array) -> list[Array]:
        return _CELLS[cell](*(x.reshape(len(x), GATES[cell], -1) for x in (inputs, hidden)), state)

    tensors, grads = ([cast(x, widened(x.dtype)) for x in group] for group in (tensors, grads))
    return jax.vjp(step, *tensors)[1](grads) if grads else step(*tensors)
