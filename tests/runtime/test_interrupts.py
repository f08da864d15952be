"""Ctrl-C arrives as itself wherever it falls, and the device goes on."""

import pytest
import torch
from faults.injecting import is_interrupted
from support import DEV, in_new_process, noise
from torch.nn import functional

import torch_limber
from torch_limber._src import debug
from torch_limber._src.record import dispatch
from torch_limber._src.runtime import pending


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
        arrived += is_interrupted(step, call)
        assert torch.is_grad_enabled() and not (dispatch.is_handling() or dispatch.lazy_depth.value), call
        torch_limber.sync()
    assert arrived > 100 and step() == want


def test_while_a_size_is_read_for_an_argument(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = noise(4).to(DEV)
    size = x[x > 0].shape[0]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pending.Pending, "read_size", interrupt)
        x.view(1, 1, 1, 1, 4).flip([size])
    assert size == (noise(4) > 0).sum()


def test_during_a_compile_at_the_end_of_a_process(tmp_path):
    program = """
        import os, signal
        from torch_limber._src.runtime.cache import executables
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile = executables._compile

        def interrupted(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            executable = compile(*arguments)
            print("compiled")
            return executable

        executables._compile = interrupted
        try:
            torch.ones(3, device=DEV).sin().tolist()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert sorted(in_new_process(program, LIMBER_CACHE_DIR=str(tmp_path)).split()) == ["compiled", "interrupted"]
