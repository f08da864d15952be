"""An optimizer's update as one call, in place of a `foreach` operator for each of its terms.

The optimizer's own `step` still runs, and keeps its state as it always does. Adam, AdamW and SGD have rules, which
serve for any list at once, where they give the same answers: an option that is not named here, if it is set, leaves
the update to PyTorch. The other optimizers' arithmetic is replayed once their lists repeat.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .. import tuning
from ..operators.fused_optimizers import update
from ..record.dispatch import Kwargs, run
from ..record.tensor import LimberTensor
from ..replay.lists import Listwise
from ..torch_internals.optimizers import around_updates, before_foreach, count_step, loop_where
from ..torch_internals.watchers import KERNEL, watcher
from ..xla import Rule
from ..xla.rules import optimizers

_KIND, _IS_CPU = operator.attrgetter("dtype", "sizes"), operator.attrgetter("is_cpu")
#: A narrower dtype is rounded after each term.
_DTYPES = {torch.float32, torch.float64}


def _has_repeats(params: Sequence[Tensor | None]) -> bool:
    return len(set(map(id, params))) < len(params) and any(isinstance(param, LimberTensor) for param in params)


def _is_usual(lists: Sequence[Sequence[Tensor | None]], numbers: Sequence[float | Tensor]) -> bool:
    """Whether each parameter has the dtype and the sizes of its gradient and state, and nothing else is watching."""
    if not all(len(tensors) == len(lists[0]) and set(map(type, tensors)) == {LimberTensor} for tensors in lists):
        return False
    if _has_repeats(lists[0]):
        return False
    if torch.is_grad_enabled() or watcher(KERNEL) or not all(isinstance(n, int | float) for n in numbers):
        return False
    rows = set(zip(*([tensor._form for tensor in tensors] for tensors in lists)))  # type: ignore[union-attr]
    return all(row[0].dtype in _DTYPES and len(set(map(_KIND, row))) == 1 for row in rows)


def _record(rule: Rule, lists: Sequence[Sequence[Tensor]], options: Kwargs) -> bool:
    run(lambda *_: update(rule, lists, **options), (), {})
    params, _, *state = lists
    for written in (params, *state):
        torch.autograd.graph.increment_version(written)
    return True


def _adam(
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    most: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    decoupled_weight_decay: bool,
    **unusual: Tensor | bool | None,
) -> bool:
    lists = [params, grads, means, squares, *[most] * bool(amsgrad)]
    if _any_set(unusual) or not _is_usual(lists, (lr, beta1, beta2, weight_decay, eps)) or not all(map(_IS_CPU, steps)):
        return False
    count_step(steps)
    counts = list(map(Tensor.item, steps))
    decay = None if not weight_decay else "decoupled" if decoupled_weight_decay else "coupled"

    def by_step(formula: Callable[[float], float]) -> float | list[float]:
        return float(formula(counts[0])) if len(set(counts)) == 1 else [float(formula(count)) for count in counts]

    options = {
        "rate": by_step(lambda count: lr / (1 - beta1**count)),
        "correction": by_step(lambda count: (1 - beta2**count) ** 0.5),
        "share1": float(1 - beta1),
        "beta2": float(beta2),
        "share2": float(1 - beta2),
        "factor": float(1 - lr * weight_decay if decay == "decoupled" else weight_decay),
        "eps": float(eps),
    }
    return _record(optimizers.adam_update, lists, options | {"maximize": maximize, "decay": decay})


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    buffers: list[Tensor],
    *,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    **unusual: Tensor | bool | None,
) -> bool:
    lists = [params, grads, *[buffers] * bool(momentum != 0)]
    if _any_set(unusual) or not _is_usual(lists, (lr, momentum, dampening, weight_decay)):
        return False
    numbers = {"lr": float(lr), "momentum": float(momentum), "dampening": float(dampening)}
    flags = {"nesterov": nesterov, "maximize": maximize, "is_first_step": False}
    return _record(optimizers.sgd_step, lists, numbers | flags | {"weight_decay": float(weight_decay) or None})


def _any_set(options: dict[str, Tensor | bool | None]) -> bool:
    return any(option is not None and option is not False for option in options.values())


def _or_loop(
    whole: Callable[..., bool], functional: Callable[..., None], differs: Callable[[Kwargs], bool]
) -> Callable[..., bool]:
    """Where `whole` declines and the options are such that `foreach` differs from the CPU's loop, runs that loop."""

    def offered(params: list[Tensor], *lists: list[Tensor], **options: Any) -> bool:
        if tuning.on.grouped_updates and whole(params, *lists, **options):
            return True
        if needs_loop := differs(options) and any(isinstance(param, LimberTensor) for param in params):
            functional(params, *lists, foreach=False, **options)
        return needs_loop

    return offered


def _has_tensor_betas(options: Kwargs) -> bool:
    return not options["capturable"] and any(isinstance(options[name], Tensor) for name in ("beta1", "beta2"))


# `foreach` refuses such betas, and adds Nesterov's momentum to `.grad` itself.
before_foreach(adam=_or_loop(_adam, adam, _has_tensor_betas), sgd=_or_loop(_sgd, sgd, operator.itemgetter("nesterov")))
around_updates(Listwise)
loop_where(_has_repeats)
