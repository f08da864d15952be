"""Sizes that only the device knows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import debug
from ..record.dispatch import call, run
from ..record.recorder import apply
from ..record.tensor import LimberTensor, forms
from ..runtime import pending
from ..sizes import node_of, to_torch, unwrapped
from ..threads import context
from ..xla.rules import indexing

aten = torch.ops.aten


def size_of(count: torch.Tensor, bound: Any, operator: str) -> Any:
    """The size that a 0-dim integer tensor will turn out to hold. `bound` is a size that it cannot pass, or None."""
    if debug.mode == "eager" or context.is_scripted:
        return int(count)
    tape = pending.current().tape
    high = math.inf if bound is None else tape.most(unwrapped(bound))
    if high == 0:
        return 0
    count = count if count._form is count._storage.value.form else count.clone()  # type: ignore[attr-defined]
    return to_torch(tape.count(count._storage.value, high, operator), tape)  # type: ignore[attr-defined]


def kept(mask: LimberTensor, operator: str) -> Any:
    """How many elements are not zero. One mask gives one size: within a cut a symbol, and after it the int."""
    return run(lambda *_: _facts(mask, operator), (), {})["count"]


def coordinates(mask: LimberTensor, operator: str) -> tuple[torch.Tensor, ...]:
    """For each axis, the coordinates of the elements that are not zero. They are shared: never write to them."""
    facts = run(lambda *_: _facts(mask, operator), (), {})
    if "coordinates" not in facts:
        facts["coordinates"] = apply(indexing.coordinates, mask, facts["count"])
        pending.current().on_failure(lambda: facts.pop("coordinates", None))
    return facts["coordinates"]


def found_among(given: Sequence[torch.Tensor]) -> list[tuple[LimberTensor, tuple[torch.Tensor, ...]]]:
    """The masks whose coordinates the tape has, with those. A trace that is given both need not find them again."""
    tape = pending.current().tape
    masks = [x for x in given if isinstance(x, LimberTensor) and x._storage.value.counts] if tape.masks else []
    facts = [tape.masks.get((mask._storage.value, forms(mask, tape)[0]), {}) for mask in masks]
    return [(mask, known["coordinates"]) for mask, known in zip(masks, facts) if known.get("coordinates")]


def assume(mask: LimberTensor, found: tuple[torch.Tensor, ...]) -> None:
    """Takes these for a mask's coordinates."""
    tape = pending.current().tape
    tape.masks[mask._storage.value, forms(mask, tape)[0]] = {"count": found[0].shape[0], "coordinates": found}


def _facts(mask: LimberTensor, operator: str) -> dict[str, Any]:
    tape = pending.current().tape
    form, value = forms(mask, tape)[0], mask._storage.value
    facts = tape.masks.get((value, form))
    if facts is None:
        # Masks that were computed in the same way are the same mask, as in `x[t > 0] + y[t > 0]`.
        derivation = tape.derivation(value.slot) if value.tape is tape else value
        facts = tape.masks[value, form] = tape.masks.setdefault((derivation, value.form, form), {})
    if "count" not in facts:
        count = _earlier_count(mask)
        if count is None:
            total = call(aten.sum.default, mask if mask.dtype == torch.bool else call(aten.ne.Scalar, mask, 0))
            count = size_of(total, to_torch(form.numel, tape), operator)
        facts["count"] = count
        pending.current().on_failure(facts.clear)
    pending.current().on_failure(functools.partial(setattr, value, "counts", value.counts))
    value.counts = (value.counts or {}) | {_key(mask): facts["count"]}
    return facts


def _key(mask: LimberTensor) -> Any:
    """Symbolic forms do not outlive their tape, so the usual view, the whole storage, goes by another name."""
    form = mask._form
    return None if form is mask._storage.value.form else form if not form.symbolic else (form, mask._scope)


def _earlier_count(mask: LimberTensor) -> Any:
    count = (mask._storage.value.counts or {}).get(_key(mask))
    node = node_of(count)
    if node is None:
        return count
    home: Any = node.home
    if not home.is_settled:
        return count  # even if it is taken to be known, since that check may yet fail
    return node.expr if node.scope is None else None
