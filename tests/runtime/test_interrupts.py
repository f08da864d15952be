"""What a signal's handler raises arrives as itself wherever it falls, and the device goes on."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from faults.injecting import is_interrupted
from support import DEV, in_new_process, noise
from torch.nn import functional

import torch_limber
from torch_limber._src import debug, interrupts
from torch_limber._src.record import dispatch
from torch_limber._src.runtime import pending
from torch_limber._src.runtime.cache import executables

KINDS = (KeyboardInterrupt, TimeoutError, RuntimeError)


def test_at_any_call_of_a_step_with_a_dynamic_size(monkeypatch):
    monkeypatch.setattr(debug, "unit", "pieces")  # what an interrupt leaves pending is another graph each time
    weight, labels = noise(4, 3).to(DEV).requires_grad_(), torch.tensor([0, 1, 2, 1]).to(DEV)
    optimizer = torch.optim.SGD([weight], lr=0)

    def step():
        optimizer.zero_grad()
        kept = labels > 0
        loss = functional.cross_entropy((weight[kept] * 2).view(-1, 3), labels[kept])
        loss.backward()
        optimizer.step()
        return loss.item()

    want, arrived = [step() for _ in range(4)][-1], 0
    for call in range(1, 900, 4):
        arrived += is_interrupted(step, call, KINDS[call % len(KINDS)])
        assert torch.is_grad_enabled() and not (dispatch.is_handling() or pending.current().lazy_depth), call
        torch_limber.sync()
    assert arrived > 100 and step() == want


@pytest.fixture(params=KINDS)
def kind(request):
    """What the handler of SIGUSR1 raises."""

    def handle(number, frame):
        del number, frame
        raise request.param

    before = signal.signal(signal.SIGUSR1, handle)
    yield request.param
    signal.signal(signal.SIGUSR1, before)


def interrupt(*_):
    signal.raise_signal(signal.SIGUSR1)


def test_while_a_size_is_read_for_an_argument(monkeypatch, kind):
    x = noise(4).to(DEV)
    size = x[x > 0].shape[0]
    with monkeypatch.context() as patch, pytest.raises(kind):
        patch.setattr(pending.Pending, "read_size", interrupt)
        x.view(1, 1, 1, 1, 4).flip([size])
    assert size == (noise(4) > 0).sum()


def test_while_a_program_is_compiled_the_work_stays_pending(cold, monkeypatch, kind):
    build, has_arrived = executables.build, threading.Event()

    def slowly(plan):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        has_arrived.wait(60)
        return build(plan)

    x = noise(4).to(DEV).cos_()
    with monkeypatch.context() as patch, pytest.raises(kind) as caught:
        patch.setattr(executables, "build", slowly)
        x.cpu()
    has_arrived.set()
    assert not caught.value.args
    torch.testing.assert_close(x.cpu(), noise(4).cos())


@pytest.mark.parametrize("place", ["finalizer", "collector"])
def test_where_python_would_drop_it(monkeypatch, kind, place):
    monkeypatch.setattr(sys, "unraisablehook", interrupts.raising_signals_again(sys.unraisablehook))

    def once(*_):
        gc.callbacks.remove(once)
        interrupt()

    with pytest.raises(kind):
        if place == "finalizer":
            weakref.finalize(set(), interrupt)
        else:
            gc.callbacks.append(once)
            gc.collect(0)
        for _ in range(100):
            pass


def test_a_deferred_block_ends_first(kind):
    done = []
    with pytest.raises(kind), interrupts.deferred():
        interrupt()
        done.append(True)
    assert done


def test_hundreds_of_timers_in_a_training_loop():
    """A real timer also falls inside C++, as a traced call never does."""
    program = """
        import random, signal

        class Late(RuntimeError):
            pass

        def handle(*_):
            fired.append(True)
            raise Late

        signal.signal(signal.SIGALRM, handle)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).to(DEV)
        torch_limber._src.debug.unit = "pieces"

        def step():
            model.zero_grad()
            loss = model(torch.ones(2, 4).to(DEV)).square().mean()
            loss.backward()
            loss.item()

        arrived, delays = 0, random.Random(0)
        for _ in range(300):
            fired = []
            step()
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 3e-3))
                while not fired:
                    step()
                step()
            except Late:
                arrived += 1
        print(arrived)
    """
    assert in_new_process(program).split() == ["300"]


@pytest.mark.parametrize("status", [0, 3])
def test_a_compile_neither_holds_up_the_exit_nor_spoils_it(tmp_path, status):
    program = f"""if True:
        import os, signal, sys, torch, torch_limber
        from torch_limber._src.runtime.cache import executables
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile = executables._compile

        def for_ever(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                compile(*arguments)

        executables._compile = for_ever
        try:
            torch.ones(3, device="limber").sin().tolist()
        except KeyboardInterrupt:
            print("interrupted")
        sys.exit({status})
    """
    environment = os.environ | {"LIMBER_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment, timeout=100)
    assert (done.stdout, done.returncode) == ("interrupted\n", status), done.stderr
