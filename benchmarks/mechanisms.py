"""What each of the runtime's mechanisms gains: a workload's times with it switched off, over those with it on."""

import functools
import pathlib
import tempfile
from collections.abc import Sequence

from tabulate import tabulate
from tqdm import tqdm

from .measure import Job, Process

#: For each switch of `tuning.Switches`, the workload that is run unless others are asked for.
SHOWN_BY = {
    "stretches": "deep_convnet",
    "whole_programs": "deep_convnet",
    "drafts": "teacher_forcing",
    "tightening": "varlen_bert",
    "forecast": "static_gpt",
    "early_update": "static_gpt",
    "call_replay": "deep_decoding",
    "backward_replay": "deep_bert",
    "clipping_replay": "deep_bert",
    "grouped_updates": "deep_bert",
    "templates": "deep_decoding",
    "transposes": "static_convnet",
    "kept_memory": "moe",
    "yielding_threads": "static_gpt",
    "rare_collections": "moe",
}


@functools.cache
def _times(workload: str, without: str, hardware: str, steps: int, rounds: int) -> list[float]:
    """The first step, the whole run and a steady step, from a cold cache. Each is the best of the rounds."""
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as name:
            run = Process(Job(workload, "limber", hardware, steps, 600, without), pathlib.Path(name)).finish()
        times.append((run.seconds[0], sum(run.seconds), run.steady))
    return list(map(min, zip(*times)))


def table(switches: Sequence[str], workloads: Sequence[str], hardware: str, steps: int, rounds: int) -> str:
    switches = list(SHOWN_BY) if "each" in switches else switches
    rows = []
    for switch, workload in tqdm([(s, w) for s in switches for w in workloads or [SHOWN_BY[s]]], unit="run"):
        on, off = (_times(workload, without, hardware, steps, rounds) for without in ("", switch))
        rows.append([switch, workload, *(f"{slow / quick - 1:+.0%}" for quick, slow in zip(on, off))])
    headers = ["without", "workload", "first step", f"{steps} steps", "steady step"]
    return f"How much longer limber takes\n\n{tabulate(rows, headers, 'pipe', disable_numparse=True)}"
