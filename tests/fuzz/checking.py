"""Runs random programs on the device and on the CPU, and compares all that they made.

Several programs make up a batch, and share its cuts, since compiling is what takes the time.
"""

import dataclasses
import random

import torch
from fuzz.writing import LENGTHS, Writer, attempt, namespace, variables
from support import DEV, strides

import torch_limber
from torch_limber._src import debug
from torch_limber._src.runtime.run import forget_programs

#: Lines that only the device can find wrong.
MISTAKES = [
    "new(0, [3], torch.float32)[torch.tensor([1, 3]).to(device)]",
    "new(0, [3], torch.int32) // new(0, [3], torch.int32).zero_()",
    "new(0, [3], torch.float32)[pattern(3, 4, 0)].max()",
    "new(0, [3], torch.float32)[pattern(3, 4, 1)][2]",
]


@dataclasses.dataclass
class Program:
    seed: int
    exact: bool
    #: A read comes between the first part and the second. The third comes after the batch's mistake, if it has one.
    parts: list[list[str]]


@dataclasses.dataclass
class Batch:
    programs: list[Program]
    mode: str
    reads: bool
    mistake: str | None
    lengths: list[dict[str, int]]

    def __str__(self):
        joints = ["# a read" if self.reads else "", self.mistake or "", ""]
        lines = [f"# LIMBER_DEBUG={self.mode}, lengths {self.lengths}"]
        for program in self.programs:
            lines.append(f"# program {program.seed}")
            lines += [line for part, joint in zip(program.parts, joints) for line in (*part, joint) if line]
        return "\n".join(lines)


def batch(seed, size):
    """The programs from `seed` on."""
    choice = random.Random(-seed - 1)
    mistake = choice.choice(MISTAKES) if choice.random() < 0.25 else None
    lengths = [LENGTHS]
    if choice.random() < 0.1:  # the second run makes the lengths arguments, and the third reuses that program
        lengths += [{name: length + more for name, length in LENGTHS.items()} for more in (6, 2)]
    programs = []
    for number in range(seed, seed + size):
        writer = Writer(number)
        first = len(writer.extend(choice.randint(2, 4)))
        writer.extend(choice.randint(2, 4))
        writer.backward()
        second = len(writer.lines)
        lines = writer.extend(2, ["write_"]) if mistake else writer.lines
        programs.append(Program(number, writer.exact, [lines[:first], lines[first:second], lines[second:]]))
    return Batch(programs, choice.choice(["", "poison"]), choice.random() < 0.4, mistake, lengths)


def same_error(line, ours, theirs):
    ours = ours or (theirs and attempt("sync()", {"sync": torch_limber.sync}))
    if type(ours) is not type(theirs):
        raise AssertionError(f"`{line}` raised {ours!r}, and on the CPU {theirs!r}") from ours


def compare(ours, theirs, exact):
    for name, want in variables(theirs).items():
        got = ours[name]
        if isinstance(want, int):
            assert int(got) == want, f"{name} is {int(got)}, and on the CPU {want}"
            continue
        has_grad = want._base is None and want.is_leaf and want.grad is not None
        pairs = [(got, want), (got.grad, want.grad)] if has_grad else [(got, want)]
        for x, y in pairs:
            torch.testing.assert_close(x.detach().cpu(), y.detach(), msg=lambda text, name=name: f"{name}: {text}")
        if exact and want.numel():
            layouts = [(strides(x), int(x.storage_offset())) for x in (got, want)]
            assert layouts[0] == layouts[1], f"{name} has strides and offset {layouts[0]}, and on the CPU {layouts[1]}"


def run(batch, lengths):
    # A program was checked for what the CPU leaves undefined only at the lengths that it was written for.
    sides = [(program, namespace(DEV, lengths), namespace("cpu", lengths)) for program in batch.programs]
    for part in (0, 1):
        for program, ours, theirs in sides:
            for line in program.parts[part]:
                same_error(line, attempt(line, ours), attempt(line, theirs))
        if batch.reads and part == 0:
            torch_limber.sync()
    if batch.mistake:
        _, ours, theirs = sides[0]
        error, wanted = attempt(batch.mistake, ours), attempt(batch.mistake, theirs)
        for program, ours, _ in sides:
            for line in program.parts[2]:
                if error is None and "arrived late" in str(raised := attempt(line, ours)):
                    error = raised
        same_error(batch.mistake, error, wanted)
    for program, ours, theirs in sides:
        compare(ours, theirs, program.exact)


def fault(batch):
    """What goes wrong in a batch, or None."""
    mode, debug.mode = debug.mode, batch.mode
    try:
        for lengths in batch.lengths:
            run(batch, lengths)
    except Exception as error:
        return error
    finally:
        attempt("sync()", {"sync": torch_limber.sync})
        forget_programs()
        debug.mode = mode
    return None


def simpler(batch):
    for program in batch.programs if len(batch.programs) > 1 else ():
        yield dataclasses.replace(batch, programs=[program])
    for change in ({"lengths": batch.lengths[:1]}, {"mistake": None}, {"reads": False}, {"mode": ""}):
        if (changed := dataclasses.replace(batch, **change)) != batch:
            yield changed
    for program in batch.programs if len(batch.programs) == 1 else ():
        for line in reversed([line for part in program.parts for line in part]):
            parts = [[other for other in part if other is not line] for part in program.parts]
            yield dataclasses.replace(batch, programs=[dataclasses.replace(program, parts=parts)])


def report(batch):
    """None if a batch is right, and otherwise the shortest program found that goes wrong, with its fault."""
    if (error := fault(batch)) is None:
        return None
    while found := next(((less, new) for less in simpler(batch) if (new := fault(less))), None):
        batch, error = found
    return f"{batch}\n{type(error).__name__}: {error}"
