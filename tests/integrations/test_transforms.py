"""`torch.compile`, `torch.func` and `torch.library`."""

import copy

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise
from torch import func, nn


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


class TestCompile:
    @pytest.mark.parametrize("options", [{}, {"fullgraph": True}, {"mode": "reduce-overhead", "dynamic": True}])
    def test_a_compiled_model_trains_in_one_program(self, options):
        reference, x = model(), noise(6, 3)
        moved = torch.compile(copy.deepcopy(reference).to(DEV), **options)
        for _ in range(2):
            moved.zero_grad()
            with counting() as counts:
                rows = x.to(DEV)
                moved(rows[rows[:, 0] > 0]).square().sum().backward()
                got = next(moved.parameters()).grad.cpu()
            assert (counts["executions"], counts["size_reads"]) == (1, 0)
        reference(x[x[:, 0] > 0]).square().sum().backward()
        torch.testing.assert_close(got, reference[0].weight.grad)

    @pytest.mark.parametrize("fullgraph", [False, True])
    def test_the_device_may_first_appear_inside(self, fullgraph):
        hidden = type("Box", (), {"value": noise(3).to(DEV)})()
        functions = [
            lambda x: x.to(DEV) + 1,
            lambda x: x + torch.ones(3, device=DEV).cpu(),
            lambda x: (hidden.value * 0).cpu() + x + 1,
        ]
        for function in functions:
            compiled = torch.compile(function, fullgraph=fullgraph)
            for seed in range(2):
                torch.testing.assert_close(compiled(noise(3, seed=seed)).cpu(), noise(3, seed=seed) + 1)

    def test_calls_on_the_cpu_are_still_compiled(self):
        graphs = []
        compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
        for device, count in [(DEV, 0), ("cpu", 1), (DEV, 1), ("cpu", 1)]:
            torch.testing.assert_close(compiled(noise(3).to(device)).cpu(), noise(3).sin() + 1)
            assert len(graphs) == count

    def test_a_whole_step_with_its_optimizer(self):
        def run(device):
            net = model().to(device)
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

            def step():
                net(noise(5, 3).to(device)).sum().backward()
                optimizer.step()

            (torch.compile(step) if device == DEV else step)()
            return net[0].weight.detach().cpu()

        torch.testing.assert_close(run(DEV), run("cpu"))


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
    "masked": func.grad(lambda w, x: loss(w, x[x[:, 0] > 0])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name):
    assert_like_cpu(TRANSFORMS[name], noise(3, 2), noise(5, 3, seed=1))


def test_an_ensemble_by_functional_call():
    def run(x):
        nets = [model().to(x.device) for _ in range(2)]
        weights, _ = func.stack_module_state(nets)
        return func.vmap(func.grad(lambda w: func.functional_call(nets[0], w, x).square().sum()))(weights)

    assert_like_cpu(run, noise(5, 3))


def test_a_librarys_kernel_for_the_device_is_used():
    @torch.library.custom_op("limber_tests::double", mutates_args=(), device_types=["cpu", DEV])
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert_like_cpu(double, noise(3))
