"""For each of XLA's faults, PyTorch code that meets it. A second test of each fails once its guard can be deleted."""

import math

import pytest
import torch
import torch.nn.functional as F
from fuzz.ways import running
from support import DEV, assert_like_cpu, noise, to_host

from torch_limber._src.xla import backend
from torch_limber._src.xla.cpu import target as cpu
from torch_limber._src.xla.guards import faults

WILD = torch.tensor([math.nan, math.inf, -0.0, 0.3, 1.7, -2.2, 95.0, -120.0, 7e4, 3e19, 1e-25, 3e38])
LARGE = noise(64, 80).index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(math.nan))
ROWS = F.pad(torch.arange(32769.0)[:, None], (0, 2))


def shifted(x):
    history = x.view(8, 6).clone()
    history[1:] = history[:-1].clone()
    return history


def with_counts(x, index):
    return x + torch.zeros_like(x).index_add_(0, index, x.new_ones(len(index)))


#: For each guard that this back end needs, a function and its inputs.
CASES = {
    faults.writes_that_read_their_buffer: (shifted, torch.arange(48.0)),
    faults.sums_moved_into_a_write: (with_counts, torch.full([3], 2.0**24), torch.zeros(800, dtype=torch.long)),
    faults.constants_added_up: (lambda x: (x + 12582912.0 - 12582912.0, 1e8 - x - 1e8), WILD),
    faults.zeros_not_added: (lambda x: (x + 0.0).signbit(), WILD[1:]),
    faults.constants_multiplied_out: (lambda x: (x * 1e30 * 1e-30, (x * 1e20)[None] * 1e20), WILD),
    faults.masks_that_select: (lambda x: (x * (x < 1), x[:, None] @ (x < 1).float()[None]), WILD),
    faults.inverses_cancelled: (lambda x: (x.exp().log(), x.square().sqrt(), (x**1.5).log(), x.exp() ** 0.25), WILD),
    faults.powers_merged: (lambda x: x.exp() * (-x).exp(), WILD[[0, 3, 7]]),
    faults.quotients_rearranged: (lambda x, y: (x / y / y, (x / y) / (y / x)), WILD, torch.full([12], 1e20)),
    faults.divisors_inverted: (lambda x: (y := x.expand(3, -1).floor()) / y, WILD),
    faults.signs_assumed: (lambda x, n: (x.abs() >= 0, x.relu() >= 0, (n * n).abs()), WILD, torch.tensor([12]).char()),
    faults.products_left_unrounded: (lambda x: (x * 0.3).softmax(-1), 1e12 * noise(8, 16)),
    faults.angles_of_nothing: (lambda x: torch.atan2(*[((x > 0) ^ (x > 0)).float()] * 2), noise(64)),
    faults.bytes_saturated: (lambda x: ((x * x).amax(1), (x + x).float().sum(0)), (40 * noise(64, 80)).long().char()),
    faults.products_fused_into_a_sum: (lambda m, x: (m @ x.T).sum(0), torch.eye(3), ROWS),
    faults.nans_clamped_away: (lambda x: (x.relu().sum(1), x.clamp(max=1).mean(0)), LARGE),
}


@pytest.fixture(autouse=True)
def optimised(monkeypatch):
    monkeypatch.setattr("torch_limber._src.xla.cpu.target._SMALL", 0)  # a small program has the older emitters
    with running("optimised"):
        yield


def assert_still_wrong(function, *inputs):
    got, want = to_host(function(*(x.to(DEV) for x in inputs))), function(*(x.clone() for x in inputs))
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        return
    pytest.fail("XLA gets this right by itself: delete the guard, if the later releases do too")


def drop(monkeypatch, guard):
    monkeypatch.setattr(
        type(backend.target()), "guards", [g for g in backend.target().guards if g.picks != guard.picks]
    )


def named(guard):
    return guard.picks.__name__


def test_every_guard_has_a_test():
    elsewhere = {faults.sums_of_a_high_rank, faults.crops_undone, faults.biases_left_unscaled, faults.starts_swapped}
    assert {*CASES, *elsewhere} == {*faults.EVERYWHERE, *faults.ON_THE_CPU}
    assert {x for x in vars(faults).values() if isinstance(x, faults.Guard)} == {*CASES, *elsewhere}


@pytest.mark.unit("program")
@pytest.mark.parametrize("way", ["draft", "optimised"])
@pytest.mark.parametrize("guard", CASES, ids=named)
def test_a_guard_gives_the_cpus_answer(guard, way):
    with running(way):
        assert_like_cpu(*CASES[guard])


@pytest.mark.parametrize("guard", CASES, ids=named)
@pytest.mark.unit("program")
def test_xla_still_needs_a_guard(guard, monkeypatch, oldest_xla):
    drop(monkeypatch, guard)
    assert_still_wrong(*CASES[guard])


#: Each ends in a product, in its rule or once XLA has rewritten it.
PRODUCTS = [
    lambda x: x * x.flip(0),
    lambda x: x / 3,
    lambda x: x**3,
    lambda x: (x / 4).erfinv(),
    lambda x: x[:, :1] @ x[:1],
    lambda x: torch.where(x > -9, x * 0.3, 0),
    lambda x: torch.polar(x, x),
    lambda x: (x * 0.3).T.neg().T,
    lambda x: x.double().rad2deg(),
    lambda x: F.layer_norm(x, [16]),
    F.gelu,
    F.silu,
    lambda x: x.abs().log2(),
    lambda x: torch.arange(1, 17, device=x.device) * 0.3,
]


