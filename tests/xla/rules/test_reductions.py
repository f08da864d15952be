"""Reductions, scans and sorting, with padding on every axis."""

import math

import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise, through_mask

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

NAN, INF = math.nan, math.inf
AWKWARD = torch.tensor(
    [
        [1.0, NAN, -INF, 0.0, 2.0, INF, NAN],
        [3.0, 2.0, -INF, -0.0, 2.0, -1.0, NAN],
        [-2.0, NAN, -INF, 0.0, -1.0, INF, NAN],
        [3.0, -INF, -INF, -0.0, 2.0, -INF, NAN],
        [-2.0, 5.0, -INF, 0.0, -1.0, 4.0, NAN],
        [0.5, INF, -INF, 0.0, 7.0, 4.0, NAN],
    ]
)
INTEGERS = [torch.int64, torch.int32, torch.uint8, torch.bool]


def with_ties(dtype):
    """Among them are the ends of the dtype's range, which the padding is filled with."""
    if dtype.is_floating_point:
        return AWKWARD.to(dtype)
    if dtype == torch.bool:
        return AWKWARD > 0
    small = AWKWARD.nan_to_num(1, 0, 0).long().to(dtype)
    return small.masked_fill(AWKWARD == INF, torch.iinfo(dtype).max).masked_fill(
        AWKWARD == -INF, torch.iinfo(dtype).min
    )


def along(names, x, dims=(0, 1), **options):
    return {f"{name} {dim}": getattr(torch, name)(x, dim, **options) for name in names.split() for dim in dims}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, *INTEGERS], ids=str)
def test_sums_products_and_truths(dtype, poison):
    def reduce(x):
        overall = x.sum(), x.any(), x.all(dim=()), x.count_nonzero(), x.sum((0, 1), keepdim=True, dtype=torch.float64)
        return along("sum nansum prod any all count_nonzero cumsum cumprod", x), overall

    assert_like_cpu(reduce, with_ties(dtype))


