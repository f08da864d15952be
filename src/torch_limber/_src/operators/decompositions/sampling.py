"""Random operators: each takes a key from the generator, and hands it to a sampler."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator

from ...record.dispatch import call, decomposes, handles
from ...record.random_state import next_key
from ...record.recorder import apply
from ...record.signature import Option
from ...replay.calls import composite
from ...sizes import SYM_TYPES
from ...torch_internals import operators
from ...torch_internals.operators import Op, Packet
from ...torch_internals.symbolic import check
from ...xla import Rule
from ...xla.rules import sampling

aten = torch.ops.aten
Tensor = torch.Tensor
_SCRATCH = torch.Generator("cpu")


def _rehearse(op: Op | Packet, *args: Tensor | float) -> None:
    """Has the CPU's kernel refuse bad numbers and dtypes, given one element for each tensor."""
    if not any(isinstance(arg, SYM_TYPES) for arg in args):
        small = [torch.ones(1, dtype=arg.dtype, device="cpu") if isinstance(arg, Tensor) else arg for arg in args]
        operators.call_on_cpu(op, small, {"generator": _SCRATCH})


def _draw(
    sampler: Rule, like: Tensor, generator: Generator | None, *parameters: Tensor | float, **options: Option | bool
) -> Tensor:
    return apply(sampler, next_key(generator), *parameters, self=like, **options)


def _fills(in_place: Op, functional: Op) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a function that draws a tensor like its first argument, for an in-place operator and its twin."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def checked(x: Tensor, *args: Tensor | float, generator: Generator | None = None) -> Tensor:
            _rehearse(in_place, x, *args)
            return function(x, generator, *args)

        handles(in_place)(lambda x, *args, **kwargs: call(aten.copy_.default, x, checked(x, *args, **kwargs)))
        return decomposes(functional)(checked)

    return register


def _with_defaults(sampler: Rule, *defaults: float) -> Callable[..., Tensor]:
    return lambda x, generator, *given: _draw(sampler, x, generator, *given, *defaults[len(given) :])


uniform = _fills(aten.uniform_.default, aten.uniform.default)(_with_defaults(sampling.uniform, 0.0, 1.0))
normal = _fills(aten.normal_.default, aten.normal_functional.default)(_with_defaults(sampling.normal, 0.0, 1.0))
_fills(aten.log_normal_.default, aten.log_normal.default)(_with_defaults(sampling.log_normal, 1.0, 2.0))
_fills(aten.exponential_.default, aten.exponential.default)(_with_defaults(sampling.exponential, 1.0))
_fills(aten.cauchy_.default, aten.cauchy.default)(_with_defaults(sampling.cauchy, 0.0, 1.0))
_fills(aten.geometric_.default, aten.geometric.default)(_with_defaults(sampling.geometric))
_fills(aten.bernoulli_.float, aten.bernoulli.p)(_with_defaults(sampling.coin, 0.5))


@_fills(aten.bernoulli_.Tensor, aten.bernoulli.Tensor)
def _bernoulli_into(x: Tensor, generator: Generator | None, p: Tensor) -> Tensor:
    return _draw(sampling.bernoulli, x, generator, p.to(x.device).expand(x.shape))


