import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise, through_mask
from torch.nn.functional import grouped_mm

import torch_limber

#: An empty group, one of several tiles, and one that ends inside a tile.
ENDS = torch.tensor([0, 28, 28, 32, 40], dtype=torch.int32)
SHAPES = {
    "rows": ((40, 8), (5, 8, 12)),
    "columns": ((5, 12, 8), (8, 40)),
    "contraction": ((8, 40), (40, 12)),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("grouped", SHAPES)
def test_each_way_to_group_gives_the_cpus_values_and_gradients(plain_and_poison, grouped, is_transposed):
    a, b = (noise(*shape, seed=i) / 3 for i, shape in enumerate(SHAPES[grouped]))
    b = b.mT.contiguous().mT if is_transposed else b
    assert_like_cpu(lambda a, b, ends: grouped_mm(a, b, offs=ends), a, b, ENDS, grad=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_of_the_result_are_aligned_as_on_the_cpu(dtype):
    def products(a, b, ends):
        return grouped_mm(a, b.mT, offs=ends), grouped_mm(b, b.mT)

    assert_like_cpu(products, noise(40, 8, dtype=dtype), noise(5, 3, 8, dtype=dtype), ENDS, atol=0.02, rtol=0.02)


def test_a_number_of_tokens_that_depends_on_data_is_not_read_and_a_nan_stays_in_its_group(poison):
    def run(device):
        x, weights = noise(40, 8), noise(5, 8, 12)
        x[30] = weights[2] = torch.nan
        leaves = through_mask(x, 0, device, {}).requires_grad_(), weights.to(device).requires_grad_()
        y = grouped_mm(*leaves, offs=ENDS.to(device))
        return y, *torch.autograd.grad(y.sin().sum(), leaves)

    with torch_limber.strict():
        got = run(DEV)
    torch.testing.assert_close([x.cpu() for x in got], run("cpu"), equal_nan=True)


def test_the_work_does_not_grow_with_the_number_of_experts():
    def operations(experts):
        torch_limber.reset_metrics()
        ends = torch.linspace(0, 256, experts + 1)[1:].int()
        grouped_mm(noise(256, 8).to(DEV), noise(experts, 8, 8).to(DEV), offs=ends.to(DEV)).cpu()
        [line] = [line for line in torch_limber.explain().hlo()[0].splitlines() if " dot(" in line]
        rows = int(line.partition("f32[")[2].partition(",")[0])
        return rows * sum(-(-int(length) // rows) for length in ends.diff(prepend=ends.new_zeros(1)))

    assert operations(2) == operations(32) == 256


def test_other_offsets_compile_nothing():
    x, weights = noise(40, 8).to(DEV), noise(5, 8, 12).to(DEV)
    grouped_mm(x, weights, offs=ENDS.to(DEV)).cpu()
    with counting() as counts:
        y = grouped_mm(x, weights, offs=(ENDS // 2).to(DEV)).cpu()
    assert counts["compiles"] == 0 and y[:20].all() and not y[20:].any()


@pytest.mark.parametrize(
    ("a", "b", "ends", "message"),
    [
        ((40, 8), (5, 8, 12), None, "offsets are needed"),
        ((40, 8), (5, 8, 12), ENDS.long(), "int32"),
        ((40, 8), (4, 8, 12), ENDS, "batch sizes"),
        ((40, 4), (5, 8, 12), ENDS, "contraction"),
        ((40,), (5, 8, 12), ENDS, "2 or 3d"),
        ((40, 8), (5, 8, 12), ENDS.flip(0), "must not fall"),
    ],
)
def test_bad_arguments_are_refused(a, b, ends, message):
    with pytest.raises(RuntimeError, match=message):
        grouped_mm(noise(*a).to(DEV), noise(*b).to(DEV), offs=ends if ends is None else ends.to(DEV)).cpu()
