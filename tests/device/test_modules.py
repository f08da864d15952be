"""Modules that move between devices, and subclasses of Tensor and Parameter."""

import copy
import pickle

import pytest
import torch
from support import DEV, noise, nothing_runs, to_host
from torch import nn


class Tagged(nn.Parameter):
    def __new__(cls, data, requires_grad=True, tag="plain"):
        self = super().__new__(cls, data, requires_grad)
        self.tag = tag
        return self

    def shout(self):
        return self.tag.upper()


class Marked(torch.Tensor):
    pass


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def test_a_round_trip_keeps_ties_hooks_attributes_gradients_and_the_optimizer():
    def train(devices):
        model, seen = tied(), []
        weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), lr=0.1)
        weight.note = "kept"
        weight.register_hook(lambda grad: grad * 2)
        weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter is weight))
        for device in devices:
            row = weight[0]  # a live view must not stand in the way
            model.to(device)
            assert model[2].weight is model[0].weight is weight and weight.note == "kept" and row is not None
            assert weight.device.type == device and isinstance(weight, nn.Parameter)
            model(noise(2, 3).to(device)).sum().backward()
            optimizer.step()
        assert type(weight) is nn.Parameter and set(vars(weight)) == {"note"}
        return seen, weight, weight.grad

    torch.testing.assert_close(train([DEV, DEV, "cpu", DEV, "cpu"]), train(["cpu"] * 5))


def test_moving_runs_nothing_and_a_needless_move_spares_a_pending_backward():
    with nothing_runs():
        model = tied().to(DEV)
        loss = model(noise(2, 3).to(DEV)).sum()
    model.to(DEV)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    "convert",
    [nn.Module.half, nn.Module.double, lambda m: m.to(memory_format=torch.channels_last), lambda m: m.share_memory()],
)
def test_conversions_keep_parameters_and_convert_gradients(convert):
    def run(device):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2).to(device)
        weight = model.weight
        weight.grad = weight.detach() + 1
        assert convert(model).weight is weight
        return to_host((weight, weight.grad)), weight.stride()

    torch.testing.assert_close(run(DEV), run("cpu"))


def test_modules_can_start_on_the_device_or_on_meta():
    with torch.device(DEV):
        direct = nn.Linear(3, 3)
    empty = nn.Linear(3, 3, device="meta").to_empty(device=DEV)
    empty.load_state_dict(direct.state_dict())
    assert isinstance(empty.weight, nn.Parameter) and empty.weight.requires_grad
    assert empty.weight.tolist() == direct.weight.tolist()
    assert direct.to("meta").weight.is_meta


@pytest.mark.parametrize("build", [lambda kind, *a: kind(*a).to(DEV).double(), lambda kind, *a: kind(*a, device=DEV)])
def test_lazy_modules_materialise_on_the_device(build):
    model = nn.Sequential(build(nn.LazyLinear, 4), build(nn.LazyBatchNorm1d))
    weight = model[0].weight
    model(noise(5, 3).to(DEV, weight.dtype)).square().sum().backward()
    assert model[0].weight is weight and weight.grad.shape == (4, 3) and isinstance(weight, nn.Parameter)
    assert model[1].running_mean.device.type == DEV and model[1].running_mean.any()


def test_a_subclass_of_parameter_stays_one():
    module = nn.ParameterList([Tagged(torch.ones(2), tag="moved")]).to(DEV)
    moved, made = module[0], Tagged(torch.ones(2, device=DEV), tag="made")
    (moved * made).sum().backward()
    assert (moved.shout(), made.shout(), moved.grad.tolist()) == ("MOVED", "MADE", [1, 1])
    assert isinstance(copy.deepcopy(made), Tagged) and pickle.loads(pickle.dumps(made)).tag == "made"
    assert type(module.cpu()[0]) is Tagged


def test_a_parameter_can_be_rebuilt_from_its_own_type():
    old = nn.Parameter(torch.ones(2, device=DEV))
    for device in (DEV, "cpu"):
        new = type(old)(torch.zeros(3, device=device), requires_grad=False)
        assert isinstance(new, nn.Parameter) and not new.requires_grad and new.tolist() == [0, 0, 0]


def test_a_subclass_of_tensor_is_handed_on():
    x = torch.ones(3).as_subclass(Marked).to(DEV)
    for y in (x + x, (x * 2)[:], copy.deepcopy(x * 2), pickle.loads(pickle.dumps(x * 2)), (x * 2).cpu()):
        assert isinstance(y, Marked) and y.tolist() == [2, 2, 2]


def test_data_can_be_assigned_across_devices():
    weight = nn.Parameter(torch.ones(2))
    weight.data = torch.zeros(3, device=DEV)
    assert weight.device.type == DEV and weight.tolist() == [0, 0, 0]
    weight.data = torch.ones(1)
    assert weight.device.type == "cpu" and weight.tolist() == [1]


def test_swapping_on_conversion_works_too():
    model = tied()
    weight = model[0].weight
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to(DEV).load_state_dict({name: x * 0 + 1 for name, x in model.state_dict().items()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert model[2].weight is weight and weight.device.type == DEV and weight.sum().item() == 9


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is torch.nn.functional.linear else result


def _swapped(*devices):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return _moved(*devices)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def _moved(*devices):
    layer = torch.nn.Linear(2, 1)
    layer.weight = torch.nn.Parameter(torch.ones(1, 2).as_subclass(Doubling))
    for device in devices:
        layer.to(device)
    return layer.weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Parameter(torch.ones(1, 2).as_subclass(Doubling).to(DEV)),
        lambda: _moved(DEV),
        lambda: _moved(DEV, "cpu"),
        lambda: _swapped(DEV, "cpu"),
        lambda: copy.deepcopy(_moved(DEV)),
        lambda: pickle.loads(pickle.dumps(_moved(DEV))),
    ],
)
def test_a_parameter_of_a_tensor_subclass_stays_both(make):
    weight = make()
    assert isinstance(weight, Doubling) and isinstance(weight, torch.nn.Parameter) and weight.requires_grad
    assert torch.nn.functional.linear(torch.ones(1, 2, device=weight.device), weight).item() == 4
