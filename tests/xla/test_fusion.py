"""XLA's code grows linearly with a model's depth."""

import math

import pytest
from support import DEV, noise
from torch import nn

import torch_limber
from torch_limber._src.xla.cpu import target


def transformer(x, weight):
    x = x + nn.functional.layer_norm(x, [4]) @ weight
    return nn.functional.layer_norm(x + (x @ x.T).softmax(-1) @ x, [4])


def resnet(x, weight):
    images = nn.functional.conv2d(x.view(1, 4, 2, 2), weight.view(4, 4, 1, 1))
    return (x + nn.functional.batch_norm(images, None, None, training=True).view(4, 4)).relu()


def recurrent(x, weight):
    gate = (x @ weight).sigmoid()
    return gate * x + (1 - gate) * x.tanh()


def instructions(layer, depth):
    torch_limber.reset_metrics()
    x, weight = noise(4, 4).to(DEV), noise(4, 4, seed=1).to(DEV).requires_grad_()
    for _ in range(depth):
        x = layer(x, weight)
    x.square().sum().backward()
    torch_limber.sync()
    [text] = torch_limber.explain().hlo()
    return text.count(" = ")


@pytest.mark.parametrize("layer", [transformer, resnet, recurrent])
def test_each_layer_adds_as_many_instructions(layer, unit, monkeypatch):
    unit("program")
    monkeypatch.setattr(target, "_REPEATS", math.inf)  # or the deepest alone would get the other emitters
    shallow, middling, deep = (instructions(layer, depth) for depth in (2, 6, 10))
    assert deep - middling <= 1.1 * (middling - shallow)
