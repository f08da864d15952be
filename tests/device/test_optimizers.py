import pytest
import torch
from support import DEV, counting, noise, nothing_runs, to_host
from torch import optim

import torch_limber

FUSED = {
    "adam": (optim.Adam, {"weight_decay": 0.1}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.6)}),
    "adamw": (optim.AdamW, {"lr": torch.tensor(0.1)}),
    "sgd": (optim.SGD, {"weight_decay": 0.1}),
    "momentum": (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
}


def train(device, kind, options, scaler=None, factors=(1, 3, 0.1, 1), dtype=torch.float32):
    weights = [noise(3, 4).t(), noise(5, seed=1), noise(seed=2)]
    weights = [weight.to(device, dtype).requires_grad_() for weight in weights]
    optimizer = kind(weights, **{"lr": 0.1} | options)
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(sum((weight.sin() * factor).sum() for weight in weights)).backward()
        scaler.step(optimizer)
        scaler.update()
    return to_host([weights, [w.grad for w in weights], optimizer.state_dict()["state"], scaler.state_dict()])


@pytest.mark.parametrize("name", FUSED)
def test_fused_optimizers_step_as_on_the_cpu(name):
    kind, options = FUSED[name]
    with torch_limber.strict():
        got = train(DEV, kind, options | {"fused": True})
    torch.testing.assert_close(got, train("cpu", kind, options | {"fused": True}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_fused_adam_computes_at_the_cpus_precision(dtype):
    got, want = (train(device, optim.AdamW, {"fused": True}, factors=[1], dtype=dtype) for device in (DEV, "cpu"))
    torch.testing.assert_close(got, want)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(optim.AdamW, {"fused": True}), (optim.AdamW, {"foreach": True}), (optim.SGD, {"fused": True, "momentum": 0.9})],
)
def test_a_scaler_skips_backs_off_and_grows(kind, options, plain_and_poison):
    def run(device):
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        return train(device, kind, options, scaler, factors=(1, torch.inf, 1, 2, torch.nan, 1))

    with torch_limber.strict():
        got = run(DEV)
    torch.testing.assert_close(got, run("cpu"))


def test_a_scale_does_not_grow_to_infinity():
    scale, streak, found = (
        torch.tensor([3e38], device=DEV),
        torch.zeros(1, dtype=torch.int32, device=DEV),
        torch.zeros(1),
    )
    torch._amp_update_scale_(scale, streak, found.to(DEV), 2.0, 0.5, 1)
    assert (scale.item(), streak.item()) == (pytest.approx(3e38), 0)


def test_a_scaled_fused_step_is_one_program_whatever_the_learning_rate():
    weight, scaler = noise(4).to(DEV).requires_grad_(), torch.amp.GradScaler(DEV)
    optimizer = optim.AdamW([weight], fused=True)

    def steps(rates):
        for rate in rates:
            optimizer.param_groups[0]["lr"] = rate
            with nothing_runs():
                optimizer.zero_grad()
                scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    steps([0.1, 0.2, 0.3, 0.4])
    with counting() as counts:
        steps([0.5, 0.6, 0.7])
    assert counts == {"compiles": 0, "executions": 3, "size_reads": 0}
