"""Runs a training loop with bad batches or an interrupt, beside the same loop on the CPU."""

import contextlib
import inspect
import random
import re
import signal
import sys
import traceback
from unittest import mock

import torch
from faults.training_loops import Loop, Training
from support import DEV

import torch_limber
from torch_limber._src import debug, interrupts

BATCHES = 6
#: This many seeds in a row have one loop, and so share its programs. Their faults differ.
FAULTS_PER_LOOP = 20


def loop_of(seed):
    return Loop.drawn(random.Random(seed // FAULTS_PER_LOOP))


def check_seed(seed):
    choices, loop = random.Random(seed), loop_of(seed)
    if choices.random() < 0.4:
        check_interrupt(loop, choices.randrange(BATCHES - 1), choices.randrange(1, choices.choice([600, 2000])))
    else:
        places = choices.sample(range(BATCHES), choices.choice([1, 1, 2]))
        check_bad_batches(loop, {place: choices.choice(["id", "label"]) for place in places})


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-8)


def in_its_unit(check):
    def checking(loop, *faults):
        # Past its usual limit, Dynamo would leave the later models uncompiled.
        with mock.patch.object(debug, "unit", loop.unit), torch._dynamo.config.patch(recompile_limit=64):
            check(loop, *faults)

    return checking


@in_its_unit
def check_bad_batches(loop, mistakes):
    """An error must arrive by the next step or read, and say what it cost. All else must be as on the CPU."""
    ours, twin, first_bad = Training(loop, DEV), Training(loop, "cpu"), None
    for i in range(BATCHES):
        if first_bad is None:
            with contextlib.suppress(IndexError):
                twin.batch(i, mistakes.get(i))
            first_bad, passes = (i if i in mistakes else None), ours.passes
        try:
            ours.batch(i, mistakes.get(i))
        except IndexError as error:
            assert first_bad is not None and "training_loops.py" in str(error), error
            cost = re.search(r"took back (\d) optimizer steps? and (\d) backward", str(error))
            steps, lost = map(int, cost.groups()) if cost else (0, 0)
            assert lost == ours.passes - passes and steps <= (ours.phase == "updating"), error
            first_bad = None
        is_checked = (i + 1) % loop.accumulates == 0 or (loop.reads_every and i % loop.reads_every == 0)
        assert first_bad is None or not is_checked, f"batch {first_bad} had not raised by batch {i}"
    assert_same(ours.state(), twin.state())


@in_its_unit
def check_interrupt(loop, place, call):
    """A signal must arrive as itself. Outside an update it must change no weight, and training must go on."""
    ours, twin = Training(loop, DEV), Training(loop, "cpu")
    for i in range(BATCHES):
        ours.phase = "before"  # the signal may fall before the batch's first line
        if i != place:
            ours.batch(i)
        elif is_interrupted(lambda: ours.batch(place), call, (KeyboardInterrupt, TimeoutError)[call % 2]):
            if ours.phase == "after":
                twin.batch(i)
            if ours.phase != "updating":
                assert_same(ours.learned(), twin.learned())
            ours.tidy()
            twin = ours.on_cpu()
            continue
        twin.batch(i)
    assert_same(ours.state(), twin.state())
    torch_limber.sync()


def is_interrupted(function, call, kind=KeyboardInterrupt):
    """Sends a real signal, whose handler raises `kind`, on entry to the `call`th Python function, if there is one."""
    calls, stack = 0, []

    def handle(*_):
        raise kind("from the handler")

    def count(frame, *_):
        nonlocal calls
        calls += not frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one is traced, but takes no signal
        if calls == call:
            stack[:] = traceback.format_stack(frame, limit=4)
            if re.search(r"_dynamo.guards|in guard\n|in __eq__\n", "".join(stack)):
                calls -= 1  # Dynamo takes any exception in a guard for a no, on every device
                return
            sys.settrace(None)
            signal.raise_signal(signal.SIGUSR1)

    handler, hook = signal.signal(signal.SIGUSR1, handle), sys.unraisablehook
    sys.unraisablehook = interrupts.raising_signals_again(hook)  # pytest has put its own in the place of limber's
    try:
        sys.settrace(count)
        function()
    except kind as error:
        assert type(error) is kind and str(error) in ("from the handler", ""), "".join([f"{error!r} came of\n", *stack])
        return True
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, handler)
        sys.unraisablehook = hook
    assert calls < call, "".join(["The signal was swallowed in\n", *stack])
    return False
