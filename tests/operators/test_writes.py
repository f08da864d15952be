"""In-place, `out=` and `_foreach_*` operators."""

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise

import torch_limber


def outcome(call, device):
    try:
        return call(noise(4, 4).to(device)).cpu()
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.add(x, 1, out=x.new_empty(0, dtype=torch.float64)),
        lambda x: torch.add(x, 1, out=x.new_empty(0, dtype=torch.int64)),
        lambda x: torch.mm(x, x, out=x.new_empty(4, 4, dtype=torch.float64)),
        lambda x: torch.argmax(x, 0, out=x.new_empty(4)),
        lambda x: torch.sum(x * 9, 0, out=x.new_empty(4, dtype=torch.int64)),
        lambda x: torch.linalg.vector_norm(x * 1j, out=x.new_empty(())),
        lambda x: torch.arange(5, out=x.new_empty(0, dtype=torch.int16)),
        lambda x: torch.linspace(0, 1, 5, out=x.new_empty(0, dtype=torch.float64)),
        lambda x: torch.eye(3, out=x[:3, 1:]),
        lambda x: torch.linalg.matrix_rank(x, out=x.new_empty(0, dtype=torch.int64)),
        lambda x: x[:1].clone().addbmm_(x[None], x[None]),
        lambda x: x.long().div_(2),
        lambda x: x[0].add_(x),
        lambda x: x[0].expand(4, 4).mul_(2),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.add_(x),
        lambda x: torch.neg(x[:-1], out=x[1:]),
        lambda x: torch.gather(x, 0, (x > 0).long(), out=x),
        lambda x: torch.scatter(x, 0, (x > 0).long(), 1.0, out=x),
        lambda x: x.scatter_add_(0, (x > 0).long(), x),
        lambda x: torch.cat([x[:2], x[2:]], out=x),
        lambda x: x.index_put_((torch.tensor([1, 0, 3, 2]),), x),
        lambda x: x.index_put_((x > 0,), x[0, 0]),
        lambda x: x.index_put_((x > 0,), x[0, 0], accumulate=True),
        lambda x: (mask := x > 0).index_put_((mask,), torch.tensor(False)),
        lambda x: (mask := x > 0).index_put_((mask,), mask.new_zeros(int(mask.sum()))),
        lambda x: (some := x[:, ::2]).scatter_(0, (some > 0).long(), some),
        lambda x: x.fill_(x[1, 2]),
    ],
)
def test_a_write_is_done_or_refused_as_on_the_cpu(call):
    got, want = outcome(call, DEV), outcome(call, "cpu")
    if isinstance(want, type):
        assert got is want
    else:
        torch.testing.assert_close(got, want)


def test_a_resized_out_gets_the_cpus_strides():
    def outs(x):
        return (
            torch.exp(x.t(), out=x.new_empty(0)),
            torch.linalg.inv(x, out=x.new_empty(0)),
            torch.fft.fftn(x * 1j, dim=[0], out=x.new_empty(0, dtype=torch.complex128)),
            *torch.sort(x.t(), out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64))),
        )

    assert_like_cpu(outs, noise(4, 4, dtype=torch.float64))


def test_resizing_an_out_that_has_elements_warns():
    x = noise(3).to(DEV)
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.neg(x, out=x.new_empty(2)).shape == (3,)


def test_an_empty_out_takes_a_dynamic_size_without_a_read(poison):
    assert_like_cpu(lambda x: torch.exp(x, out=x.new_empty(0)), noise(5, 2), dynamic=0)


def test_an_out_that_turns_out_to_fit_keeps_its_place():
    def written(x):
        canvas = torch.zeros(5, 6, device=x.device)
        torch.exp(x, out=canvas[:, ::3])
        return canvas

    assert_like_cpu(written, noise(5, 2), dynamic=0, reads=1)


def test_no_result_is_written_if_one_of_them_is_refused():
    x = noise(4).to(DEV)
    values = x.new_zeros(4)
    with pytest.raises(RuntimeError):
        torch.sort(x, out=(values, x.new_empty(4, dtype=torch.bool)))
    assert values.tolist() == [0] * 4


def test_foreach_operators_match_the_cpu():
    def stepped(a, b):
        xs, ys = [a.clone(), b.clone()], [a.cos() + 2, b.cos() + 2]
        torch._foreach_add_(xs, ys, alpha=0.5)
        torch._foreach_mul_(xs, a.sum())
        torch._foreach_lerp_(xs, ys, 0.1)
        torch._foreach_addcdiv_(xs, ys, ys, [0.5, -2.0])
        torch._foreach_addcmul_(xs, ys, ys, torch.tensor([1.0, 3.0]))
        torch._foreach_maximum_(xs, ys)
        return xs, torch._foreach_norm(xs), torch._foreach_pow(2.0, ys), torch._foreach_div(ys, [2, 3])

    assert_like_cpu(stepped, noise(3, 2), noise(4))


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch._foreach_add_([a, a], [b, b]),
        lambda a, b: torch._foreach_add_([a, b], [b, a], alpha=2),
        lambda a, b: torch._foreach_mul_([a[0], a[1]], [b[1], b[0]]),
        lambda a, b: torch._foreach_add_([a[0], b[0]], [b[1], b[1]]),
        lambda a, b: torch._foreach_mul_([a, b], [a, b]),
        lambda a, b: torch._foreach_mul_([a, b], [2, 0.5]),
        lambda a, b: a.copy_(torch._foreach_norm([b[b > 0], b[a > 0]])[1]),
    ],
)
def test_each_row_of_a_foreach_call_sees_the_writes_of_the_rows_before(call):
    def twice(a, b):
        call(a, b)
        call(a, b)
        return a, b

    assert_like_cpu(twice, noise(2, 3), noise(2, 3, seed=1))


def test_foreach_counts_versions_and_takes_a_mix_of_devices():
    ours, host = noise(3).to(DEV), noise(3)
    version = ours._version
    torch._foreach_add_([ours, host], 1.0)
    assert ours._version > version
    torch.testing.assert_close(ours.cpu(), host)
    with pytest.raises(RuntimeError, match="same number"):
        torch._foreach_add([ours], [ours, ours])


def test_an_assertion_fails_late_and_takes_back_what_followed():
    x = torch.ones(2).to(DEV)
    torch._assert_async(x.sum() < 0, "the sum is not negative")
    x.add_(1)
    with pytest.raises(RuntimeError, match="the sum is not negative"):
        torch_limber.sync()
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("way", ["program", "pieces"])
def test_a_window_is_written_wherever_it_lies_and_however_its_source_is_cropped(plain_and_poison, unit, way):
    def paste(top, left, rows, columns):
        def pasted(canvas, picture):
            canvas[1, top : top + rows, left : left + columns] = picture[0, left % 2 :, top % 2 :][:rows, :columns]
            return canvas

        with counting() as counts:
            assert_like_cpu(pasted, noise(2, 7, 9), noise(1, 8, 10, seed=1))
        return counts["compiles"]

    unit(way)
    for window in ((0, 0, 5, 6), (1, 3, 6, 4), (2, 4, 5, 5), (0, 2, 6, 6)):
        paste(*window)
    compiles = [paste(*window) for window in ((0, 1, 7, 5), (2, 0, 5, 9), (0, 0, 7, 9), (5, 7, 2, 2))]
    assert way == "pieces" or sum(compiles) <= 1  # a side may outgrow its capacity
