"""Sweeps PyTorch's databases in full, and writes docs/operators.md from what it saw.

Leading arguments choose sweeps, as `modules` does test_modules.py, and the rest go to pytest: `--sw` stops at a
failure, and goes on from there the next time. OPINFO_SEED draws other samples and other dtypes. Only a run of all the
sweeps with the default seed writes the page.
"""

import collections
import itertools
import os
import pathlib
import sys
import textwrap
from importlib import metadata

import pytest
from gaps import GAPS

HERE = pathlib.Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

<!-- Written by `make opinfo`. Do not edit. -->

limber is tested on {total} entries of the operator database of PyTorch {version}, against the CPU: values, dtypes,
strides, gradients, in-place and `out=` forms, and errors. Each entry is in one of three groups.

| group | entries | what it costs |
| --- | --- | --- |
| [on the device](#on-the-device) | {lazy} | nothing: a size that depends on data stays on the device |
| [reads a size](#reads-a-size) | {reading} | with a size that depends on data, the graph is cut to find it |
| [falls back](#falls-back) | {falling} | the graph is cut, and the operator runs on the CPU |

An operator's own numbers (a power, a slope, a shift, a diagonal, padding, a norm's order) may change on every call.
The exceptions are compiled anew for each value: the window of a convolution or a pooling, the length of a Fourier
transform, and a number of repetitions, as in `diff` and `matrix_power`.

torchvision's operators are listed under [integrations](integrations.md#torchvision).
"""
READING = """\
All of these run on the device, and only a size that depends on data is read. The test is harsh: it takes the first, or
the last, dimension of *every* input out of a mask, weights included. A size is then read where it decides a rank or a
number of results, where it might be 1 and so broadcast, or where an axis cannot be padded. Such an axis (the length
of a Fourier transform, the side of a matrix whose eigenvectors or singular vectors are wanted) is also compiled anew
for each size. Each line comes from two samples, so other arguments may read more or less. `torch_limber.strict()`
finds a read in your own program.
"""


class Observations:
    def __init__(self):
        self.rows, self.verdicts = {}, collections.Counter()

    def pytest_runtest_logreport(self, report):
        self.rows.update({row[0]: row[1:] for key, row in report.user_properties if key == "operator"})
        for key, verdicts in report.user_properties:
            self.verdicts.update(map(" and ".join, verdicts) if key == "verdicts" and report.when == "call" else ())


def _table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page(rows):
    falling, reading, lazy = [], [], []
    for name, (is_forward, fallbacks, reads) in sorted(rows.items()):
        if fallbacks:
            parts = ", ".join(f"`{part}`" for part in fallbacks) + ("" if is_forward else " (not in a plain call)")
            falling.append([f"`{name}`", parts, GAPS.get(name, {}).get("device", "")])
        elif reads:
            passes = (", ".join(sorted((p for d, p in reads if d == dim), reverse=True)) for dim in ("first", "last"))
            reading.append([f"`{name}`", *passes])
        else:
            lazy.append(f"`{name}`")
    counts = {"total": len(rows), "lazy": len(lazy), "reading": len(reading), "falling": len(falling)}
    others = [[f"`{n}`", test, cause] for n in sorted(GAPS) for test, cause in GAPS[n].items() if test != "device"]
    sections = [
        INTRODUCTION.format(version=metadata.version("torch").partition("+")[0], **counts),
        "## Falls back\n\n" + _table(["operator", "what runs on the CPU", "why"], falling),
        *["## Known differences\n\n" + _table(["operator", "test", "cause"], others)] * bool(others),
        f"## Reads a size\n\n{READING}\n" + _table(["operator", "first dimension", "last dimension"], reading),
        "## On the device\n\n" + textwrap.fill(", ".join(lazy), 120) + "\n",
    ]
    return "\n".join(sections)


def main(arguments):
    os.environ["LONG_TESTS"] = "1"
    sweeps = {path.stem.removeprefix("test_"): str(path) for path in sorted(HERE.glob("test_*.py"))}
    chosen = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    if not set(chosen) <= set(sweeps):
        return f"the sweeps are {', '.join(sweeps)}"
    paths, options = [sweeps[name] for name in chosen or sweeps], arguments[len(chosen) :]
    seen = Observations()
    status = pytest.main([*paths, "-q", "--tb=line", *options], plugins=[seen])
    for verdict, count in sorted(seen.verdicts.items()):
        print(f"{count} samples are {verdict}")
    is_narrowed = chosen or any(
        option.startswith(("-k", "-x", "--lf", "--sw", "--maxf", "--des")) for option in options
    )
    has_finished = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if has_finished and not is_narrowed and os.environ.get("OPINFO_SEED", "0") == "0":
        PAGE.write_text(page(seen.rows))
        print(f"wrote {PAGE}")
    return status


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
