"""Lowers a listing to a pure function of arrays. Each count gets its bound for a capacity, so none can overflow."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import ArrayLike

from .. import caches, sites, tuning
from ..graph import Failure
from ..graph.key import Graph
from ..graph.listing import Listing
from ..graph.node import Node
from ..graph.slots import position_of
from . import fusion, guards
from .dtypes import JAX_DTYPE, cast, is_float, is_inexact
from .embedding import Body, Error, Portable
from .guards.faults import sealed
from .lowering import Held, Lowering
from .padded import refit
from .plan import Capacities, Grouping, Plan


class Outcome(NamedTuple):
    results: list[Array]
    #: By slot.
    residuals: dict[int, Array]
    #: The number of the first check that failed, or -1.
    failed: ArrayLike = np.int32(-1)


class _Request(NamedTuple):
    listing: Listing
    #: The edge and the type of each array that is given.
    given: tuple[tuple[int, ShapedArray], ...]
    #: Likewise for each constant that JAX would narrow on its way in, with its bytes.
    wide: tuple[tuple[int, ShapedArray, bytes], ...]
    residuals: tuple[int, ...]
    checked: int
    has_x64: bool


def run(
    listing: Listing,
    bits: Array,
    leaves: Mapping[int, Array | np.ndarray],
    residuals: Sequence[int] = (),
    earlier: Outcome | None = None,
    checked: int = 0,
) -> Outcome:
    """`bits` are two random words. Those of the `residuals` that JAX can hold are returned beside the results.

    `earlier` is the outcome of the first `checked` calls. What it lacks of their values is computed again.
    """
    wide = {edge: x for edge, x in leaves.items() if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype}
    given = {edge: x for edge, x in leaves.items() if edge not in wide} | (earlier.residuals if earlier else {})
    request = _Request(
        listing,
        tuple([(edge, ShapedArray(x.shape, x.dtype)) for edge, x in given.items()]),
        tuple([(edge, ShapedArray(x.shape, x.dtype), x.tobytes()) for edge, x in wide.items()]),
        tuple(residuals),
        checked,
        jax.dtypes.canonicalize_dtype(np.int64) == np.int64,
    )
    body, kept = _body(request)
    *arrays, failed = body(bits, earlier.failed if earlier else np.int32(-1), *given.values())
    return Outcome(arrays[: len(listing.results)], dict(zip(kept, arrays[len(listing.results) :])), failed)


@caches.lru(tuning.FEW_ENTRIES)
def _body(request: _Request) -> tuple[Body, list[int]]:
    lowering = _Standalone(request)
    operands = [ShapedArray((2,), np.uint32), ShapedArray((), np.int32), *(aval for _, aval in request.given)]

    def program(*arrays: Array) -> list[Array]:
        return copy.copy(lowering).program(*arrays)  # JAX's caches keep this function, which must keep no tracer

    try:
        body = Body.of(guards.guarded(program, Portable.guards), operands, lowering.errors)
    except Failure as failure:
        raise failure.kind(lowering.explained(failure)[1]) from failure.__cause__
    return body, lowering.kept


class _Standalone(Lowering):
    """It is made under the user's settings, which say what dtypes its results have."""

    def __init__(self, request: _Request) -> None:
        listing = request.listing
        numbers = np.frombuffer(listing.numbers, np.int64)
        grouping = Grouping(Graph(listing.key), numbers, np.isin(range(len(numbers)), listing.draws), numbers)
        capacities = Capacities({}, [max(int(bound), 1) for bound in grouping.bounds({})])
        super().__init__(Plan(grouping, capacities, (*(slot for slot, _ in listing.results), *request.residuals), {}))
        self._request = request
        self._dtypes = [jax.dtypes.canonicalize_dtype(JAX_DTYPE[form.dtype]) for _, form in listing.results]
        dtypes = {slot: self.plan.output(slot).dtype for slot in request.residuals}
        self.kept = [slot for slot, dtype in dtypes.items() if jax.dtypes.canonicalize_dtype(dtype) == dtype]
        #: Filled in when the program is traced.
        self.errors: list[Error] = []

    def explained(self, failure: Failure) -> Error:
        label, site = self._request.listing.sources[failure.position]
        what = f"{failure.message}\nIt was raised by {label}" if failure.message else f"{label}\nIt was raised"
        return failure.kind, f"{what} at {sites.describe(site)}."

    def program(self, bits: Array, failed_before: Array, *operands: Array) -> list[Array]:
        request, grouping = self._request, self.grouping
        self._given = dict(zip((edge for edge, _ in request.given), operands))
        self._unknown = {id(x) for edge, x in self._given.items() if edge >= 0 and is_float(x.dtype)}
        for edge, aval, data in request.wide:
            self._given[edge] = jnp.asarray(np.frombuffer(data, aval.dtype).reshape(aval.shape))
        keys = grouping.numbers[grouping.leaders] ^ (cast(bits[0], np.int64) << 30 ^ cast(bits[1], np.int64))
        leaves = [cast(self._given[~leaf], wanted.dtype) for leaf, wanted in self.leaves.items()]
        arrays = dict(zip(self.plan.outputs, self._trace([keys], leaves)))
        checks = [(self.explained(f), f.position < request.checked or x) for f, x in zip(self.checks, self._passed)]
        results = []
        for (slot, form), dtype in zip(request.listing.results, self._dtypes):
            wide = refit(arrays[slot], list(map(int, form.sizes)))
            results.append(cast(wide, dtype))
            if dtype != wide.dtype and not is_inexact(dtype):
                site = sites.describe(request.listing.sources[position_of(slot)][1])
                message = f"a result at {site} does not fit in {dtype}: turn on jax_enable_x64."
                checks.append(((OverflowError, message), (results[-1] == wide).all()))
        self.errors += [error for error, _ in checks]
        failed = cast(-1, np.int32)
        for number, (_, holds) in reversed(list(enumerate(checks))):
            failed = jnp.where(holds, failed, number)
        if checks or request.checked:
            failed = jnp.where(failed_before < 0, failed, failed_before)
            results = [jnp.where(failed < 0, x, cast(_poison(x.dtype), x.dtype)) for x in results]
        return [*results, *(arrays[slot] for slot in self.kept), failed]

    def _handed_on(self, slot: int, held: Held, is_shared: bool) -> Held:
        """A residual takes the place of the calls that made it. Fusion is left to XLA, as in the code around."""
        return Held(self._given[slot], held.terms) if slot in self._given else held

    def _node(self, node: Node, held: list[Held], position: int) -> list[Held]:
        """The guards cannot tell what made a residual, so it is sealed wherever that fuses and costs no copy."""
        if fusion.chain_weight(node, ()):
            held = [x._replace(array=sealed(x.array)) if id(x.array) in self._unknown else x for x in held]
        return super()._node(node, held, position)


def _poison(dtype: np.dtype) -> float:
    """What JAX itself gives for an index that is out of bounds."""
    if is_inexact(dtype):
        return np.nan
    return True if dtype == np.bool_ else np.iinfo(dtype).min or np.iinfo(dtype).max
