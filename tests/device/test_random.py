"""Random numbers: their distributions, their seeds, and that no capacity can change them."""

import copy
import math
import pickle

import pytest
import torch
from support import DEV, counting, nothing_runs, strides, through_mask
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torch_limber

N = 20_000


def filled(value, device, dtype=torch.float32):
    return torch.full((N,), value, dtype=dtype, device=device)


DISTRIBUTIONS = {
    "rand": lambda d: torch.rand(N, device=d),
    "rand bfloat16": lambda d: torch.rand(N, device=d, dtype=torch.bfloat16),
    "rand complex": lambda d: torch.view_as_real(torch.rand(N, device=d, dtype=torch.complex64)).prod(1),
    "randn": lambda d: torch.randn(N, device=d),
    "randn float64": lambda d: torch.randn(N, device=d, dtype=torch.float64),
    "randn complex": lambda d: torch.view_as_real(torch.randn(N, device=d, dtype=torch.complex64)).sum(1),
    "randint": lambda d: torch.randint(-3, 11, (N,), device=d),
    "randint_like": lambda d: torch.randint_like(filled(0, d), 7),
    "random_ int8": lambda d: filled(0, d, torch.int8).random_(),
    "random_ int64": lambda d: filled(0, d, torch.int64).random_(-(2**63), None),
    "uniform_": lambda d: filled(0, d).uniform_(-2, 5),
    "normal_": lambda d: filled(0, d).normal_(3, 0.5),
    "normal": lambda d: torch.normal(filled(-1, d), filled(2, d)),
    "log_normal_": lambda d: filled(0, d).log_normal_(),
    "exponential_": lambda d: filled(0, d).exponential_(3),
    "cauchy_": lambda d: filled(0, d).cauchy_(1, 2),
    "geometric_": lambda d: filled(0, d, torch.int32).geometric_(0.2),
    "bernoulli_": lambda d: filled(0, d, torch.bool).bernoulli_(0.3),
    "bernoulli": lambda d: torch.bernoulli(filled(0.8, d)),
    "poisson 0.5": lambda d: torch.poisson(filled(0.5, d)),
    "poisson 9": lambda d: torch.poisson(filled(9, d)),
    "poisson 300": lambda d: torch.poisson(filled(300, d)),
    "binomial 12": lambda d: torch.binomial(filled(12, d), filled(0.7, d)),
    "binomial 500": lambda d: torch.binomial(filled(500, d), filled(0.2, d)),
    "gamma 0.3": lambda d: torch._standard_gamma(filled(0.3, d)),
    "gamma 7": lambda d: torch._standard_gamma(filled(7, d)),
    "dirichlet": lambda d: torch._sample_dirichlet(torch.tensor([0.5, 2, 4]).repeat(N, 1).to(d))[:, 1],
    "multinomial": lambda d: torch.multinomial(torch.tensor([1.0, 0, 5, 2, 0]).to(d), N, True),
    "multinomial, second pick": lambda d: torch.multinomial(torch.tensor([1.0, 0, 5, 2]).repeat(N, 1).to(d), 2)[:, 1],
    "randperm": lambda d: torch.randperm(N, device=d) - torch.arange(N, device=d),
    "dropout": lambda d: functional.dropout(filled(3, d), 0.25),
    "dropout in place": lambda d: functional.dropout(filled(3, d), 0.25, inplace=True),
    "dropout1d": lambda d: functional.dropout1d(filled(3, d).view(1, N, 1), 0.5).view(N),
    "alpha_dropout": lambda d: (functional.alpha_dropout(filled(1, d), 0.3, True) * 1000).int(),
    "rrelu": lambda d: functional.rrelu(filled(-2, d), training=True),
}


def distance(a, b):
    """The Kolmogorov-Smirnov statistic of two samples."""
    a, b = a.double().sort().values, b.double().sort().values
    points = torch.cat([a, b])
    return (torch.searchsorted(a, points, right=True) - torch.searchsorted(b, points, right=True)).abs().max() / N


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_each_distribution_is_the_cpus(name):
    torch.manual_seed(0)
    with torch_limber.strict():
        got = DISTRIBUTIONS[name](DEV).cpu()
    want = DISTRIBUTIONS[name]("cpu")
    assert got.dtype == want.dtype
    assert distance(got, want) < 1.95 * math.sqrt(2 / N)  # the level 0.001


