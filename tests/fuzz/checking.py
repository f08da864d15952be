"""Runs random programs on the device and on the CPU, and compares all that they made.

Several programs make up a batch, and share its cuts, since compiling is what takes the time.
"""

import dataclasses
import random

import torch
from fuzz import tracing, ways
from fuzz.calculating import Calculator
from fuzz.overwriting import Overwriter
from fuzz.writing import LENGTHS, Writer, attempt, namespace, variables
from support import DEV, strides

import torch_limber
from torch_limber._src import caches

#: Lines that only the device can find wrong.
MISTAKES = [
    "new(0, [3], torch.float32)[torch.tensor([1, 3]).to(device)]",
    "new(0, [3], torch.int32) // new(0, [3], torch.int32).zero_()",
    "new(0, [3], torch.float32)[pattern(3, 4, 0)].max()",
    "new(0, [3], torch.float32)[pattern(3, 4, 1)][2]",
]

#: The second run makes the lengths a program's arguments and a trace's parameters, and the third reuses both.
CHANGING = [{name: length + more for name, length in LENGTHS.items()} for more in (0, 6, 2)]
#: How many times a chain of arithmetic is shaken, before an element that stays put counts as wrong.
SHAKES = 60


@dataclasses.dataclass
class Program:
    seed: int
    exact: bool
    is_arithmetic: bool
    #: A read comes between the first part and the second. The third comes after the batch's mistake, if it has one.
    parts: list[list[str]]


@dataclasses.dataclass
class Batch:
    programs: list[Program]
    ways: tuple[str, ...]
    reads: bool
    mistake: str | None
    lengths: list[dict[str, int]]

    def __str__(self):
        joints = ["# a read" if self.reads else "", self.mistake or "", ""]
        lines = [f"# {', '.join(self.ways)}; lengths {self.lengths}"]
        for program in self.programs:
            lines.append(f"# program {program.seed}")
            lines += [line for part, joint in zip(program.parts, joints) for line in (*part, joint) if line]
        return "\n".join(lines)


def batch(seed, size):
    """The programs from `seed` on."""
    choice = random.Random(-seed - 1)
    mistake = choice.choice(MISTAKES) if choice.random() < 0.15 else None
    lengths = CHANGING if choice.random() < 0.03 else [LENGTHS]
    programs = []
    for number in range(seed, seed + size):
        writer = choice.choice([Writer, Overwriter, Calculator])(number)
        first = len(writer.extend(choice.randint(0, 2)))
        writer.extend(choice.choice([2, 2, 2, 3, 3, 3, 4, 4, 6, 16]))
        writer.backward()
        if not writer.grad:
            writer.forget()
        second = len(writer.lines)
        lines = writer.extend(2, ["write_"]) if mistake and type(writer) is not Calculator else writer.lines
        parts = [lines[:first], lines[first:second], lines[second:]]
        programs.append(Program(number, writer.exact, type(writer) is Calculator, parts))
    chosen = ways.chosen(choice)
    lengths = CHANGING * 2 if "tight pieces" in chosen else lengths  # these serve from the second time on
    return Batch(programs, chosen, choice.random() < 0.3, mistake, lengths)


def same_error(line, ours, theirs):
    ours = ours or (theirs and attempt("sync()", {"sync": torch_limber.sync}))
    if type(ours) is not type(theirs):
        raise AssertionError(f"`{line}` raised {ours!r}, and on the CPU {theirs!r}") from ours


def drop_gradients(names):
    for tensor in variables(names).values():
        if torch.is_tensor(tensor):
            tensor.grad = None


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


def differs(a, b, tolerance):
    return ~torch.isclose(
        a, b, rtol=tolerance * torch.finfo(b.dtype).eps, atol=torch.finfo(b.dtype).tiny, equal_nan=True
    )


def shaken(lines, lengths, seed):
    """The CPU's results with the last bits of each `near` value changed, and now and then with denormals flushed."""
    generator = torch.Generator().manual_seed(seed)

    def near(x, dim=None):
        x = x if dim is None else x.index_select(dim, torch.randperm(x.shape[dim], generator=generator))
        shifts = torch.randint(-8, 9, x.shape, generator=generator).to(x.dtype) / 2  # an eps can be two last bits
        moved = torch.where(x.isfinite(), x + x * (shifts * torch.finfo(x.dtype).eps), x)
        return torch.where(x == 0, torch.where(shifts < 0, -x, x), moved)

    names = namespace("cpu", lengths, near)
    torch.set_flush_denormal(seed % 2 == 0)
    for line in lines:
        attempt(line, names)
    torch.set_flush_denormal(False)
    return names


def compare_arithmetic(ours, theirs, lines, lengths):
    for name, want in variables(theirs).items():
        got = ours[name].cpu()
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{name} is {got.dtype}{list(got.shape)}"
        wrong = differs(got, want, 256)
        for seed in range(SHAKES):
            if wrong.any():
                wrong &= ~differs(shaken(lines, lengths, seed)[name], want, 32)
        assert not wrong.any(), f"{name} has {got[wrong][:4]} at {wrong.nonzero()[0]}, and the CPU {want[wrong][:4]}"


def run(batch, lengths):
    # A program was checked for what the CPU leaves undefined only at the lengths that it was written for.
    sides = [(program, namespace(DEV, lengths), namespace("cpu", lengths)) for program in batch.programs]
    for part in (0, 1):
        for program, ours, theirs in sides:
            for line, raised, wanted in tracing.errors(program.parts[part], ours, theirs):
                if "cannot take back autograd's record" in str(raised):  # it follows a write that failed on both sides
                    drop_gradients(theirs)
                else:
                    same_error(line, raised, wanted)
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
        if program.is_arithmetic:
            compare_arithmetic(ours, theirs, program.parts[0] + program.parts[1], lengths)
        else:
            compare(ours, theirs, program.exact)


def fault(batch):
    """What goes wrong in a batch, or None."""
    with ways.running(*batch.ways):
        try:
            for lengths in CHANGING if tracing.IS_ON else batch.lengths:
                run(batch, lengths)
        except Exception as error:
            return error
        finally:
            attempt("sync()", {"sync": torch_limber.sync})
            caches.clear()
    return None


def simpler(batch):
    if half := len(batch.programs) // 2:
        yield dataclasses.replace(batch, programs=batch.programs[:half])
        yield dataclasses.replace(batch, programs=batch.programs[half:])
    plainer = [{"ways": plainer} for plainer in ways.plainer(batch.ways)]
    for change in ({"lengths": batch.lengths[:1]}, {"mistake": None}, {"reads": False}, *plainer):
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
