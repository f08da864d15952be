"""What each of the runtime's mechanisms gains: a workload's times with it switched off, over those with it on."""

import pathlib
import statistics
import tempfile
from collections.abc import Sequence

from tabulate import tabulate
from tqdm import tqdm

from .measure import Job, Process

#: For each switch of `tuning.Switches`, the workload that is run unless others are asked for.
SHOWN_BY = {
    "stretches": "teacher_forcing",
    "whole_programs": "deep_bert",
    "drafts": "teacher_forcing",
    "tightening": "varlen_bert",
    "forecast": "static_gpt",
    "call_replay": "deep_decoding",
    "backward_replay": "deep_bert",
    "list_replay": "deep_bert",
    "grouped_updates": "deep_bert",
    "templates": "sparse_attention",
    "transposes": "static_convnet",
    "kept_memory": "moe",
    "yielding_threads": "static_gpt",
    "rare_collections": "moe",
}

_LAP = 5


def _times(workload: str, switches: Sequence[str], hardware: str, steps: int) -> list[tuple[float, ...]]:
    """For each switch: the first step, the first half and the median of the second, from an empty cache.

    The processes warm up one after the other. They then take turns, so that the machine's noise falls on all alike.
    """
    with tempfile.TemporaryDirectory() as name:
        processes = []
        for switch in switches:
            job = Job(workload, "limber", hardware, steps, 600, switch, lap=_LAP)
            processes.append(Process(job, pathlib.Path(tempfile.mkdtemp(dir=name))))
            processes[-1].run_a_lap()
        for process in processes * ((steps - steps // 2) // _LAP):
            process.run_a_lap()
        runs = [process.finish() for process in processes]
    return [(run.seconds[0], sum(run.seconds[: steps // 2]), statistics.median(run.steady_steps)) for run in runs]


def table(switches: Sequence[str], workloads: Sequence[str], hardware: str, steps: int) -> str:
    switches, rows = list(SHOWN_BY) if "each" in switches else switches, []
    for workload in tqdm(workloads or dict.fromkeys(map(SHOWN_BY.get, switches)), unit="workload"):
        own = [switch for switch in switches if workloads or SHOWN_BY[switch] == workload]
        on, *others = _times(workload, ["", *own], hardware, steps)
        for switch, off in zip(own, others):
            rows.append([switch, workload, *(f"{slow / quick - 1:+.0%}" for quick, slow in zip(on, off))])
    headers = ["without", "workload", "first step", f"first {steps // 2} steps", "steady step"]
    return f"How much longer limber takes\n\n{tabulate(rows, headers, 'pipe', disable_numparse=True)}"
