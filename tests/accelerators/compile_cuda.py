"""Compiles the operator database and the benchmarks' steady steps for an H100, and fails on what XLA refuses."""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import statistics
import sysconfig
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={sysconfig.get_path('purelib')}/nvidia/cu13")

import conftest  # noqa: F401 (the tests' own settings)

# isort: split

import jax
import numpy as np
import torch
from accelerators import crossing, gaps, h100
from opinfo.comparing import OPERATORS
from tabulate import tabulate

import torch_limber
from benchmarks import by_hand
from benchmarks.backends import Limber
from benchmarks.workloads import FAMILIES, WORKLOADS
from torch_limber._src import caches, debug
from torch_limber._src.runtime import report
from torch_limber._src.runtime.cache import executables
from torch_limber._src.xla import backend
from torch_limber._src.xla.lowering import Lowering
from torch_limber._src.xla.program import Interface, Program

_STEPS = 4


@contextlib.contextmanager
def _with_zeros_for_results():
    """A step of a large model would take the CPU minutes, and its programs do not depend on its values."""

    def build(plan):
        lowering = Lowering(plan)
        return object(), Interface("", [(n, x.shape) for n, x in lowering.leaves.items()], {}, [], 0, 0), True

    def start(program, _):
        results = [np.zeros(x.shape, x.dtype) for x in map(program.plan.output, program.plan.outputs)]
        status = np.array([-1, *program.plan.capacities.symbols])
        return iter([list(map(backend.put, results + [status] * program.has_status))])

    with mock.patch.object(executables, "build", build), mock.patch.object(Program, "start", start):
        yield


def _steady_plans(name):
    """The programs of one step, each as often as it runs."""
    caches.clear()
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    is_large = name in FAMILIES["large"]
    with (
        mock.patch.object(debug, "unit", "program"),
        _with_zeros_for_results() if is_large else contextlib.nullcontext(),
    ):
        step = Limber("cpu").stepper(workload)
        for _ in range(_STEPS):
            torch_limber.reset_metrics()
            step(*workload.batch()).item()
            torch_limber.sync()
    return [(program.plan, runs) for program, runs in report.log.runs.items() if runs]


def _by_hand(name, rooms):
    workload, room = WORKLOADS[name](), round(statistics.mean(rooms or [0]))
    first_state, program = by_hand.program_for(workload)
    arguments = jax.eval_shape(lambda *batch: (first_state(), *batch), *by_hand.arrays_for(workload, workload.batch()))
    with mock.patch.multiple(by_hand, ROWS_KEPT=room, TOKENS_PER_EXPERT=room), jax.default_matmul_precision("highest"):
        return h100.cost_of(program.lower(*h100.placed(arguments)))


def of_workload(name):
    plans, ours = _steady_plans(name), h100.Cost()
    for plan, runs in plans:
        cost = h100.cost_of_plan(plan)
        ours = sum([cost] + [h100.Cost(cost.kernels, cost.flops, cost.moved)] * (runs - 1), ours)
    rooms = [room for plan, _ in plans for room in plan.capacities.symbols]
    return ours, _by_hand(name, rooms) if WORKLOADS[name] in by_hand.VERSIONS else None


def of_operator(name):
    def compiled(plans):
        return sum(map(h100.cost_of_plan, plans), h100.Cost())

    costs = [crossing.of_operator(name, is_dynamic, compiled) for is_dynamic in (False, True)]
    return sum(filter(None, costs), h100.Cost()) if any(costs) else None


def _tried(job, name):
    try:
        return job(name)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _row(name, who, cost, beside=None):
    figures = [cost.kernels, f"{cost.flops / 1e9:,.1f}", f"{cost.moved / 2**20:,.0f}", f"{cost.scratch / 2**20:,.0f}"]
    shares = [f"{cost.kernels / beside.kernels - 1:+.0%}", f"{cost.moved / beside.moved - 1:+.0%}"] if beside else []
    return [name, who, *figures, f"{cost.seconds:.1f}", *shares]


def main():
    parser = argparse.ArgumentParser(prog="make compile-cuda", description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="only the operators and workloads whose names hold one")
    parser.add_argument("-n", type=int, default=os.cpu_count(), help="how many processes")
    options = parser.parse_args()
    workloads = [*FAMILIES["large"], *FAMILIES["narrow"], *FAMILIES["regular"]]
    with concurrent.futures.ProcessPoolExecutor(options.n, multiprocessing.get_context("spawn")) as pool:
        started = [
            {name: pool.submit(_tried, job, name) for name in names if any(part in name for part in options.parts)}
            for job, names in ((of_workload, workloads), (of_operator, OPERATORS))
        ]
        steps, operators = ({n: found for n, future in part.items() if (found := future.result())} for part in started)
    refused = {name: found for name, found in (steps | operators).items() if isinstance(found, str)}
    steps = {name: found for name, found in steps.items() if name not in refused}
    print(*(f"{name} was refused: {why}" for name, why in refused.items()), sep="\n")
    looping = [name for name, cost in operators.items() if name not in refused and cost.loops]
    print(f"\nOperators with a loop of unknown trip count: {', '.join(looping) or 'none'}")
    loops = [f"{name} ({loop})" for name, (ours, _) in steps.items() for loop in dict.fromkeys(ours.loops)]
    print(f"Steps with one: {', '.join(loops) or 'none'}\n")
    rows = []
    for name, (ours, theirs) in steps.items():
        rows += [_row(name, "limber", ours, theirs), *([_row(name, "by hand", theirs)] if theirs else [])]
    headers = [
        "step",
        "",
        "kernels",
        "GFLOP",
        "MiB moved",
        "MiB of scratch",
        "compile, s",
        "more kernels",
        "more bytes",
    ]
    print(tabulate([row + [""] * (len(headers) - len(row)) for row in rows], headers, "pipe"))
    compiled = len(operators.keys() - refused.keys())
    print(f"\n{compiled} of {len(operators)} entries compile ({compiled / max(len(operators), 1):.1%})")
    return bool(refused.keys() - gaps.UNLOWERED["cuda"])


if __name__ == "__main__":
    raise SystemExit(main())