def test_neighbours_draws_and_seeds_are_uncorrelated():
    rows = []
    for seed in range(4):
        torch.manual_seed(seed)
        rows += [torch.rand(N + 1, device=DEV) for _ in range(4)]
    rows = [row.cpu() for row in rows]
    correlations = torch.corrcoef(torch.stack([row[1:] for row in rows] + [row[:-1] for row in rows]))
    assert correlations.fill_diagonal_(0).abs().max() < 4.5 / math.sqrt(N)


def test_draws_stay_inside_their_range():
    narrow = torch.empty(N, dtype=torch.float16, device=DEV).uniform_(1, 1.002)
    order, chosen = torch.randperm(500, device=DEV), torch.multinomial(torch.ones(9, device=DEV), 9)
    assert narrow.cpu().unique().tolist() == [1, 1 + 2**-10]
    assert sorted(order.tolist()) == list(range(500))
    assert sorted(chosen.tolist()) == list(range(9))


def test_a_draw_does_not_depend_on_capacity_or_on_how_its_size_came_about(debugging):
    def draws(dynamic):
        torch.manual_seed(3)
        x = through_mask(torch.ones(3, 5), 1, DEV, {}) if dynamic else torch.ones(3, 5).to(DEV)
        n = x.shape[1]
        made = [torch.rand_like(x), torch.randn(n, 2, device=DEV), functional.dropout(x), torch.poisson(x * 20)]
        made += [torch.randperm(n, device=DEV), torch.randint(n, (4,), device=DEV), torch._sample_dirichlet(x)]
        made += [torch.multinomial(x, 3), torch.multinomial(x, n, True), functional.alpha_dropout(x, 0.5, True)]
        return [tensor.cpu() for tensor in made]

    want = draws(dynamic=False)
    debugging("poison")
    with torch_limber.strict():
        torch.testing.assert_close(draws(dynamic=True), want)


def test_the_state_can_be_saved_and_restored():
    torch.manual_seed(2**64 - 1)
    state = torch.limber.get_rng_state()
    with torch.random.fork_rng(device_type=DEV):
        first = torch.rand(8, device=DEV)
    second, third = torch.rand(8, device=DEV), torch.rand(8, device=DEV)
    torch.limber.set_rng_state(state)
    assert first.tolist() == second.tolist() == torch.rand(8, device=DEV).tolist() != third.tolist()
    with pytest.raises(RuntimeError, match="RNG state"):
        torch.limber.set_rng_state(torch.get_rng_state())


def test_a_generator_gives_the_key_and_leaves_both_default_streams_alone():
    before = torch.get_rng_state(), torch.limber.get_rng_state()
    one, other = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    a, b, c = (torch.randn(8, device=DEV, generator=generator) for generator in (one, one, other))
    assert a.tolist() == c.tolist() != b.tolist()
    torch.testing.assert_close((torch.get_rng_state(), torch.limber.get_rng_state()), before)


def test_new_seeds_compile_nothing():
    x = torch.ones(16).to(DEV)
    for seed in range(8):
        torch.manual_seed(seed * 2**59)
        with counting() as counts:
            functional.dropout(x + torch.randn_like(x)).cpu()
        assert seed < 2 or counts["compiles"] == 0


def test_draws_are_laid_out_as_the_cpus():
    def draws(device):
        x = torch.ones(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
        made = [torch.rand_like(x), functional.dropout(x), functional.dropout2d(x), x.bernoulli(), torch.normal(x)]
        return [strides(tensor) for tensor in (*made, torch.poisson(x), functional.rrelu(x, training=True))]

    with nothing_runs():
        assert draws(DEV) == draws("cpu")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(reentrant):
    x = torch.ones(64).to(DEV).requires_grad_()
    y = checkpoint(lambda t: functional.dropout(t) * t, x, use_reentrant=reentrant)
    y.sum().backward()
    assert 0 < y.cpu().count_nonzero() < 64
    assert torch.equal(x.grad.cpu(), 2 * y.cpu())


def test_gamma_samples_have_the_cpus_gradient():
    alpha, sample = torch.tensor([0.4, 2.0, 30.0]), torch.tensor([0.1, 3.0, 28.0])
    got = torch._standard_gamma_grad(alpha.to(DEV), sample.to(DEV)).cpu()
    torch.testing.assert_close(got, torch._standard_gamma_grad(alpha, sample), rtol=1e-3, atol=0)  # the CPU's is a fit


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.long().normal_(),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.exponential_(0),
        lambda x: x.to(torch.int8).random_(0, 1000),
        lambda x: x[:1].expand(3).uniform_(),
        lambda x: torch.randint(3, 3, (2,), device=x.device),
        lambda x: torch.multinomial(x, 4),
        lambda x: torch.multinomial(x * 0, 1),
        lambda x: torch.multinomial(-x, 2, True),
        lambda x: torch.bernoulli(x * 2),
        lambda x: torch.poisson(-x),
        lambda x: torch.normal(x, -x),
    ],
)
def test_bad_parameters_are_refused_as_on_the_cpu(draw):
    with pytest.raises(RuntimeError) as wanted:
        draw(torch.ones(3))
    with pytest.raises(wanted.type):
        draw(torch.ones(3).to(DEV)).cpu()


