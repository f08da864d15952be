import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise

X = noise(5, 4)
GRID = torch.tensor([[0, 1, 2, 3], [3, 2, 1, 0], [1, 1, 1, 1], [0, 0, 2, 2], [3, 3, 3, 0]])
ROWS = torch.tensor([1, 0, 3, 3, 2])

CASES = {
    "gather": lambda x, grid, rows: (x.gather(1, grid), x.gather(0, grid[:, :2]), x.take(grid - 2)),
    "expanded_index": lambda x, grid, rows: x.scatter_add(0, rows[:, None].expand_as(x), x).gather(0, grid),
    "scatter": lambda x, grid, rows: (x.scatter(0, grid, 2.0), x.scatter_add(1, grid, x * 2)),
    "scatter_reduce": lambda x, grid, rows: [
        x.scatter_reduce(0, grid, x.cos(), reduce, include_self=reduce == "amin") for reduce in ("mean", "amax", "amin")
    ],
    "slices": lambda x, grid, rows: (x.index_select(0, rows), x.clone().index_add_(0, rows, x, alpha=3)),
    "fill_and_put": lambda x, grid, rows: (x.index_fill(0, rows[:2] - 2, 7), x.put(grid, x, accumulate=True)),
    "masked_scatter": lambda x, grid, rows: x.masked_scatter(grid[:, :1] > 0, x.t() * 2),
}


@pytest.mark.parametrize("dynamic", [None, 0])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_the_cpus(name, dynamic, poison):
    assert_like_cpu(CASES[name], X, GRID, ROWS, dynamic=dynamic, grad=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, bad: x.gather(0, bad[None]),
        lambda x, bad: x.scatter(1, bad[None], 1.0),
        lambda x, bad: x.index_select(0, bad),
        lambda x, bad: x.index_select(1, bad),
        lambda x, bad: x.index_add(0, bad, x[:2]),
        lambda x, bad: x.index_add(0, bad, x[:2], alpha=2),
        lambda x, bad: x.index_copy(0, bad, x[:2]),
        lambda x, bad: x.take(bad),
        lambda x, bad: x.masked_scatter(x == x, x[0]),
    ],
)
def test_a_bad_index_raises_the_cpus_exception(call):
    bad = torch.tensor([0, 20])
    with pytest.raises((IndexError, RuntimeError)) as on_cpu:
        call(X, bad)
    with pytest.raises(on_cpu.type):
        call(X.to(DEV), bad.to(DEV)).cpu()


def test_a_failed_write_leaves_the_tensor_as_it_was():
    x = X.to(DEV)
    x.index_add_(0, torch.tensor([0, 9]).to(DEV), x[:2].clone())
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.cpu()
    torch.testing.assert_close(x.cpu(), X)


def test_an_index_that_is_expanded_over_nothing_is_not_checked(poison):
    x = X.to(DEV)
    nothing = x[x[:, 0] > 100]
    index = torch.tensor([[9]]).to(DEV).expand(nothing.shape[0], 1)
    assert nothing.gather(1, index).cpu().shape == (0, 1)


def test_a_slices_gradient_keeps_its_program_when_the_slice_fills_the_axis():
    def gradient(length, device):
        table = noise(16, 3).to(device).requires_grad_()
        torch.ops.aten.slice(table, 0, 0, length).square().sum().backward()
        return table.grad.cpu()

    for length in (15, 14, 13):
        gradient(length, DEV)
    with counting() as counts:
        for length in (12, 16):
            torch.testing.assert_close(gradient(length, DEV), gradient(length, "cpu"))
    assert counts["compiles"] <= 1


@pytest.mark.parametrize("dynamic", [None, 0])
def test_gradients_of_slices_and_selections(dynamic, poison):
    assert_like_cpu(lambda x: (x[1:, ::2], x[-2:], x[-1], x[:, 1], x[1::3], x[9:]), X, dynamic=dynamic, grad=True)
