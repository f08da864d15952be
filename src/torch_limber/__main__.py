"""`python -m torch_limber` prints what a bug report should begin with, and with `--self-test` tries the device."""

import argparse

from ._src.integrations import self_test
from ._src.runtime.installation import describe

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m torch_limber", description="Describes limber's installation.")
    parser.add_argument("--self-test", action="store_true", help="compare the device with the CPU, for about a minute")
    options = parser.parse_args()
    print(describe(), flush=True)
    if options.self_test:
        raise SystemExit(not self_test.report(self_test.TRIALS))
