"""The update of Adam, AdamW and SGD is one call, and the optimizer behaves as it does on the CPU."""

import copy
import itertools

import numpy as np
import pytest
import torch
from support import DEV, counting, noise, to_host
from torch import optim

import torch_limber
from torch_limber._src import tuning
from torch_limber._src.runtime import pending, report

STOCK = {
    "adam": (optim.Adam, {"weight_decay": 0.1}),
    "adamw": (optim.AdamW, {"lr": np.float64(0.1)}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "maximize": True, "betas": (0.0, 0.6)}),
    "sgd": (optim.SGD, {"weight_decay": 0.1, "maximize": True}),
    "momentum": (optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def _weights(device, dtype=torch.float32):
    return [x.to(device, dtype).requires_grad_() for x in (noise(3, 4).t(), noise(5, seed=1), noise(seed=2))]


def _step(optimizer, seed, absent=None):
    for i, weight in enumerate(optimizer.param_groups[0]["params"]):
        weight.grad = None if i == absent else noise(*weight.shape, seed=seed + i).to(weight)
    optimizer.step()


def _outcome(optimizer):
    weights = optimizer.param_groups[0]["params"]
    return to_host([weights, [weight.grad for weight in weights], optimizer.state_dict()["state"]])


@pytest.mark.parametrize("name", STOCK)
def test_an_update_is_one_call_whichever_gradients_there_are(name):
    def run(device):
        kind, options = STOCK[name]
        optimizer, lengths = kind(_weights(device), **{"lr": 0.1} | options), []
        optimizer.register_step_post_hook(lambda *_: lengths.append(len(pending.current().tape.calls)))
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for seed, absent in enumerate([None, 1, None, None]):
            _step(optimizer, seed, absent)
            scheduler.step()
        return _outcome(optimizer), lengths[1:]

    got, lengths = run(DEV)
    assert lengths == [1, 1, 1]
    torch.testing.assert_close(got, run("cpu")[0])


def _every(**choices):
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


_BOTH = (False, True)
EVERY_OPTION = {
    optim.Adam: _every(
        amsgrad=_BOTH,
        maximize=_BOTH,
        weight_decay=(0, 0.3),
        decoupled_weight_decay=_BOTH,
        betas=((0.9, 0.999), (0.2, 0.1)),
        eps=(0.01,),
    ),
    optim.SGD: [
        *_every(maximize=_BOTH, weight_decay=(0, 0.3), momentum=(0, 0.8), dampening=(0, 0.4)),
        *_every(maximize=_BOTH, weight_decay=(0, 0.3), momentum=(0.8,), nesterov=(True,)),
    ],
}


@pytest.mark.parametrize("kind", EVERY_OPTION)
def test_every_mix_of_options_gives_the_cpus_weights_and_leaves_the_gradients(kind):
    def run(device):
        weights = [noise(4).to(device).requires_grad_() for _ in EVERY_OPTION[kind]]
        optimizer = kind([{"params": [w], **options} for w, options in zip(weights, EVERY_OPTION[kind])], lr=0.1)
        gradients = []
        for seed in range(3):
            for weight in weights:
                weight.grad = noise(4, seed=seed + 1).to(device)
                gradients.append(weight.grad)
            optimizer.step()
        return to_host([weights, gradients, optimizer.state_dict()["state"]])

    torch.testing.assert_close(run(DEV), run("cpu"))


def test_a_changing_rate_and_count_compile_nothing():
    weight = noise(7).to(DEV).requires_grad_()
    optimizer = optim.AdamW([weight])
    for seed in range(8):
        optimizer.param_groups[0]["lr"] = 0.1 / (seed + 1)
        weight.grad = noise(7, seed=seed).to(DEV)
        with counting() as counts:
            optimizer.step()
        assert seed < 3 or counts["compiles"] == 0


def test_a_loaded_state_goes_on_from_its_count():
    on_cpu, on_device = (optim.AdamW(_weights(device), lr=0.1) for device in ("cpu", DEV))
    _step(on_cpu, 0), _step(on_cpu, 1, absent=0)
    on_device.load_state_dict(copy.deepcopy(on_cpu.state_dict()))
    for ours, theirs in zip(*(optimizer.param_groups[0]["params"] for optimizer in (on_device, on_cpu))):
        ours.data.copy_(theirs)
    _step(on_cpu, 2), _step(on_device, 2)
    torch.testing.assert_close(_outcome(on_device), _outcome(on_cpu))


def _in_one_buffer(device):
    return [part.detach().requires_grad_() for part in noise(9).to(device).split(3)]


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (_in_one_buffer, {}),
        (lambda device: _weights(device, torch.float64), {}),
        (lambda device: _weights(device, torch.complex64)[1:2], {}),
        (lambda device: _weights(device, torch.bfloat16)[1:2], {}),
        (lambda device: [*_weights(device), *_weights("cpu")], {"foreach": True}),
        (_weights, {"lr": torch.tensor(0.1)}),
        (_weights, {"betas": (torch.tensor(0.5), torch.tensor(0.6))}),
    ],
    ids=["views", "double", "complex", "bfloat16", "two devices", "tensor rate", "tensor betas"],
)
def test_less_usual_parameters_step_as_on_the_cpu(weights, options):
    def run(device):
        optimizer = optim.AdamW(weights(device), **{"lr": 0.1} | options)
        _step(optimizer, 0)
        return _outcome(optimizer)

    torch.testing.assert_close(run(DEV), run("cpu"))


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_backward_notices_a_weight_that_a_step_has_changed(kind):
    optimizer = kind(_weights(DEV))
    loss = optimizer.param_groups[0]["params"][0].square().sum()
    _step(optimizer, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_dynamo_still_traces_an_update_on_the_cpu():
    graphs = []
    compiled, eager = (optim.Adam(_weights("cpu"), foreach=True) for _ in range(2))
    compiled.step = torch.compile(compiled.step, backend=lambda graph, _: graphs.append(graph) or graph)
    _step(compiled, 0), _step(eager, 0)
    assert ["_foreach_addcdiv" in graph.code for graph in graphs] == [True]
    torch.testing.assert_close(_outcome(compiled), _outcome(eager))


def _many_weights(device):
    weights = [noise(3, seed=seed).to(device).requires_grad_() for seed in range(210)]
    return weights, [{"params": weights[:100]}, {"params": weights[100:], "weight_decay": 0.0}]


@pytest.mark.parametrize("fused", [False, True])
def test_adams_first_update_is_the_program_of_all_later_ones(fused):
    def run(device):
        weights, groups = _many_weights(device)
        optimizer, compiles = optim.AdamW(groups, fused=fused or None), []
        for seed in range(3):
            for weight in weights[1:]:
                weight.grad = noise(3, seed=seed).to(device)
            with counting() as counts:
                optimizer.step()
            compiles.append(counts["compiles"])
        return to_host([weights, optimizer.state_dict()["state"]]), compiles

    got, compiles = run(DEV)
    assert compiles[1:] == [0, 0]
    torch.testing.assert_close(got, run("cpu")[0])


def test_a_first_step_that_is_taken_back_leaves_no_state():
    weights, groups = _many_weights(DEV)
    optimizer, before = optim.AdamW(groups), to_host(weights)
    with pytest.raises(IndexError, match=r"took back 1 optimizer step and 1 backward pass\.\nVariables"):
        weights[0][torch.tensor([3]).to(DEV)].sum().backward()
        optimizer.step()
    assert not optimizer.state
    torch.testing.assert_close(to_host(weights), before, rtol=0, atol=0)


REPLAYED = {
    "Adadelta": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1},
    "Adamax": {"maximize": True},
    "Muon": {},
    "NAdam": {},
    "RAdam": {"betas": (0.9, 0.9)},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
}