@pytest.mark.parametrize("way", ["draft", "optimised"])
def test_a_product_has_one_value_whoever_reads_it(way):
    x = noise(16, 16).clamp(-3, 3).to(DEV)
    with running(way):
        saved = [y.to(DEV) for y in to_host([product(x) for product in PRODUCTS])]
        rests = to_host([product(x) - y for product, y in zip(PRODUCTS, saved)])
    assert [int(rest.count_nonzero()) for rest in rests] == [0] * len(PRODUCTS)


def test_products_are_rounded_as_on_the_cpu():
    def function(a, b):
        terms = torch.stack([a, -a], -1) * b[:, None]
        bins = torch.arange(len(a), device=a.device).repeat_interleave(2)
        return a * b + 1, a * b - b * b, terms.sum(-1), terms.cumsum(-1), a.index_add(0, bins, terms.flatten())

    assert_like_cpu(function, noise(3000), noise(3000, seed=1), rtol=0, atol=0)


def test_a_product_overflows_before_it_is_added_to():
    def function(x, y):
        return x * 0.5 + y * 0.5, x * 4 - y * 4, (x.sign() * 100).exp() - y * math.inf

    assert_like_cpu(function, WILD, WILD.clone())


def test_a_kaiser_window_has_no_nan():
    def windows(x):
        return [torch.signal.windows.kaiser(n, beta=beta, device=x.device) for n in (2, 31) for beta in (0.7, 5.3, 8.6)]

    assert_like_cpu(windows, WILD)


def test_a_draw_has_one_value():
    drawn = torch.randn(500, device=DEV)
    shifted, drawn = to_host((drawn + 0.25, drawn))
    assert torch.equal(shifted, drawn + 0.25)


def extremes(x):
    rows = x.view(2, 2560)
    return x.max(), x.amin(0), x.max(1).values, x.norm(math.inf), torch.cdist(rows, rows, math.inf).isnan()[1, 1]


def test_a_large_maximum_keeps_its_nan():
    assert_like_cpu(extremes, LARGE)
    assert_like_cpu(lambda x: (F.adaptive_max_pool2d(x[None], 1), x.softmax(1), x.logsumexp(1)), LARGE)


def test_xla_still_loses_the_nan_of_a_large_maximum(monkeypatch, oldest_xla):
    monkeypatch.setattr(cpu, "extremes_with_nan", lambda extremes, x, axes: extremes)
    assert_still_wrong(torch.max, LARGE)


def through_16_bits(x):
    return x.half().float(), x.bfloat16().float(), x.half() * 1000 / 1000, (x.bfloat16() + 256 - 256).float()


@pytest.mark.parametrize("way", ["draft", "optimised"])
def test_casts_are_not_dropped(way):
    """It is on accelerators that excess precision would drop them."""
    with running(way):
        assert_like_cpu(through_16_bits, WILD, rtol=0, atol=0)


def test_a_rewrite_is_stopped_through_whatever_xla_can_remove():
    def function(x):
        y = x.exp()
        between = (
            y * 1,
            y.view(3, 4).T.T.flatten(),
            torch.cat([y, x])[:12],
            y.neg().neg(),
            y[None].sum(0),
            y.double().float(),
        )
        return [z.log() for z in between], x + torch.full_like(x, 1e8) - torch.ones_like(x) * 1e8

    assert_like_cpu(function, WILD[:7].repeat(2)[:12])


def test_reports_that_need_no_guard_on_the_cpu():
    """jax-ml/jax#39352 (`atan` of 50 elements and more), openxla/xla#49121 (nested slices), #48719 (a window of 1)."""

    def function(x):
        count = (x[0] > 9).sum().nonzero().shape[0]
        nested = x.roll(count + 4, 0)[count + 7][count + 3 :][count + 16]
        return x.atan(), x.double().atan(), nested, F.avg_pool2d(F.pad(x[None], (0, 0, -1, 0)), 1)

    assert_like_cpu(function, noise(10, 20), reads=1)


def test_a_crop_is_not_undone_by_a_convolution():
    assert_like_cpu(lambda x, w: F.conv1d(F.pad(x, (-1, -1)), w, padding=1), noise(1, 2, 8), noise(3, 2, 3), grad=True)


def test_reports_from_gpus():
    """jax-ml/jax#39336, #34096; openxla/xla#46897, #49119, #48119. The CPU shows only that their guards do no harm."""

    def function(x, w):
        count = (x[0] > 0).nonzero().shape[0] % 2
        y = x.cumsum(1)
        y[count] = y[2] * 3
        wide = x.repeat(1, 128) + torch.arange(1024, device=x.device)
        return (
            (x @ w + w[0]) * 0.125,
            (x @ w + w[:, :1]).T,
            y[count + 1],
            x.argsort().argsort(),
            wide.where(wide != wide[0, 0], math.nan).topk(9),
        )

    assert_like_cpu(function, noise(8, 8), noise(8, 8, seed=1), reads=2, atol=1e-4, rtol=1e-5)


def mirrored_twice(x):
    x = x + 1
    x[:-2] = x[:-2].flip(0)
    x[::2] = x[::2].flip(0)
    return x


@pytest.mark.parametrize("way", ["draft", "optimised"])
def test_a_kernel_does_not_overwrite_what_it_reads_past_a_barrier(way):
    with running(way):
        assert_like_cpu(mirrored_twice, noise(576))


def test_xla_still_needs_barriers_apart(monkeypatch, oldest_xla):
    monkeypatch.setattr(cpu.Cpu, "needs_barriers_apart", lambda *_: False)
    assert_still_wrong(mirrored_twice, noise(576))
