"""Small programs that pad or crop arrays where they are, so that no more of them crosses to the host than is read."""

import collections
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from .. import caches, interrupts, sites, tuning
from ..graph import Failure, Value
from ..graph.block import Pattern
from ..graph.key import Key
from ..graph.node import Computed, Node, Operand, Spec, Variable
from ..policy import capacity
from ..xla import backend
from ..xla.dtypes import JAX_DTYPE
from ..xla.program import SHAPE
from . import locking, report
from .pieces import Piece, Variant
from .programs import Reason

Shape: TypeAlias = tuple[int, ...]

_DTYPE = {theirs: ours for ours, theirs in JAX_DTYPE.items()}
#: For each of the last few cuts, its selections that are mostly padding.
_padded: collections.deque[list[weakref.ref[Value]]] = collections.deque()


def staged(value: Value, capacities: Shape) -> jax.Array:
    """A finished value as an array on the device, of some capacities."""
    array = value.data
    if type(array) is np.ndarray:
        array = backend.put_padded(array, capacities, value.site)
    elif SHAPE(array) != capacities:
        array = refitted(array, capacities)
    value.data, value.is_downloaded = array, value.is_downloaded and array is value.data
    return array


def refitted(array: jax.Array, capacities: Shape) -> jax.Array:
    variant = _piece("extend", array.dtype, SHAPE(array), capacities)
    return _run(variant, Reason("a change of capacity", sites.here()), b"", array)


def crop_later(selections: Iterable[Value]) -> None:
    """Called after each cut. A selection that outlives a few more is being kept, and loses its padding."""
    wasteful = [weakref.ref(value) for value in selections if _spares_much(value.data.nbytes, int(value.form.nbytes))]
    if wasteful or _padded:
        _padded.append(wasteful)
        for reference in _padded.popleft() if len(_padded) > tuning.CUTS_UNTIL_CROPPED else ():
            if (value := reference()) and value.is_held and isinstance(value.data, jax.Array):
                capacities = map(min, [capacity.in_pieces(int(size)) for size in value.form.sizes], SHAPE(value.data))
                with interrupts.suppress(jax.errors.JaxRuntimeError, Failure):  # it then keeps its padding
                    staged(value, tuple(capacities))
        if not any(_padded):
            _padded.clear()


def corner(value: Value, box: Sequence[range]) -> np.ndarray | None:
    """Downloads a box of a finished value's elements. None if it is better to have them all."""
    array = value.data
    if type(array) is np.ndarray or value.is_downloaded or array.nbytes < tuning.LEAST_SPARED:
        return None
    capacities = tuple([min(_power_of_four(len(span)), length) for span, length in zip(box, array.shape)])
    if not _spares_much(array.nbytes, math.prod(capacities) * array.dtype.itemsize):
        return None
    starts = [min(span.start, length - room) for span, length, room in zip(box, array.shape, capacities)]
    variant, site = _piece("corner", array.dtype, array.shape, capacities), sites.here()
    part = _run(variant, Reason("a corner to download", site), np.array(starts, np.int64).tobytes(), array)
    inside = [slice(span.start - start, span.stop - start) for span, start in zip(box, starts)]
    return locking.unlocked(backend.get, part, site)[tuple(inside)]


def _spares_much(whole: int, part: int) -> bool:
    return whole - part >= max(tuning.LEAST_SPARED, 3 * part)


def _power_of_four(size: int) -> int:
    return 1 << ((size - 1).bit_length() + 1) // 2 * 2


@caches.lru()
def _piece(rule: str, dtype: np.dtype, old: Shape, new: Shape) -> Variant:
    """The piece that takes an array from one shape to another. A corner's numbers are its starts."""
    starts = tuple([Computed(Variable("number", axis)) for axis in range(len(old) * (rule == "corner"))])
    arguments = (("x", Operand(0, old)), ("starts", starts))[: 1 + bool(starts)]
    node = Node(rule, arguments, (Spec(_DTYPE[dtype], new),))
    pattern = Pattern.of((Spec(_DTYPE[dtype], old),), (node,), (1,), "q" * len(starts), "", 0)
    return Piece(Key((pattern,), ((~0,),), ((),)), (0,)).variant(bytes(8 * len(starts)), ())


def _run(variant: Variant, reason: Reason, numbers: bytes, array: jax.Array) -> jax.Array:
    if not variant.ready:
        variant.require((), reason)
    variant.collect(everything=not variant.ready)
    program = variant.ready[0]
    if program.lost_as_draft:
        variant.ran_as_draft(program, reason.site)
    [[result]] = program.start([*variant.arguments(numbers), array])
    report.ran(program)
    return result
