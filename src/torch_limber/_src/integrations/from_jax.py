"""`from_jax`: a JAX function as a differentiable operator."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from jax.tree_util import PyTreeDef

from ..layout.shapes import wrap_dim
from ..record.recorder import apply
from ..torch_internals import tensors
from ..xla.rules import jax_functions
from ..xla.rules.jax_functions import JaxFunction, Padding

_WIDE = (torch.int64, torch.uint64, torch.float64, torch.complex128)


def _described(user: JaxFunction, operands: Sequence[torch.Tensor]) -> tuple[list[jax_functions.Result], PyTreeDef]:
    return jax_functions.described(user, jax_functions.signature(user, operands, [x.shape for x in operands]))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class FromJax(torch.autograd.Function):
    """Its derivatives and its batched form are of the same kind, so they compose to any depth."""

    @staticmethod
    def forward(user: JaxFunction, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with tensors.without_torch_function():
            return apply(jax_functions.primitive(len(operands)), user, *operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.user, *operands = inputs
        ctx.results = _described(ctx.user, operands)[0]
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for result in output if not _is_inexact(result.dtype)))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        moving = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed)
        chosen = tuple((i, ctx.results[i].axes) for i, grad in enumerate(grads) if grad is not None)
        pullback = jax_functions.pullback(ctx.user, moving, chosen)
        found = dict(zip(moving, FromJax.apply(pullback, *ctx.saved_tensors, *(grads[i] for i, _ in chosen))))
        return None, *map(found.get, range(len(ctx.user.paddings)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        moving = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        chosen = tuple(i for i, result in enumerate(ctx.results) if _is_inexact(result.dtype))
        pushforward = jax_functions.pushforward(ctx.user, moving, chosen)
        found = dict(zip(chosen, FromJax.apply(pushforward, *ctx.saved_tensors, *(tangents[i] for i in moving))))
        return tuple(map(found.get, range(len(ctx.results))))

    @staticmethod
    def vmap(
        _: Any, dims: Sequence[int | None], user: JaxFunction, *operands: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], int]:
        moved = (x if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, dims[1:]))
        return FromJax.apply(jax_functions.batched(user, tuple(dim is not None for dim in dims[1:])), *moved), 0


def from_jax(
    function: Callable[..., Any] | None = None, *, padded: Mapping[str, int | Sequence[int]] | None = None
) -> Any:
    """Turns a JAX function into a differentiable operator on limber tensors, which runs inside the same program.

    Tensor arguments, also inside lists and dicts, arrive as arrays. All others are constants, and must be hashable.

    The function sees exact sizes: one that depends on data is read, and each new one is a compile. `padded` lifts that
    for the axes that it names, as in `padded={"x": 0, "mask": 0}`. They may then have any length at or above the size.
    The function must treat each slice along them on its own, and each of its results must have them.
    """
    if function is None:
        return functools.partial(from_jax, padded=padded)
    parameters, name = inspect.signature(function), getattr(function, "__name__", repr(function))
    free = {key: (axes,) if isinstance(axes, int) else tuple(axes) for key, axes in (padded or {}).items()}
    if unknown := free.keys() - parameters.parameters.keys():
        raise ValueError(f"padded names {sorted(unknown)}, which {name} has no parameter for")
    if len(set(map(len, free.values()))) > 1:
        raise ValueError("padded must name the same number of axes for each parameter: the n-th ones share a length")

    @functools.lru_cache(maxsize=256)
    def user_for(
        structure: tensors.TreeSpec,
        constants: tuple[tuple[Hashable, str] | None, ...],
        paddings: tuple[Padding, ...],
        is_wide: bool,
    ) -> JaxFunction:
        def flat(*arrays: Any) -> Any:
            remaining = iter(arrays)
            leaves = [next(remaining) if constant is None else constant[0] for constant in constants]
            bound = inspect.BoundArguments(parameters, structure.unflatten(leaves))
            return function(*bound.args, **bound.kwargs)

        return JaxFunction(name, flat, paddings, is_wide)

    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        given = dict(parameters.bind(*args, **kwargs).arguments)
        leaves, structure = tensors.tree_flatten(given)
        owners = [key for key, argument in given.items() for _ in tensors.tree_leaves(argument)]
        operands = [(leaf, key) for leaf, key in zip(leaves, owners) if isinstance(leaf, torch.Tensor)]
        # The text tells apart what Python holds equal: 1, 1.0 and True, or 0.0 and -0.0.
        constants = tuple(None if isinstance(leaf, torch.Tensor) else (leaf, repr(leaf)) for leaf in leaves)
        paddings = tuple(Padding(_axes(x, free.get(key, ()))) for x, key in operands)
        inputs = [x for x, _ in operands]
        user = user_for(structure, constants, paddings, any(x.dtype in _WIDE for x in inputs))
        results, tree = _described(user, inputs)
        if any(padding.axes for padding in paddings) and not all(result.axes for result in results):
            raise ValueError(f"a result of {name} lacks the padded axes, so padding would reach it: leave out `padded`")
        return tree.unflatten(FromJax.apply(user, *inputs))

    return operator


def _axes(x: torch.Tensor, axes: Sequence[int]) -> tuple[int, ...]:
    wrapped = tuple(wrap_dim(axis, x.dim()) for axis in axes)
    if len(set(wrapped)) < len(wrapped) or len(wrapped) > x.dim():
        raise ValueError(f"padded names the axes {list(axes)} of a tensor that has {x.dim()}")
    return wrapped
