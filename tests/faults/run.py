"""Compares seeded random training loops, each with bad batches or an interrupt, with the CPU."""

import argparse
import contextlib
import gc
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=2000, help="how many to run")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first")
    options = parser.parse_args()
    sys.path[0] = str(Path(__file__).parents[1])
    from faults.injecting import check_seed, loop_of

    import torch_limber
    from torch_limber._src import debug

    debug.verify, faults = True, 0
    gc.freeze()
    warnings.simplefilter("ignore")
    for done, seed in enumerate(range(options.seed, options.seed + options.loops), 1):
        try:
            check_seed(seed)
        except Exception:
            faults += 1
            print(f"\nWith --seed {seed} --loops 1, {loop_of(seed)}:\n{traceback.format_exc()}", flush=True)
            with contextlib.suppress(Exception):
                torch_limber.sync()
        if done % 100 == 0 or done == options.loops:
            print(f"{done} loops, {torch_limber.metrics().compiles} compiles, {faults} faults", flush=True)
    return faults > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # programs that never come again would crowd out the user's own
        os.environ["LIMBER_CACHE_DIR"] = cache
        sys.exit(main())
