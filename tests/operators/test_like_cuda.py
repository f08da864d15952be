"""What CUDA accepts and the CPU does not, against the CPU in a wider dtype or by a formula."""

import pytest
import torch
import torch.nn.functional as F
from opinfo import comparing
from support import DEV, assert_like_cpu, noise, to_host
from torch.utils._pytree import tree_map_only

import torch_limber

EXTRA = [
    (name, dtype)
    for name, op in comparing.OPERATORS.items()
    for dtype in sorted(set(op.dtypesIfCUDA) - op.supported_dtypes("cpu"), key=str)
    if not dtype.is_complex
]


@pytest.mark.one_in(4)
@pytest.mark.parametrize(("name", "dtype"), EXTRA, ids=str)
def test_a_dtype_that_only_cuda_has_for_an_operator(name, dtype):
    def converted(tree, old, new, device):
        def convert(x):
            return x.detach().to(device, new if x.dtype == old else x.dtype).requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, convert, tree)

    op, is_float8 = comparing.OPERATORS[name], dtype.is_floating_point and dtype.itemsize == 1
    samples = comparing.samples_of(op, torch.float32, 0, grad=dtype.is_floating_point and op.supports_autograd)
    sample = converted(next(s for s in samples if s[0].numel() > 1), torch.float32, dtype, "cpu")
    if name == "__rmod__":  # an integer divisor must not be zero
        sample = sample[0].clamp(min=1), *sample[1:]
    if name.endswith("rrelu"):
        sample = *sample[:2], {"training": False}
    ours, theirs = converted(sample, dtype, dtype, DEV), converted(sample, dtype, torch.float32, "cpu")
    with torch_limber.strict():
        got, want = comparing.plain(op, ours), comparing.plain(op, theirs)
        assert got.dtype == dtype or name.startswith(("fft", "stft", "trace")) or name.endswith("softsign")
        got = got.float() if is_float8 else got
        got, want = (got, comparing.gradients(got, ours)), (want, comparing.gradients(want, theirs))
    want = converted(want, torch.float32, dtype, "cpu") if dtype.is_floating_point else want
    if is_float8:  # which has no arithmetic
        got, want = (converted(side, dtype, torch.float32, "cpu") for side in (got, want))
    torch.testing.assert_close(to_host(got), want, check_dtype=False, equal_nan=True, rtol=3e-2, atol=3e-2)


def test_complex_sums_leave_out_nans():
    x = torch.tensor([[1 + 2j, complex(0, torch.nan)], [3j, 4]]).to(DEV)
    assert [x.nansum().item(), *x.nanmean(1).tolist()] == [5 + 5j, 1 + 2j, 2 + 1.5j]


def test_a_product_of_halves_may_be_given_in_float32():
    a, b = noise(2, 3, 40).bfloat16(), noise(2, 40, 3).bfloat16()
    x, y, want = a.to(DEV), b.to(DEV), a.float() @ b.float()
    got = torch.bmm(x, y, torch.float32), torch.addmm(x[1, :, :3], x[0], y[0], torch.float32, alpha=2)
    torch.testing.assert_close(to_host(got), (want, a[1, :, :3] + 2 * want[0]))
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.bmm(x, y, torch.float64)


def test_indices_and_single_numbers_may_stay_on_the_cpu():
    def mixed(x):
        rows, number = torch.tensor([2, 0]), torch.tensor(0.0)
        return x[rows], x.index_put((rows,), number), x.masked_fill(x > 0, number), torch.normal(x, number)

    assert_like_cpu(mixed, noise(3, 2))


def test_the_parts_of_synchronised_batch_norm_make_the_whole():
    x, weight, bias, grad = noise(5, 3, 2), noise(3, seed=1), noise(3, seed=2), noise(5, 3, 2, seed=3)
    running = torch.zeros(3), torch.ones(3)
    parts, grads, (w, b, *kept) = (
        x.to(DEV).split(3),
        grad.to(DEV).split(3),
        [t.to(DEV) for t in (weight, bias, *running)],
    )
    counts = torch.tensor([6, 4], dtype=torch.int32).to(DEV)
    each = map(torch.stack, zip(*[torch.batch_norm_stats(part, 1e-5) for part in parts]))
    both = torch.batch_norm_gather_stats_with_counts(parts[0], *each, *kept, 0.1, 1e-5, counts.float())
    result = torch.cat([torch.batch_norm_elemt(part, w, b, *both, 1e-5) for part in parts])
    sums = [torch.batch_norm_backward_reduce(g, part, *both, w, True, True, True) for g, part in zip(grads, parts)]
    sums = list(map(sum, zip(*sums)))
    of_x = [torch.batch_norm_backward_elemt(g, part, *both, w, *sums[:2], counts) for g, part in zip(grads, parts)]

    leaves = [t.requires_grad_() for t in (x, weight, bias)]
    want = F.batch_norm(x, *running, weight, bias, training=True)
    got = result, *kept, torch.cat(of_x), *sums[2:]
    torch.testing.assert_close(to_host(got), (want, *running, *torch.autograd.grad(want, leaves, grad)))