def _largest_whole(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else min(torch.iinfo(dtype).max, 2**63 - 1)


@_fills(getattr(aten.random_, "from"), getattr(aten.random, "from"))
def integers(x: Tensor, generator: Generator | None, low: int = 0, high: int | None = None) -> Tensor:
    if high is not None:
        check(low < high, RuntimeError, "random_ expects 'from' to be less than 'to'")
    return _draw(sampling.integers, x, generator, low, _largest_whole(x.dtype) if high is None else high - 1)


_fills(aten.random_.to, aten.random.to)(lambda x, generator, high: integers(x, 0, high, generator=generator))
_fills(aten.random_.default, aten.random.default)(lambda x, generator: integers(x, 0, None, generator=generator))


def _factories(fill: Callable[..., Tensor], new: list[Op], like: Packet) -> None:
    decomposes(*new)(lambda size, generator=None, **options: fill(_empty(size, **options), generator=generator))
    decomposes(like)(lambda x, generator=None, **options: fill(torch.empty_like(x, **options), generator=generator))


def _empty(size: Sequence[int], **options: Option | bool) -> Tensor:
    return call(aten.empty.memory_format, size, **options)


_factories(uniform, [aten.rand.default, aten.rand.generator], aten.rand_like)
_factories(normal, [aten.randn.default, aten.randn.generator], aten.randn_like)


@decomposes(aten.randint)
def randint(
    *args: Any, generator: Generator | None = None, dtype: torch.dtype | None = torch.int64, **options: Option | bool
) -> Tensor:
    low, high = (0, *args)[-3:-1]
    return integers(_empty(args[-1], dtype=dtype or torch.int64, **options), low, high, generator=generator)


@decomposes(aten.randint_like)
def randint_like(
    x: Tensor, *bounds: Tensor | int, generator: Generator | None = None, **options: Option | bool
) -> Tensor:
    low, high = (int(bound) if isinstance(bound, Tensor) else bound for bound in (0, *bounds)[-2:])
    return integers(call(aten.empty_like.default, x, **options), low, high, generator=generator)


@decomposes(aten.randperm)
def randperm(
    n: int, generator: Generator | None = None, dtype: torch.dtype | None = torch.int64, **options: Option | bool
) -> Tensor:
    like = _empty([n], dtype=dtype or torch.int64, **options)
    if like.dtype != torch.int64:
        check(n - 1 <= _largest_whole(like.dtype), RuntimeError, f"n is too large for a permutation in {like.dtype}")
    return _draw(sampling.permutation, like, generator)


@decomposes(aten.normal.float_float)
def normal_of_size(
    mean: float, std: float, size: Sequence[int], generator: Generator | None = None, **options: Option | bool
) -> Tensor:
    return normal(_empty(size, **options), mean, std, generator=generator)


@decomposes(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal_of_tensors(mean: Tensor | float, std: Tensor | float = 1.0, generator: Generator | None = None) -> Tensor:
    _rehearse(aten.normal, mean, std)
    if isinstance(mean, Tensor) and isinstance(std, Tensor):
        place = std.device if mean.is_cpu else mean.device
        mean, std = torch.broadcast_tensors(*[x if x.dim() else x.to(place) for x in (mean, std)])
    like = next(given for given in (mean, std) if isinstance(given, Tensor))
    return _draw(sampling.normal, like, generator, mean, std, memory_format=torch.contiguous_format)


def _of_tensors(op: Op, sampler: Rule) -> None:
    @decomposes(op)
    def draw(*args: Any, generator: Generator | None = None) -> Tensor:
        parameters = [arg for arg in args if isinstance(arg, Tensor)]
        _rehearse(op, *parameters)
        generator = next((arg for arg in args if isinstance(arg, torch.Generator)), generator)
        spread = (parameter.expand(args[0].shape) for parameter in parameters)
        return _draw(sampler, args[0], generator, *spread, memory_format=torch.contiguous_format)


_of_tensors(aten.bernoulli.default, sampling.bernoulli)
_of_tensors(aten.poisson.default, sampling.poisson)
_of_tensors(aten.binomial.default, sampling.binomial)
_of_tensors(aten._standard_gamma.default, sampling.gamma)
_of_tensors(aten._sample_dirichlet.default, sampling.dirichlet)


@decomposes(aten.multinomial)
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Generator | None = None) -> Tensor:
    check(weights.dim() in (1, 2), RuntimeError, "prob_dist must be 1 or 2 dim")
    check(weights.is_floating_point(), RuntimeError, f"multinomial needs floating-point input, got {weights.dtype}")
    check(count > 0, RuntimeError, "cannot sample n_sample <= 0 samples")
    message = "cannot sample n_sample > prob_dist.size(-1) samples without replacement"
    check(weights.shape[-1] >= (1 if replacement else count), RuntimeError, message)
    return apply(sampling.multinomial, next_key(generator), weights, [count], replacement)


@handles(aten.multinomial.out)
def _multinomial_into(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    check(out.dtype == torch.int64, RuntimeError, f"multinomial expects Long tensor out, got {out.dtype}")
    return call(aten.clone.out, multinomial(*args, **kwargs), out=out)


@decomposes(aten.native_dropout)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    _check_dropout(p)
    check(x.is_floating_point() or x.is_complex(), RuntimeError, f"dropout can't scale a tensor of {x.dtype}")
    return apply(sampling.dropout, next_key(), x, 1.0 - p, 0.0 if p == 1 else 1 / (1 - p))


def _check_dropout(p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")


def _dropout(op: Op, per_feature: bool = False, is_alpha: bool = False) -> None:
    """PyTorch's own versions ask whether the input is empty, which would read its size."""
    in_place = operators.is_mutable(op)

    @composite(op)
    def drop(x: Tensor, p: float, train: bool) -> Tensor:
        _check_dropout(p)
        if p == 0 or not train:
            return x
        if op is aten.dropout.default:
            return torch.native_dropout(x, p, True)[0]
        if p == 1:
            return x.mul_(0) if in_place else x * 0
        check(not per_feature or x.dim() >= 2, RuntimeError, "Feature dropout requires at least 2 dimensions")
        noise = x.new_empty(*x.shape[:2], *[1] * (x.dim() - 2)) if per_feature else torch.empty_like(x)
        kept = noise.bernoulli_(1 - p)
        if not is_alpha:
            return x.mul_(kept / (1 - p)) if in_place else x * (kept / (1 - p))
        scale = 1 / math.sqrt((_SELU_FLOOR**2 * p + 1) * (1 - p))  # keeps the mean 0 and the variance 1
        shift = (1 - p - kept) * (_SELU_FLOOR * scale)
        return (x.mul_(kept * scale) if in_place else x * (kept * scale)).add_(shift)


_SELU_FLOOR = -1.7580993408473766
for _name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    for _suffix in ("", "_"):
        _dropout(getattr(aten, _name + _suffix).default, "feature" in _name, "alpha" in _name)


@handles(aten.rrelu_with_noise.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2)
    check(lower <= upper, RuntimeError, "rrelu's lower bound must not be above its upper bound")
    slopes = torch.where(x <= 0, uniform(x, lower, upper, generator=generator), 1)
    noise.copy_(slopes)
    return (x * slopes).contiguous()


@handles(aten.rrelu_with_noise_.default)
def _rrelu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(rrelu(x, *args, **kwargs))
