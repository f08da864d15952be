"""Equal masks and indices are merged before a program is lowered, and nothing else is."""

import jax
import numpy as np
from jax import lax
from jax.extend import core

from torch_limber._src.xla.guards.repeats import without_repeats


def merged(function, *args):
    with jax.enable_x64(True):
        closed = jax.make_jaxpr(function)(*args)
        jaxpr = without_repeats(closed.jaxpr)
        got, want = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, closed.consts))(*args), function(*args)
    assert [np.asarray(x).tobytes() for x in got] == [np.asarray(x).tobytes() for x in want]
    return len(closed.eqns), len(jaxpr.eqns)


def test_a_mask_is_made_once():
    def masks(size):
        return [lax.iota(np.int32, 4) < size for _ in range(3)]

    before, after = merged(masks, np.int32(2))
    assert (before, after) == (6, 2)


def test_what_differs_in_a_bit_or_a_parameter_stays():
    def alike(x):
        numbers = [0.0, -0.0, 1.0, 1 + 2**-52]
        filled = [lax.broadcast(np.float64(number), [2]) for number in numbers]
        return [*filled, lax.broadcast(np.int64(0), [2]), lax.slice(x, [0], [1]), lax.slice(x, [1], [2])]

    before, after = merged(alike, np.arange(2.0))
    assert before == after
