"""Control flow in plain Python, for functions that Dynamo has not seen.

PyTorch's own kernels count on Dynamo to flatten what the functions return, and to put the result together again.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.utils._pytree import tree_leaves, tree_map

from .operators import Kernel


def layers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor, and then what each of `torch.func`'s wrappers around it holds."""
    is_wrapper = _functorch.is_functorch_wrapped_tensor(tensor)
    return [tensor, *(layers(_functorch.get_unwrapped(tensor)) if is_wrapper else ())]


def cond(pred: torch.Tensor | bool, if_true: Kernel, if_false: Kernel, operands: Sequence[object], **_: str) -> Any:
    if isinstance(pred, torch.Tensor) and any(map(_functorch.is_batchedtensor, layers(pred))):
        return tree_map(functools.partial(torch.where, pred.reshape(()) != 0), if_true(*operands), if_false(*operands))
    return if_true(*operands) if pred else if_false(*operands)


def while_loop(holds: Kernel, body: Kernel, carried: Sequence[object], given: Sequence[object], **_: str) -> Any:
    def goes_on() -> bool:
        answer = holds(*carried, *given)
        is_scalar = isinstance(answer, torch.Tensor) and answer.dtype == torch.bool and not answer.dim()
        if not (is_scalar or isinstance(answer, bool | torch.SymBool)):
            raise RuntimeError(f"cond_fn must return a boolean scalar tensor or a boolean, but got {answer!r}")
        return bool(answer)

    if not goes_on():
        copies = tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in carried)
        structure = inspect.getclosurevars(body).nonlocals.get("in_spec") if inspect.isfunction(body) else None
        return copies if structure is None else structure.unflatten(copies)[0]
    while True:
        result = body(*carried, *given)
        carried = _in_place_of(carried, result, "body_fn")
        if not goes_on():
            return result


def scan(step: Kernel, carried: Sequence[object], xs: Sequence[torch.Tensor], given: Sequence[object], **_: str) -> Any:
    if (structure := getattr(step, "keywords", {}).get("spec_init")) is None:  # PyTorch's own steps are flat
        return NotImplemented
    if not xs[0].shape[0]:
        output = step(*carried, *[x.new_zeros(x.shape[1:]) for x in xs], *given)[1]
        nothing = tree_map(lambda y: None if y is None else y.new_empty(0, *y.shape), output)
        return tree_map(torch.clone, structure.unflatten(carried)), nothing
    outputs = []
    for row in zip(*[x.unbind() for x in xs]):
        result, output = step(*carried, *row, *given)
        carried = _in_place_of(carried, result, "combine_fn")
        outputs.append(output)
    return result, tree_map(lambda *column: None if column[0] is None else torch.stack(column), *outputs)


def _in_place_of(carried: Sequence[object], result: object, function: str) -> list[object]:
    leaves = tree_leaves(result)
    before, after = (
        [(x.dtype, x.dim()) if isinstance(x, torch.Tensor) else int for x in xs] for xs in (carried, leaves)
    )
    if before != after:
        raise RuntimeError(f"{function} was given {before} to carry, as dtypes and ranks, but returned {after}")
    return leaves


KERNELS: dict[str, Callable[..., Any]] = {"cond": cond, "while_loop": while_loop, "scan": scan}
