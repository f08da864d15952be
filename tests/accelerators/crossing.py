"""Lowers programs for CUDA and TPU with no such device. That is JAX's half of a compile: XLA may yet refuse one."""

import contextlib
import re
import warnings
from unittest import mock

import numpy as np
import torch
from opinfo import comparing
from support import DEV

from torch_limber._src import caches
from torch_limber._src.runtime import pending
from torch_limber._src.runtime.cache import disk, executables
from torch_limber._src.runtime.run import Run
from torch_limber._src.threads import context
from torch_limber._src.xla import backend
from torch_limber._src.xla.accelerators import Cuda, Tpu
from torch_limber._src.xla.lowering import Lowering
from torch_limber._src.xla.plan import Capacities, Grouping, Plan

PLATFORMS = {"cuda": Cuda(), "tpu": Tpu()}
_ROOM_WITHOUT_A_BOUND = 64


def _pending_plan():
    tape = pending.current().tape
    tape.cut = "the test", tape.calls[-1].site
    run = Run(tape)
    places = np.arange(len(run.numbers))
    grouping = Grouping(run.graph, run.numbers, places < 0, places)
    rooms = [_ROOM_WITHOUT_A_BOUND if bound == np.inf else max(int(bound), 1) for bound in grouping.bounds({})]
    return Plan(grouping, Capacities({}, rooms), tuple(sorted(run.outputs)), {})


def plans_of(work):
    """What `work` leaves pending is neither compiled nor run. Only what it reads on the way is."""
    plans, build = [], executables.build
    caches.clear()
    with (
        mock.patch.object(context, "pending", pending.Pending(), create=True),
        mock.patch.object(executables, "build", lambda plan: plans.append(plan) or build(plan)),
        mock.patch.object(disk, "load", lambda _: None),
    ):
        _alive = work()
        if pending.current().tape.calls:
            plans.append(_pending_plan())
        pending._everyone.discard(pending.current())
    return plans


def text(plan, platform):
    with backend.tracing(PLATFORMS[platform]):
        return Lowering(plan).lower(platform).as_text()


def _is_wide(plan):
    specs = (s for p in plan.grouping.graph.patterns for s in (*p.inputs, *(r for n in p.nodes for r in n.results)))
    return any(spec.dtype in (torch.float64, torch.complex128) for spec in specs)


def has_float64_array(module):
    """A program's own float arguments are one such vector, from which it only slices scalars."""
    lines = (line for line in module.splitlines() if not re.search("@main|@program|slice %arg", line))
    return any(set(shape) - set("1x") for line in lines for shape in re.findall(r"<((?:\d+x)+)(?:complex<)?f64", line))


def remarks(plans):
    """For each platform, what keeps the plans from running there. Under "float64", whether they widen an array."""
    found = {}
    for plan in plans:
        for platform in PLATFORMS:
            try:
                module = text(plan, platform)
            except Exception as error:
                found[platform] = str(getattr(error, "message", error)).splitlines()[0][:160]
                continue
            if calls := re.findall(r"custom_call @(\S*(?:lapack|callback|cpu)\w*)", module):
                found[platform] = f"calls {calls[0]} on the host"
            elif platform == "tpu" and re.search(r"bitcast_convert.*f64>", module):
                found[platform] = "takes the bits of a float64"
            if has_float64_array(module) and not _is_wide(plan):
                found["float64"] = "holds a float64 array"
    return found


def of_operator(name, is_dynamic, judge=remarks):
    """What `judge` says of the plans for one sample of an entry, forward and backward. None if the CPU accepts none."""
    op = comparing.OPERATORS[name]
    dtype = comparing.main_dtype(op)
    dim = 0 if is_dynamic and not name.startswith("as_strided") else None

    def call(sample, device):
        placed = comparing.moved(op, sample, device, dim)
        result = comparing.plain(op, placed)
        return result, comparing.gradients(result, placed)

    def has_elements(sample):
        return all(tensor.numel() and tensor.dim() for tensor in comparing.tensors(sample[0]))

    with warnings.catch_warnings(action="ignore"):
        samples = comparing.samples_of(op, dtype, int(is_dynamic), op.supports_autograd and dtype.is_floating_point)
        for sample in sorted(samples, key=has_elements, reverse=True):
            accepted = None
            with contextlib.suppress(Exception):  # the database lists some calls that the CPU itself refuses
                accepted = call(sample, "cpu")
            if accepted:
                return judge(plans_of(lambda: call(sample, DEV)))  # noqa: B023
    return None