@pytest.mark.unit(None)
@pytest.mark.parametrize("name", REPLAYED)
def test_any_other_optimizer_is_replayed_and_keeps_the_cpus_state(name, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_LISTED", 2)

    def train(device):
        weights = [noise(3, 2, seed=i).to(device).requires_grad_() for i in range(3)]
        optimizer = getattr(torch.optim, name)(weights, lr=0.01, **REPLAYED[name])
        for step in range(12):
            for i, weight in enumerate(weights):  # the last falls behind in its count
                weight.grad = None if (step, i) == (8, 2) else noise(3, 2, seed=10 * step + i).to(device)
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.step()
        return to_host([weights, [list(state.values()) for state in optimizer.state.values()]])

    torch_limber.reset_metrics()
    tolerance = {"rtol": 1e-2, "atol": 1e-3} if name == "Muon" else {}  # which iterates in bfloat16
    torch.testing.assert_close(train(DEV), train("cpu"), **tolerance)
    assert 0 < report.log.totals["trace"] <= 5 and not report.log.totals["untraced"]


def test_a_replayed_update_is_taken_back_with_its_counts(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_LISTED", 2)
    weights = [noise(3, seed=i).to(DEV).requires_grad_() for i in range(2)]
    optimizer = torch.optim.NAdam(weights)

    def step(index):
        optimizer.zero_grad()
        (weights[0] * weights[1])[torch.tensor([index]).to(DEV)].sum().backward()
        optimizer.step()
        return to_host([weights, [[x.clone() for x in state.values()] for state in optimizer.state.values()]])

    before = [step(1) for _ in range(5)][-1]
    with pytest.raises(IndexError):
        step(7)
    after = to_host([weights, [list(state.values()) for state in optimizer.state.values()]])
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("name", ["AdamW", "ASGD", "NAdam", "RMSprop", "SGD"])
def test_a_parameter_that_is_listed_twice_steps_as_on_the_cpu(name, foreach):
    def run(device):
        weight = noise(3).to(device).requires_grad_()
        optimizer = getattr(torch.optim, name)([weight, weight], lr=0.1, weight_decay=0.5, foreach=foreach)
        for seed in range(3):
            weight.grad = noise(3, seed=seed + 1).to(device)
            optimizer.step()
        return weight.detach().cpu()

    torch.testing.assert_close(run(DEV), run("cpu"))