def test_a_saved_state_keeps_its_numbers_from_release_to_release():
    state = torch.tensor([*(5).to_bytes(8, "little"), *(2).to_bytes(8, "little")], dtype=torch.uint8)
    torch.limber.set_rng_state(state)
    for generator in (None, torch.Generator(DEV).set_state(state)):
        assert torch.randint(1000, (4,), device=DEV, generator=generator).tolist() == [131, 652, 802, 847]


def test_a_generator_for_the_device_draws_as_the_default_one_does_and_leaves_that_alone():
    def draws(**given):
        x, new = torch.full((6,), 0.5).to(DEV), {"device": DEV, **given}
        made = [torch.rand(6, **new), torch.randn(6, **new), torch.randint(9, (6,), **new), torch.randperm(6, **new)]
        made += [fill(x.clone(), **given) for fill in (torch.Tensor.exponential_, torch.nn.init.trunc_normal_)]
        made += [torch.normal(x, x, **given), torch.multinomial(x, 3, **given), torch.bernoulli(x, **given)]
        return [tensor.tolist() for tensor in made]

    generator = torch.Generator(device=torch.device(DEV, 0)).manual_seed(-7)
    torch.manual_seed(-7)
    assert draws(generator=generator) == draws()
    assert torch.equal(generator.get_state(), torch.limber.get_rng_state())
    assert (generator.device, generator.initial_seed()) == (torch.device(DEV, 0), 2**64 - 7)


def test_a_copy_of_a_generator_goes_on_by_itself():
    def draw(generator):
        return torch.rand(4, device=DEV, generator=generator).tolist()

    generator = torch.Generator(DEV)
    seed, first = generator.seed(), draw(generator)
    copies = [generator.clone_state(), copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    copies.append(torch.Generator(DEV).manual_seed(seed).set_offset(generator.get_offset()))
    second = draw(generator)
    assert first != second
    assert [draw(twin) for twin in copies] == [second] * 4


def test_generators_of_other_devices_are_as_ever_and_bad_ones_are_refused():
    assert type(torch.Generator()) is type(pickle.loads(pickle.dumps(torch.Generator("cpu")))) is torch.Generator
    assert isinstance(torch.Generator(DEV), torch.Generator)
    with pytest.raises(RuntimeError, match="no device limber:3"):
        torch.Generator(f"{DEV}:3")
    with pytest.raises(RuntimeError, match="RNG state"):
        torch.Generator(DEV).set_state(torch.get_rng_state())
    with pytest.raises(RuntimeError):
        torch.Generator(DEV).manual_seed(1.5)


def test_multinomial_writes_to_longs_alone():
    weights, out = torch.tensor([[0.0, 1.0], [1.0, 0.0]], device=DEV), torch.empty(0, dtype=torch.int64, device=DEV)
    assert torch.multinomial(weights, 1, out=out) is out
    assert out.tolist() == [[1], [0]]
    with pytest.raises(RuntimeError, match="expects Long"):
        torch.multinomial(weights, 1, out=out.float())


def test_a_generators_state_holds_what_the_cpu_has_drawn_from_it():
    generator = torch.Generator(DEV).manual_seed(0)
    first, state = torch.randperm(20, generator=generator), generator.get_state()
    second = torch.randperm(20, generator=generator)
    assert not torch.equal(first, second)
    assert torch.equal(torch.randperm(20, generator=torch.Generator(DEV).set_state(state)), second)
