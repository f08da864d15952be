"""What earlier processes learned about a graph: their plans, each with the name of its executable.

A plan that still holds is taken up without a probe, a trace or a compile. An entry is JSON, under a name that covers
the graph, limber's own source, jax and the hardware.
"""

from __future__ import annotations

import builtins
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import debug
from ...graph import Failure
from ...graph.key import Graph
from ...graph.pattern import Pattern
from ...xla.plan import Capacities, Grouping, Plan
from ...xla.program import Interface, Program
from ...xla.rule import is_built_in
from . import disk, executables

MOST_PLANS = 16
#: A smaller graph is traced faster than its entry is written.
LEAST_NODES = 8
_ERRORS = {
    kind.__name__: kind for kind in (*vars(builtins).values(), torch.linalg.LinAlgError) if isinstance(kind, type)
}


@functools.cache
def _source() -> str:
    return disk.digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))))


@functools.lru_cache(maxsize=1 << 12)
def _text(pattern: Pattern) -> str | None:
    """None if the text does not settle what the pattern computes, as with a user's own kernel."""
    text = repr(pattern)
    return None if " at 0x" in text or any(not is_built_in(node.rule) for node in pattern.nodes) else text


class Archive:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        texts = [_text(pattern) for pattern in graph.patterns] if graph.node_count >= LEAST_NODES else [None]
        self._name = None
        if None not in texts:
            setting = executables.environment(), repr((debug.mode, graph.key[1:]))
            self._name = disk.digest(_source(), *setting, *filter(None, texts))

    def _entries(self) -> list[dict[str, Any]]:
        return json.loads((self._name and disk.load(self._name)) or "[]")

    def plans(self) -> Iterator[tuple[Plan, Interface]]:
        """From the oldest."""
        for entry in self._entries():
            numbers, varies, labels = (np.array(entry[key], np.int64) for key in ("numbers", "varies", "labels"))
            grouping = Grouping(self._graph, numbers, varies.astype(bool), labels)
            capacities = Capacities(dict(entry["arguments"]), entry["symbols"])
            donations = dict(entry["donations"])
            checks = [Failure(position, _ERRORS[kind], message) for position, kind, message in entry["checks"]]
            leaves = [(leaf, tuple(shape)) for leaf, shape in entry["leaves"]]
            plan = Plan(grouping, capacities, tuple(entry["outputs"]), donations, False, entry["patience"])
            yield plan, Interface(entry["name"], leaves, donations, checks)

    def add(self, program: Program) -> None:
        plan, interface = program.plan, program.interface
        if self._name is None or any(_ERRORS.get(check.kind.__name__) is not check.kind for check in interface.checks):
            return
        entry = {
            "name": interface.name,
            "numbers": plan.grouping.numbers.tolist(),
            "varies": plan.grouping.varies.astype(int).tolist(),
            "labels": plan.grouping.labels.tolist(),
            "arguments": list(plan.capacities.arguments.items()),
            "symbols": plan.capacities.symbols,
            "outputs": plan.outputs,
            "patience": plan.patience,
            "leaves": interface.leaves,
            "donations": list(interface.donations.items()),
            "checks": [(check.position, check.kind.__name__, check.message) for check in interface.checks],
        }
        kept = [other for other in self._entries() if other["name"] != interface.name][1 - MOST_PLANS :]
        disk.store(self._name, json.dumps([*kept, entry], separators=(",", ":")).encode())
