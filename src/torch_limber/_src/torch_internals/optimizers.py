"""The functions in which PyTorch's optimizers update their lists, and in which it clips their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import patches, patching
from .hooks import unless_compiled
from .operators import Kernel

patching.apply(patches.ADAM_STATE)


def before_foreach(adam: Callable[..., bool], sgd: Callable[..., bool]) -> None:
    """Offers these each call of their optimizer's `foreach` implementation. If one says False, PyTorch's own runs."""

    def offering(update: Callable[..., bool]) -> patching.Change:
        def offer(original: Kernel, *args: Any, **kwargs: Any) -> None:
            if not update(*args, **kwargs):
                original(*args, **kwargs)

        return unless_compiled(offer)

    patching.apply(patches.ADAM, _multi_tensor_adam=offering(adam))
    patching.apply(patches.SGD, _multi_tensor_sgd=offering(sgd))


def around_updates(replayed: Callable[[Kernel], Kernel]) -> None:
    """Has the other optimizers call what `replayed` makes of the function that updates their lists."""

    def change(original: Kernel) -> Kernel:
        new = replayed(original)
        return unless_compiled(lambda _, *lists, **options: new(*lists, **options))(original)

    patching.apply(patches.UPDATES, **{target.partition(":")[2]: change for target in patches.UPDATES.targets})


def loop_where(needs_loop: Callable[[list[torch.Tensor]], bool]) -> None:
    """An optimizer that is left the choice takes its loop for such parameters, and not its `foreach` form."""

    def choose(usual: Kernel, params: list[torch.Tensor], *args: Any, **kwargs: Any) -> tuple[bool, bool]:
        return (False, False) if needs_loop(params) else usual(params, *args, **kwargs)

    patching.apply(patches.REPEATS, _default_to_fused_or_foreach=unless_compiled(choose))


def around_total_norm(norm: Callable[..., torch.Tensor]) -> None:
    """Has gradient clipping find its norm with a function, which is given PyTorch's own first."""
    patching.apply(patches.TOTAL_NORM, _get_total_norm=unless_compiled(norm))


def make_state(optimizer: torch.optim.Optimizer) -> None:
    """Has Adam make the zeros that its first step would. Any other optimizer is left alone."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and patches.ADAM_STATE.is_applied
    for group in optimizer.param_groups if is_adam else ():
        optimizer._init_group(group, [], [], [], [], [], [])  # type: ignore[attr-defined]


class Counter(torch.Tensor):
    """Stands in for a CPU tensor in which an optimizer counts, while its update is recorded."""

    number: Any

    def __new__(cls, number: float | torch.SymFloat) -> "Counter":
        counter = torch.zeros((), device="cpu").as_subclass(cls)
        counter.number = number
        return counter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.item:
            return args[0].number
        if func == torch.Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return True
        if func is torch._foreach_add_ and type(args[1]) is torch.Tensor and kwargs == {"alpha": 1.0}:
            for counter in args[0]:
                counter.number += args[1].item()
            return args[0]
        if func is torch._foreach_mul_ and type(args[1]) is list:
            for counter, factor in zip(*args, strict=True):
                counter.number *= factor
            return args[0]
        raise NotImplementedError(f"it calls {func.__name__} on a counter")


def set_counters(counters: list[torch.Tensor], numbers: Sequence[float]) -> None:
    if counters:
        made = {number: torch.tensor(number, dtype=torch.float64, device="cpu") for number in set(numbers)}
        torch._foreach_copy_(counters, list(map(made.__getitem__, numbers)))


def count_step(counters: list[torch.Tensor]) -> None:
    """Adds 1 to counters on the CPU. A bare number would be made into a tensor for each."""
    torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
