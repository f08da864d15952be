"""`torch.func` and `torch.library`."""

import pytest
import torch
from support import DEV, assert_like_cpu, noise
from torch import func, nn


def loss(w, x):
    return (x @ w).tanh().square().sum()


TRANSFORMS = {
    "vmap": func.vmap(loss, (None, 0)),
    "grad": func.grad(loss, (0, 1)),
    "per_sample": func.vmap(func.grad(loss), (None, 0)),
    "jacrev": func.jacrev(lambda w, x: (x @ w).sin()),
    "jacfwd": func.jacfwd(lambda w, x: (x @ w).sin()),
    "hessian": func.hessian(loss),
    "jvp": lambda w, x: func.jvp(loss, (w, x), (w * 2, x + 1)),
    "vjp": lambda w, x: func.vjp(torch.matmul, x, w)[1](x[:, :2]),
    "linearize": lambda w, x: func.linearize(lambda w: loss(w, x), w)[1](w * 2),
    "masked": func.grad(lambda w, x: loss(w, x[x[:, 0] > 0])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name):
    assert_like_cpu(TRANSFORMS[name], noise(3, 2), noise(5, 3, seed=1))


def test_an_ensemble_by_functional_call():
    def run(x):
        torch.manual_seed(0)
        nets = [nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(x.device)] * 2
        weights, _ = func.stack_module_state(nets)
        return func.vmap(func.grad(lambda w: func.functional_call(nets[0], w, x).square().sum()))(weights)

    assert_like_cpu(run, noise(5, 3))


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.GRU, {}),
        pytest.param(nn.LSTM, {"proj_size": 2, "bidirectional": True}, marks=pytest.mark.long),
        pytest.param(nn.RNN, {"nonlinearity": "relu", "bias": False}, marks=pytest.mark.long),
    ],
)
def test_vectorized_derivatives_of_a_recurrent_layer(layer, options):
    def run(x):
        torch.manual_seed(0)
        net = layer(2, 3, **options).to(x.device)
        packed = lambda x: net(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0].data  # noqa: E731
        slopes = torch.autograd.functional.jacobian(packed, x, vectorize=True)
        curvature = torch.autograd.functional.hessian(lambda x: net(x)[0].square().sum(), x, vectorize=True)
        return slopes.flatten(), curvature.flatten()

    assert_like_cpu(run, noise(3, 2, 2))


def test_a_librarys_kernel_for_the_device_is_used():
    @torch.library.custom_op("limber_tests::double", mutates_args=(), device_types=["cpu", DEV])
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert_like_cpu(double, noise(3))
