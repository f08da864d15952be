"""What earlier processes learned about a graph: their plans, each with the name of its executable.

A plan that still holds is taken up without a trace or a compile. An entry is JSON, under a name that covers
the graph, limber's own source, PyTorch, jax and the hardware.
"""

from __future__ import annotations

import builtins
import functools
import json
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import caches, debug, tuning
from ...graph import Failure
from ...graph.block import Pattern
from ...graph.key import Graph
from ...xla import backend
from ...xla.plan import Capacities, Grouping, Plan
from ...xla.program import Interface, Program
from ...xla.rule import is_built_in
from . import disk, executables

_ERRORS = {
    kind.__name__: kind for kind in (*vars(builtins).values(), torch.linalg.LinAlgError) if isinstance(kind, type)
}


@functools.cache
def _source() -> str:
    return disk.digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))))


@caches.lru()
def _digest(pattern: Pattern) -> str:
    """Empty if the text does not settle what the pattern computes, as with a user's own kernel."""
    is_settled = " at 0x" not in pattern.text and all(is_built_in(node.rule) for node in pattern.nodes)
    return disk.digest(pattern.text) if is_settled else ""


class Archive:
    def __init__(self, graph: Graph, label: Hashable) -> None:
        self._graph, digests = graph, list(map(_digest, graph.patterns))
        options = backend.target().compile_options()
        setting = repr((torch.__version__, debug.mode, debug.unit, tuning.on, options, graph.key[1:], label))
        self._name = all(digests) and disk.digest(_source(), executables.environment(), setting, "".join(digests))

    def load(self) -> Iterator[tuple[Plan, Interface]]:
        for entry in json.loads((self._name and disk.load(self._name)) or "[]"):
            numbers, varies, labels = (np.array(entry[key], np.int64) for key in ("numbers", "varies", "labels"))
            grouping = Grouping(self._graph, numbers, varies.astype(bool), labels)
            capacities = Capacities(dict(entry["arguments"]), tuple(entry["symbols"]))
            checks = [Failure(position, _ERRORS[kind], message) for position, kind, message in entry["checks"]]
            leaves = [(leaf, tuple(shape)) for leaf, shape in entry["leaves"]]
            plan = Plan(grouping, capacities, tuple(entry["outputs"]), dict(entry["replacements"]), *entry["kind"])
            plan = plan._replace(outer=entry["outer"] and capacities._replace(arguments=dict(entry["outer"])))
            if disk.has(entry["name"]):
                yield plan, Interface(entry["name"], leaves, dict(entry["donations"]), checks, *entry["size"])

    def store(self, programs: Sequence[Program]) -> None:
        kinds = {check.kind for program in programs for check in program.interface.checks}
        if self._name and all(_ERRORS.get(kind.__name__) is kind for kind in kinds):
            entries = [_entry(program.plan, program.interface) for program in programs]
            disk.store(self._name, json.dumps(entries, separators=(",", ":")).encode())


def _entry(plan: Plan, interface: Interface) -> dict[str, Any]:
    return {
        "name": interface.name,
        "numbers": plan.grouping.numbers.tolist(),
        "varies": plan.grouping.varies.astype(int).tolist(),
        "labels": plan.grouping.labels.tolist(),
        "arguments": list(plan.capacities.arguments.items()),
        "outer": plan.outer and list(plan.outer.arguments.items()),
        "symbols": plan.capacities.symbols,
        "outputs": plan.outputs,
        "replacements": list(plan.replacements.items()),
        "kind": (plan.is_draft, plan.is_piece),
        "leaves": interface.leaves,
        "donations": list(interface.donations.items()),
        "checks": [(check.position, check.kind.__name__, check.message) for check in interface.checks],
        "size": (interface.footprint, interface.lines),
    }
