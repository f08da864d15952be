"""A file from an earlier release loads whole, and its random state goes on with the same numbers.

`saved_by_6170cd7.pt` holds `checkpoint("limber")`, the random state after a few draws, and the `draws` that came next.
Running this module with that commit on the path wrote it. Never write it again.
"""

import pathlib

import pytest
import torch
from torch import nn

import torch_limber

DEV = "limber"
FILE = pathlib.Path(__file__).with_name("saved_by_6170cd7.pt")


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    weight.sin().sum().backward()
    optimizer.step()


def checkpoint(device):
    base = torch.arange(24.0, device=device).view(4, 6) / 8
    optimizer = torch.optim.AdamW([weight := nn.Parameter(base[:2] - 1)], lr=0.1)
    step(optimizer)
    tensors = {
        "base": base,
        "window": base.t()[1::2, 1:],
        "repeated": base[1].expand(2, 6),
        "image": base.view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "selection": base[base[:, 0] > 1].bfloat16(),
        "conjugate": torch.complex(base[0], base[1]).conj(),
        "flags": base > 1,
        "weight": weight,
    }
    return {"tensors": tensors, "optimizer": optimizer.state_dict()}


def draws():
    ones = torch.ones(3, 8, device=DEV)
    whole = [torch.randint(1000, (5,), device=DEV), torch.randperm(9, device=DEV), ones.multinomial(2)]
    real = [torch.rand(2, 3, device=DEV), torch.randn(7, device=DEV), torch.dropout(ones, 0.5, True)]
    return [drawn.cpu() for drawn in (*whole, *real, torch.poisson(4 * ones))]


@pytest.mark.parametrize(("map_location", "device"), [(None, DEV), ("cpu", "cpu")])
def test_it_loads_whole_and_training_goes_on(map_location, device):
    def facts(x):
        return x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.requires_grad, isinstance(x, nn.Parameter)

    def resumed(saved):
        optimizer = torch.optim.AdamW([saved["tensors"]["weight"]])
        optimizer.load_state_dict(saved["optimizer"])
        step(optimizer)
        saved["tensors"]["base"].neg_()  # which the views over its storage must see
        return saved["tensors"], optimizer.state_dict()["state"]

    got, want = torch.load(FILE, map_location, weights_only=True), checkpoint("cpu")
    assert {x.device.type for x in got["tensors"].values()} == {device}
    assert list(map(facts, got["tensors"].values())) == list(map(facts, want["tensors"].values()))
    torch.testing.assert_close(resumed(got), resumed(want), check_device=False)


def test_its_random_state_goes_on_with_the_same_numbers():
    saved = torch.load(FILE, weights_only=True)
    torch.limber.set_rng_state(saved["random state"])
    assert torch.limber.initial_seed() == 2024
    torch.testing.assert_close(draws(), saved["draws"])


if __name__ == "__main__":
    print("writing with", torch_limber.__file__)
    torch.manual_seed(2024)
    draws()
    torch.save({**checkpoint(DEV), "random state": torch.limber.get_rng_state(), "draws": draws()}, FILE)
