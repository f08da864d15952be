"""A user's JAX function as a rule, and its derivatives and batched form as more of the same."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.tree_util import PyTreeDef

from ... import caches
from ...graph import Form, dense_form
from ...sizes import Size, require_equal
from ..dtypes import JAX_DTYPE
from ..padded import Extent, Padded
from ..rule import RULES, USERS, Kind, Rule

#: Each argument's dtype and exact sizes, with None for a free length.
Inputs: TypeAlias = tuple[tuple[torch.dtype, tuple[int | None, ...]], ...]

_TORCH_DTYPE = {theirs: ours for ours, theirs in JAX_DTYPE.items()}


class Padding(NamedTuple):
    """How one argument may be padded."""

    #: The axes that hold the function's first, second, ... free length. All others are exact.
    axes: tuple[int, ...] = ()
    #: A tangent or a cotangent is padded with zeros. Anything else is padded with copies of a real slice, at which
    #: the function's derivative is as finite as it is anywhere, so that those zeros stay zeros.
    is_linear: bool = False


class Result(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class JaxFunction:
    """A function from arrays to a tree of arrays."""

    name: str
    function: Callable[..., Any]
    paddings: tuple[Padding, ...]
    #: Whether JAX's 64-bit types are on, which also makes them the default for `jnp.zeros` and its kin.
    is_wide: bool

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        with jax.enable_x64(self.is_wide):
            return jax.tree.leaves(self.function(*arrays))


@caches.lru()
def described(user: JaxFunction, inputs: Inputs) -> tuple[list[Result], PyTreeDef]:
    """The results for inputs of some dtypes and exact sizes, and their tree. Two trials show where free lengths go."""

    def trial(lengths: Sequence[int]) -> tuple[list[jax.ShapeDtypeStruct], PyTreeDef]:
        shapes = (
            [lengths[padding.axes.index(axis)] if axis in padding.axes else size for axis, size in enumerate(sizes)]
            for padding, (_, sizes) in zip(user.paddings, inputs)
        )
        arrays = [jax.ShapeDtypeStruct(shape, JAX_DTYPE[dtype]) for shape, (dtype, _) in zip(shapes, inputs)]
        with jax.enable_x64(user.is_wide):
            return jax.tree.flatten(jax.eval_shape(user.function, *arrays))

    short = [128 * (2 * i + 1) for i in range(max((len(padding.axes) for padding in user.paddings), default=0))]
    found, tree = trial(short)
    results = []
    for one, other in zip(found, trial([2 * n for n in short])[0] if short else found, strict=True):
        pairs = list(zip(one.shape, other.shape))
        axes = tuple(pairs.index((n, 2 * n)) for n in short if (n, 2 * n) in pairs)
        if len(axes) not in (0, len(short)) or sum(a != b for a, b in pairs) != len(axes):
            raise ValueError(f"each result of {user.name} must have each padded axis just once, at its full length")
        if one.dtype not in _TORCH_DTYPE:
            raise TypeError(f"{user.name} returned {one.dtype}, which limber does not support")
        results.append(Result(_TORCH_DTYPE[one.dtype], one.shape, axes))
    return results, tree


def signature(user: JaxFunction, operands: Sequence[Form | torch.Tensor], shapes: Sequence[Sequence[Size]]) -> Inputs:
    """What `described` takes. This reads the exact sizes that only the device knows."""
    return tuple(
        (x.dtype, tuple(None if axis in padding.axes else int(size) for axis, size in enumerate(shape)))
        for padding, x, shape in zip(user.paddings, operands, shapes)
    )


def _forms(user: JaxFunction, **operands: Form) -> list[Form]:
    forms = [operands[f"x{i}"] for i in range(len(user.paddings))]
    lengths = [
        [form.sizes[axis] for axis in padding.axes] for padding, form in zip(user.paddings, forms) if padding.axes
    ]
    for others in lengths[1:]:
        for a, b in zip(lengths[0], others):
            require_equal(a, b, f"the padded axes of the arguments of {user.name} differ in size")
    return [
        dense_form(dtype, [lengths[0][axes.index(axis)] if axis in axes else n for axis, n in enumerate(shape)])
        for dtype, shape, axes in described(user, signature(user, forms, [form.sizes for form in forms]))[0]
    ]


def _exact(user: JaxFunction, **operands: Form) -> dict[str, list[int]]:
    return {
        f"x{i}": [axis for axis in range(operands[f"x{i}"].ndim) if axis not in padding.axes]
        for i, padding in enumerate(user.paddings)
    }


def _lower(*, user: JaxFunction, outs: Sequence[Extent], **operands: Padded) -> list[jax.Array]:
    pairs = [(padding, operands[f"x{i}"]) for i, padding in enumerate(user.paddings)]
    results = user(*(_harmless(x, padding) for padding, x in pairs))
    # A length of 0 has no real slice to copy, and a gradient that is summed over it must come out as zeros.
    counts = [x.count(padding.axes) for padding, x in pairs if any(map(x.is_padded, padding.axes))]
    return [jnp.where(counts[0] > 0, result, jnp.zeros_like(result)) for result in results] if counts else results


def _harmless(x: Padded, padding: Padding) -> jax.Array:
    if padding.is_linear:
        return x.filled(0, padding.axes)
    array = x.array
    for axis in filter(x.is_padded, padding.axes):
        array = jnp.where(x.mask(axis), array, lax.slice_in_dim(array, 0, 1, axis=axis))  # type: ignore[arg-type]
    return array


@functools.cache
def primitive(arity: int) -> Rule:
    """It is not among the built-in rules, so a graph that uses it is never taken from the disk by its key alone."""
    kinds = {"user": Kind.CONSTANT} | {f"x{i}": Kind.PADDED for i in range(arity)}
    name = f"{USERS}{arity}"
    return RULES.setdefault(name, Rule(name, _lower, kinds, forms=_forms, exact=_exact, precision="matmul"))


def _of(
    user: JaxFunction, arrays: Sequence[jax.Array], moving: Sequence[int], chosen: Sequence[int]
) -> Callable[..., list[jax.Array]]:
    """Some of a function's results, as a function of some of its arguments."""

    def function(*some: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, some))
        results = user(*(replaced.get(i, array) for i, array in enumerate(arrays)))
        return [results[i] for i in chosen]

    return function


