"""Small programs that pad or crop arrays where they are, so that no more of them crosses to the host than is read."""

import collections
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from .. import sites
from ..graph import Value
from ..xla import backend
from ..xla.program import SHAPE
from . import report
from .plan import pieces, units
from .plan.pieces import Variant

Shape: TypeAlias = tuple[int, ...]

#: Arrays of so few bytes go through the host sooner than a program for them is compiled...
_MOST_THROUGH_HOST = 1 << 15
#: ...unless this many of the latest changes were the same. A rarer one never gets a program, so a loop stops compiling.
_FREQUENT, _LATEST = 8, 256
#: A corner is cut out on the device if that spares this many bytes, and three quarters of the array.
_LEAST_SPARED = 1 << 16
_CHANGE = "a change of capacity"

_latest: collections.deque[Variant] = collections.deque(maxlen=_LATEST)


def fit(wanted: Iterable[tuple[Value, Shape]]) -> None:
    """Gives finished values other capacities, all in one program. Those on the host are left for `backend.staged`."""
    misfits = [(v, shape) for v, shape in wanted if type(v.data) is not np.ndarray and SHAPE(v.data) != shape]
    if not misfits:
        return
    values, shapes = zip(*misfits)
    arrays = [value.data for value in values]
    variant = _refitting(arrays, shapes)
    _latest.append(variant)
    if variant.programs or _latest.count(variant) >= _FREQUENT or _is_trusted(arrays):
        for value, array in zip(values, _run(variant, _CHANGE, arrays)):
            value.data, value.is_downloaded = array, False


def _is_trusted(arrays: Sequence[jax.Array]) -> bool:
    """Arrays from programs that take turns come in ever new combinations, which have to earn their compiles."""
    if max(array.nbytes for array in arrays) <= _MOST_THROUGH_HOST:
        return False
    site = sites.here()
    units.refits[site] += len(arrays) > 1
    return len(arrays) == 1 or units.refits[site] <= units.ALLOWANCE


def staged(value: Value, capacities: Shape) -> jax.Array:
    fit([(value, capacities)])
    return backend.staged(value, capacities)


def refitted(arrays: Sequence[jax.Array], shapes: Sequence[Shape]) -> list[jax.Array]:
    return _run(_refitting(arrays, shapes), _CHANGE, list(arrays))


def _refitting(arrays: Sequence[jax.Array], shapes: Sequence[Shape]) -> Variant:
    return pieces.refitting(tuple([(array.dtype, SHAPE(array), shape) for array, shape in zip(arrays, shapes)]))


def corner(value: Value, box: Sequence[range]) -> np.ndarray | None:
    """Downloads a box of a finished value's elements. None if it is better to have them all."""
    array = value.data
    if type(array) is np.ndarray or value.is_downloaded or array.nbytes < _LEAST_SPARED:
        return None
    capacities = tuple([min(_rung(len(span)), length) for span, length in zip(box, array.shape)])
    nbytes = int(np.prod(capacities)) * array.dtype.itemsize
    if array.nbytes - nbytes < max(_LEAST_SPARED, 3 * nbytes):
        return None
    starts = [min(span.start, length - room) for span, length, room in zip(box, array.shape, capacities)]
    variant, packed = pieces.corner(array.dtype, array.shape, capacities), np.array(starts, np.int64).tobytes()
    [part] = _run(variant, "a corner to download", [*(variant.arguments.get(packed) or variant.staged(packed)), array])
    inside = [slice(span.start - start, span.stop - start) for span, start in zip(box, starts)]
    return backend.get(part, sites.here())[tuple(inside)]


def _rung(size: int) -> int:
    """The next power of four."""
    return 1 << ((size - 1).bit_length() + 1) // 2 * 2


def _run(variant: Variant, what: str, arguments: list[jax.Array]) -> list[jax.Array]:
    program = variant.programs.get(())
    if program is None or program.runs > program.plan.patience:
        program, seconds = report.compiling(variant.build, ())
        report.made_piece(program, what, sites.here(), seconds)
    [results] = program.start(arguments)
    report.ran(program)
    return results