def test_an_imaginary_number_is_true():
    assert_like_cpu(lambda z: (z.any(0), z.all(), z.count_nonzero()), torch.tensor([[2j, 1], [0, 1j]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64, torch.uint8], ids=str)
def test_extremes_pick_the_cpus_position_among_ties_and_nans(dtype, poison):
    def reduce(x):
        overall = x.max(), x.argmax(), x.argmin(keepdim=True), tuple(x.aminmax(dim=0))
        return along("max min argmax argmin amax amin", x), along("cummax cummin", x, dims=[0]), overall

    assert_like_cpu(reduce, with_ties(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, *INTEGERS], ids=str)
def test_sorting_is_stable_and_puts_nan_last(dtype, poison):
    def sort(x):
        return x.sort(dim=0, stable=True), x.sort(dim=1, stable=True, descending=True), x.t().sort(stable=True)

    assert_like_cpu(sort, with_ties(dtype))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
def test_elements_of_a_given_rank(dtype, plain_and_poison):
    def select(x):
        tops = [x.topk(k, dim, largest) for k, dim in ((1, 0), (2, 1), (5, 0), (0, 1)) for largest in (True, False)]
        assert all(len(set(column)) == 5 for column in tops[4].indices.t().tolist())
        pointed = x.gather(0, tops[4].indices), x.gather(1, tops[3].indices), x.gather(0, x.median(0, True).indices)
        ranked = *tops, x.kthvalue(3, 0), *along("median nanmedian", x).values()
        return [found.values for found in ranked], pointed, x.median(), x.nanmedian(), x.nan_to_num().mode(0)

    assert_like_cpu(select, with_ties(dtype))


def test_a_changing_k_takes_few_compiles():
    host = noise(50)
    x = host.to(DEV)
    with counting() as counts:
        for k in range(40, 20, -1):
            assert x.topk(k).indices.tolist() == host.topk(k).indices.tolist()
    assert counts["compiles"] <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_moments_and_norms(dtype, poison):
    def reduce(x):
        norms = [torch.linalg.vector_norm(x, order, 0) for order in (0, 1, 2, 3, -1.5, INF, -INF)]
        spreads = torch.var_mean(x, 1, correction=0), torch.std_mean(x), x.var(0, correction=9)
        return along("mean var std logsumexp logcumsumexp", x), norms, spreads

    assert_like_cpu(reduce, noise(5, 7, dtype=dtype))


def test_logarithms_of_sums_of_infinities(poison):
    assert_like_cpu(lambda x: along("logsumexp logcumsumexp", x), AWKWARD)


def test_equal_elements_have_no_variance():
    x = torch.full((7, 3), 0.1, device=DEV)
    assert (x.var(0).tolist(), x.std().item()) == ([0, 0, 0], 0)


def test_a_long_half_precision_sum_accumulates_in_float32():
    assert_like_cpu(lambda x: (x.sum(), x.mean(), x.cumsum(0), x.norm()), torch.ones(3000, dtype=torch.bfloat16))


GRADIENTS = {
    "cumsum": lambda x: (x.cumsum(0), x.cumsum(1, dtype=torch.float64), x.logcumsumexp(0)),
    "cumprod": lambda x: (x.cumprod(0), x.relu().cumprod(0), (x * (x > -1)).cumprod(1)),
    "prod": lambda x: (x.prod(), x.prod(0), (x * (x > -1)).prod(-1, keepdim=True)),
    "var": lambda x: (x.var(), x.std(0), torch.var_mean(x, 1, keepdim=True), torch.std_mean(x, 0, correction=0)),
    "extremes": lambda x: (x.max(0), x.amin(0), x.max(), x.cummax(0), x.topk(2, 0), x.sort(0), x.median(0)),
    "norms": lambda x: (x.norm(dim=0), x.logsumexp(0), x.renorm(2, 1, 1), x.nanmean(0)),
    "differences": lambda x: (x.diff(2, 0), x.diff(dim=0, append=x), torch.trapezoid(x, x.exp(), dim=0)),
    "covariances": lambda x: (x.t().cov(), x[:, 0].cov(correction=0), x.t().corrcoef()),
}


@pytest.mark.parametrize("function", GRADIENTS.values(), ids=GRADIENTS)
def test_gradients_along_a_dynamic_axis_read_no_size(function, poison):
    assert_like_cpu(function, noise(6, 4, dtype=torch.float64), dynamic=0, grad=True)


def test_cumprod_trains_without_a_cut():
    x = noise(4, 5).to(DEV).requires_grad_()
    with counting() as counts:
        x.cumprod(1).sum().backward()
    assert counts["executions"] == 0


def test_second_derivatives_of_scans():
    def curvature(x):
        (slope,) = torch.autograd.grad(x.cumprod(0).cumsum(0).sin().sum(), x, create_graph=True)
        return slope

    assert_like_cpu(curvature, noise(3, dtype=torch.float64), dynamic=0, grad=True, reads=9)


@pytest.mark.parametrize("dynamic", [None, 0])
def test_an_empty_axis_gives_the_identity(dynamic):
    def reduce(x):
        scans = along("cumsum cumprod cummax sort logcumsumexp", x, dims=[0])
        return along("sum prod mean var any all logsumexp", x, dims=[0]), scans, x.norm(dim=0), x.median(), x.diff(1, 0)

    assert_like_cpu(reduce, noise(0, 3), dynamic=dynamic)


def test_a_scalar_has_one_axis():
    names = "sum max argmin cumsum cumprod cummax sort median mode logsumexp any"
    assert_like_cpu(lambda x: (along(names, x, dims=[-1]), x.topk(1), x.kthvalue(1)), torch.tensor(2.0))


REFUSED = {
    "max": lambda x: x.max(),
    "max along": lambda x: x.max(0).values,
    "amin": lambda x: x.amin(),
    "amin along": lambda x: x.amin(0),
    "argmax": lambda x: x.argmax(),
    "aminmax": lambda x: x.aminmax().min,
    "median": lambda x: x.median(0).values,
    "mode": lambda x: x.mode(0).values,
    "kthvalue": lambda x: x.kthvalue(1).values,
    "topk": lambda x: x.topk(1).values,
    "norm": lambda x: torch.linalg.vector_norm(x, INF),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_an_axis_that_turns_out_empty_is_refused_as_on_the_cpu(function):
    with pytest.raises((RuntimeError, IndexError)) as refusal:
        function(noise(0))
    with pytest.raises(refusal.type):
        function(through_mask(noise(0), 0, DEV, {})).cpu()


@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
def test_quantiles_of_a_dynamic_tensor(quantile, poison):
    def quantiles(x):
        several = torch.tensor([0.0, 0.3, 1.0]).to(x.device)
        overall = quantile(x, 0.4, keepdim=True), quantile(x, several, interpolation="higher")
        return overall, quantile(x, several, 0), quantile(x, 0.7, -1, True, interpolation="midpoint")

    assert_like_cpu(quantiles, noise(6, 7).masked_fill(AWKWARD.isnan(), NAN), dynamic=0)


def test_a_fraction_out_of_range_is_refused():
    with pytest.raises(RuntimeError, match="must be in the range"):
        noise(5).to(DEV).quantile(torch.tensor(-0.01).to(DEV)).cpu()


def test_hashes(poison):
    assert_like_cpu(lambda x: (x.hash_tensor(), x.long().hash_tensor(0)), noise(3, 4) * 9)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("dynamic", [None, 0])
@pytest.mark.parametrize("reach", [5, 2**51, 2**52, 2**53, 2**63 - 1])
def test_a_long_sort_of_wide_integers_however_far_apart_they_lie(plain_and_poison, reach, dynamic):
    keys = torch.randint(-reach, reach, (1500,), generator=torch.Generator().manual_seed(0))
    keys[:4] = torch.tensor([reach, -reach, 2**63 - 1, reach])
    assert_like_cpu(lambda x: [x.sort(stable=True, descending=d) for d in (False, True)], keys, dynamic=dynamic)