@caches.lru()
def pullback(
    user: JaxFunction, moving: tuple[int, ...], chosen: tuple[tuple[int, tuple[int, ...]], ...]
) -> JaxFunction:
    """From the arguments and the cotangents of the `chosen` results, each with its free axes, to gradients."""
    arity = len(user.paddings)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        partial = _of(user, arrays[:arity], moving, [i for i, _ in chosen])
        # JAX's cotangent of a complex number is the conjugate of PyTorch's.
        back = jax.vjp(partial, *(arrays[i] for i in moving))[1]
        return list(map(jnp.conj, back(list(map(jnp.conj, arrays[arity:])))))

    paddings = (*user.paddings, *(Padding(axes, is_linear=True) for _, axes in chosen))
    return JaxFunction(f"the gradient of {user.name}", function, paddings, user.is_wide)


@caches.lru()
def pushforward(user: JaxFunction, moving: tuple[int, ...], chosen: tuple[int, ...]) -> JaxFunction:
    """From the arguments and the tangents of the `moving` ones to the tangents of the `chosen` results."""
    arity = len(user.paddings)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return jax.jvp(_of(user, arrays[:arity], moving, chosen), [arrays[i] for i in moving], list(arrays[arity:]))[1]

    paddings = (*user.paddings, *(Padding(user.paddings[i].axes, is_linear=True) for i in moving))
    return JaxFunction(f"the derivative of {user.name}", function, paddings, user.is_wide)


@caches.lru()
def batched(user: JaxFunction, has_batch: tuple[bool, ...]) -> JaxFunction:
    """With a further first axis on some arguments, and on all results."""
    paddings = (
        padding._replace(axes=tuple(axis + has for axis in padding.axes))
        for padding, has in zip(user.paddings, has_batch)
    )
    function = jax.vmap(user, in_axes=tuple(0 if has else None for has in has_batch))
    return JaxFunction(user.name, function, tuple(paddings), user.is_wide)
