"""Compares seeded random programs of views, writes, masks, reads, late errors and backward with the CPU."""

import argparse
import gc
import os
import sys
import tempfile
import warnings
from pathlib import Path

BATCH = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000, help="how many to run")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first")
    options = parser.parse_args()
    sys.path[0] = str(Path(__file__).parents[1])
    from fuzz.checking import batch, debug, report

    debug.verify = True
    gc.freeze()  # tracing allocates so much that collecting the imports again and again shows
    warnings.filterwarnings("ignore", "limber has compiled")
    faults = 0
    for done in range(0, options.programs, BATCH):
        if text := report(batch(options.seed + done, BATCH)):
            faults += 1
            print(f"\nWith --seed {options.seed + done} --programs {BATCH}:\n{text}\n", flush=True)
        if (done + BATCH) % 100 == 0 or done + BATCH >= options.programs:
            print(f"{done + BATCH} programs, {faults} faults", flush=True)
    return faults > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # programs that never come again would crowd out the user's own
        os.environ["LIMBER_CACHE_DIR"] = cache
        sys.exit(main())
