"""An operator that is kept whole above autograd saves what the CPU saves."""

import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise, to_host
from torch.utils.checkpoint import checkpoint

from torch_limber._src.operators.decompositions import attention


def _tensors(*shapes):
    return [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def _layer(operator):
    return lambda x, h, *weights: operator(x, h, weights, True, 1, 0.0, True, False, False)[0]


LINEAR = {
    "of a vector": (F.linear, _tensors([3], [4, 3], [4])),
    "of a matrix": (F.linear, _tensors([2, 3], [4, 3], [4])),
    "of a batch": (F.linear, _tensors([2, 2, 3], [4, 3])),
    "of a transposed batch": (lambda x, *rest: F.linear(x.transpose(0, 1), *rest), _tensors([2, 2, 3], [4, 3], [4])),
    "of a slice": (lambda x, weight: F.linear(x[..., :3], weight), _tensors([2, 2, 5], [4, 3])),
}
OTHERS = {
    "gru": (_layer(torch.gru), _tensors([3, 2, 3], [1, 2, 3], [9, 3], [9, 3], [9], [9])),
    "one step": (_layer(torch.rnn_tanh), _tensors([1, 2, 3], [1, 2, 3], [3, 3], [3, 3], [3], [3])),
    "gru cell": (torch.gru_cell, _tensors([2, 3], [2, 3], [9, 3], [9, 3])),
    "lstm cell": (
        lambda x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights)[1],
        _tensors([2, 3], [2, 3], [2, 3], [12, 3], [12, 3]),
    ),
    "attention": (F.scaled_dot_product_attention, [*_tensors(*[[1, 2, 3, 4]] * 3), torch.ones(3, 3).tril().bool()]),
    "group norm": (lambda x, *rest: F.group_norm(x.mT, 2, *rest), _tensors([2, 3, 4], [4], [4])),
    "cdist": (lambda a, b: torch.cdist(a.mT, b), _tensors([2, 2, 30], [1, 4, 2])),
    "ctc": (F.ctc_loss, [noise(4, 1, 3), torch.ones(1, 2).long(), torch.tensor([4]), torch.tensor([2])]),
}


def _calls(function, inputs, device):
    """For each choice of what needs a gradient, and each operand or result: the result, the leaves and that tensor."""
    floats = [place for place, x in enumerate(inputs) if x.is_floating_point()]
    choices = [choice for count in (1, 2, len(floats)) for choice in itertools.combinations(floats, count)]
    for chosen, place in itertools.product(dict.fromkeys(choices), range(len(inputs) + 1)):
        operands = [x.to(device, copy=True).requires_grad_(i in chosen) for i, x in enumerate(inputs)]
        result = function(*operands)
        yield result, [operands[i] for i in chosen], [*operands, result][place]


def _refusals(function, inputs, device):
    found = []
    for result, leaves, tensor in _calls(function, inputs, device):
        torch.autograd.graph.increment_version(tensor)
        try:
            torch.autograd.grad(result.sum(), leaves)
            found.append(False)
        except RuntimeError as error:
            assert "inplace" in str(error)
            found.append(True)
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in ("gru", "one step"))) for name in LINEAR | OTHERS]
)
def test_the_same_later_writes_are_refused(name):
    if name == "group norm" and torch.__version__ >= "2.14":
        pytest.skip("the CPU now saves a scattered input itself, where the device saves a copy and refuses less")
    case = (LINEAR | OTHERS)[name]
    assert _refusals(*case, DEV) == _refusals(*case, "cpu")


@pytest.mark.parametrize("name", [*LINEAR, pytest.param("gru cell", marks=pytest.mark.long)])
def test_other_data_before_backward_has_the_same_effect(name):
    def run(device):
        found = []
        for result, leaves, tensor in _calls(*(LINEAR | OTHERS)[name], device):
            tensor.data = tensor.data * 2
            found.append(torch.autograd.grad(result.sum(), leaves))
        return to_host(found)

    torch.testing.assert_close(run(DEV), run("cpu"))


@pytest.mark.parametrize("name", LINEAR)
def test_hooks_are_shown_the_same_tensors(name):
    def run(device):
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append((x.shape, x.is_leaf)) or x, lambda x: x):
            list(_calls(*LINEAR[name], device))
        return seen

    assert run(DEV) == run("cpu")


def test_a_frozen_layer_does_not_hold_its_input():
    x = noise(2, 3).to(DEV).requires_grad_().clone()
    y, storage = F.linear(x, noise(4, 3).to(DEV)), weakref.ref(x._storage)
    del x
    assert storage() is None and y.grad_fn is not None


@pytest.mark.parametrize("dynamic", [None, 0])
def test_a_frozen_layer_in_a_checkpoint_and_to_second_order(dynamic):
    def function(x):
        weight = noise(3, 3).to(x.device)
        hidden = checkpoint(lambda x: F.linear(x, weight).sin(), x, use_reentrant=False)
        hidden = hidden.clone()
        hidden += F.linear(hidden, weight)
        return torch.autograd.grad(hidden.square().sum(), x, create_graph=True)[0]

    assert_like_cpu(function, noise(4, 3), dynamic=dynamic, grad=True, reads=1, rtol=1e-4, atol=1e-4)


def test_long_attention_refuses_no_write_that_the_cpu_allows(monkeypatch):
    monkeypatch.setattr(attention, "MOST_PAIRS", 20)
    case = F.scaled_dot_product_attention, _tensors([2, 6, 4], [2, 6, 4], [2, 6, 4], [6, 6])
    assert not any(_refusals(*case, DEV))


def test_a_selection_may_be_transposed_for_nll_loss():
    assert_like_cpu(lambda x: F.nll_loss(x.mT, x.argmax(2)), noise(2, 4, 3), dynamic=0, grad=True)
