"""Writes that read their own storage, and what the guards cost a program that has no need of them."""

import re

import pytest
import torch
from fuzz.ways import running
from support import DEV, noise, through_mask

import torch_limber
from torch_limber._src import caches
from torch_limber._src.runtime.cache import executables
from torch_limber._src.xla import backend

WRITES = [
    "x[1:] = x[:-1].clone()",
    "x[:, 1:] += x[:, :-1] * 2",
    "x[:4] = x[:4].flip(-1)",
    "x[0] = x[0].T.clone()",
    "x.mT[:, 1:] = x[:, :-1].clone()",
    "x.view(-1, 6)[7:] = x.view(-1, 6)[:-7].clone()",
    "x.diagonal(0, 1, 2).copy_(x[:, 0].flip(1))",
    "x[order] = x[:6].clone()",
    "x[order[:1]] = x[5].T.clone()",
    "x.index_put_((order // 2,), x[2:8].flip(1), accumulate=True)",
    "x.index_copy_(2, order, x.clone())",
    "x.scatter_add_(2, order.expand(x.shape), x.flip(1))",
    "x += torch.zeros_like(x).index_copy_(1, order[:1], x.mT[:, :1])",
    "torch.add(x.flip(1), 1, out=x)",
    "torch.cat([x[:, 1:].clone(), x[:, :1].clone()], 1, out=x)",
]


@pytest.mark.parametrize(("way", "is_dynamic"), [("draft", False), ("draft", True), ("optimised", False)])
def test_a_write_reads_the_old_elements(way, is_dynamic):
    def run(device):
        rows, masks, order = torch.arange(288.0).view(8, 36), {}, torch.tensor([5, 3, 0, 1, 4, 2]).to(device)
        made = [through_mask(rows, 0, device, masks) if is_dynamic else rows.clone().to(device) for _ in WRITES]
        made = [x.view(-1, 6, 6).clone() for x in made]
        for _ in range(2):  # the first write follows a reshape, and the second is given the buffer of the first
            for line, x in zip(WRITES, made):
                exec(line, {"torch": torch, "x": x, "order": order})
            torch_limber.sync()
        return {line: x.cpu() for line, x in zip(WRITES, made)}

    with running(way, "donated"):
        torch.testing.assert_close(run(DEV), run("cpu"), rtol=0, atol=0)


@pytest.fixture
def compiled(monkeypatch):
    """Runs a function, and gives the optimised code of the last program that it compiled."""
    made, compile_ = [], executables._compile
    monkeypatch.setattr(executables, "_compile", lambda *arguments: made.append(compile_(*arguments)) or made[-1])

    def code(function):
        caches.clear()
        with running("optimised", "donated"):
            function()
            torch_limber.sync()
        return made[-1].hlo_modules()[0].to_string()

    return code


def test_the_update_of_a_cache_is_one_kernel_in_place(compiled):
    cache, new = noise(4, 64, 32).to(DEV) + 0.5, noise(4, 32).to(DEV)
    torch_limber.sync()
    code = compiled(lambda: cache[:, 7].copy_(new * 2))
    assert "input_output_alias" in code
    assert "opt-barrier" not in code
    assert not re.search(r"f32\[4,64,32\]\S* copy\(", code)


def test_a_training_step_keeps_its_fusions(compiled, monkeypatch, tmp_path):
    layers = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU("tanh"), torch.nn.ReLU(), torch.nn.Linear(8, 4)
    model, x, labels = torch.nn.Sequential(*layers).to(DEV), noise(6, 8).to(DEV), torch.arange(6).to(DEV) % 4

    def kernels():
        model.zero_grad()
        torch_limber.sync()
        code = compiled(lambda: torch.nn.functional.cross_entropy(model(x) * 0.3, labels).backward())
        return code.partition("ENTRY")[2].count(" fusion(")

    guarded = kernels()
    monkeypatch.setattr(type(backend.target()), "guards", ())
    monkeypatch.setenv("LIMBER_CACHE_DIR", str(tmp_path / "unguarded"))
    assert 0 < guarded <= kernels()
