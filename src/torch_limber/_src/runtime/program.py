"""A compiled graph."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..graph import Value
from . import backend
from .lowering import Lowering
from .plan import Plan

_clock = itertools.count()


class Program:
    def __init__(self, plan: Plan) -> None:
        start = time.perf_counter()
        lowering = Lowering(plan)
        with jax.enable_x64(True), jax.default_device(backend.device()):
            self.executable: Any = lowering.lower().compile(backend.compile_options()).runtime_executable()
        self.seconds = time.perf_counter() - start
        self.plan, self.faults, self.donations = plan, lowering.faults, lowering.donations
        self.outputs = frozenset(plan.outputs)
        self.work = plan.capacities.work(plan.grouping)
        self.last_used = next(_clock)
        self._leaves = [(leaf, array.shape) for leaf, array in lowering.leaves.items()]
        self._number_dtypes = lowering.number_dtypes

    def arguments(self, numbers: np.ndarray, leaves: Sequence[Value], released: dict[int, int]) -> list[jax.Array]:
        """A buffer that the program will consume is copied first, unless it is among the `released`."""
        self.last_used = next(_clock)
        chosen = numbers[self.plan.grouping.leaders]
        arrays = [backend.put(chosen.view(dtype)) for dtype in self._number_dtypes]
        for leaf, shape in self._leaves:
            array = backend.staged(leaves[leaf], shape)
            arrays.append(backend.put(np.array(array)) if leaf in self.donations and leaf not in released else array)
        return arrays
