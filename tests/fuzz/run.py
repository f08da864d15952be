"""Compares seeded random programs with the CPU: views, writes, masks, late errors, backward and arithmetic."""

import argparse
import faulthandler
import gc
import os
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

BATCH = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000, help="how many to run")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first")
    parser.add_argument("--log", type=Path, help="a file to note each batch in, from which a second run goes on")
    options = parser.parse_args()
    sys.path[0] = str(Path(__file__).parents[1])
    from fuzz.checking import batch, report

    from torch_limber._src import debug
    from torch_limber._src.runtime.cache import disk

    debug.verify = True
    disk.store = lambda name, contents: None  # no program comes again
    faulthandler.enable()
    gc.freeze()  # tracing allocates so much that collecting the imports again and again shows
    warnings.filterwarnings("ignore", "limber has compiled")
    noted = options.log.read_text() if options.log and options.log.exists() else ""
    begun = set(map(int, re.findall(r"^batch (\d+):", noted, re.MULTILINE)))
    done = faults = 0
    with open(options.log or os.devnull, "a", buffering=1) as log:
        for seed in sorted(set(range(options.seed, options.seed + options.programs, BATCH)) - begun):
            print(f"\nbatch {seed}:", end=" ", file=log)  # one that kills the process is left without a verdict
            text = report(batch(seed, BATCH))
            print("wrong" if text else "right", end="", file=log)
            done, faults = done + BATCH, faults + bool(text)
            if text:
                print(f"\nWith --seed {seed} --programs {BATCH}:\n{text}\n", flush=True)
            if done % 500 == 0:
                print(f"{done} programs, {faults} faults, {time.process_time():.0f} s of CPU", flush=True)
    print(f"Ran {done} programs, and found {faults} faults.")
    return faults > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LIMBER_CACHE_DIR"] = cache
        sys.exit(main())
