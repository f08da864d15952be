"""Errors that only the device can see."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .padded import Extent, Integer, Padded
from .rule import Array, Length, rule


class Check(NamedTuple):
    holds: jax.Array
    kind: type[Exception]
    message: str


_checks: contextvars.ContextVar[list[Check]] = contextvars.ContextVar("checks")


@contextlib.contextmanager
def collecting() -> Iterator[list[Check]]:
    token = _checks.set([])
    try:
        yield _checks.get()
    finally:
        _checks.reset(token)


def ensure(holds: jax.Array | bool, kind: type[Exception], message: str, over: Extent | None = None) -> None:
    """Fails the operator unless `holds` is true everywhere, or at each real element of `over`."""
    if over is not None:
        holds = over.where_real(jnp.asarray(holds), True)
    if holds is not True:
        _checks.get().append(Check(jnp.all(holds), kind, message))


def in_range(index: Padded, size: Integer, kind: type[Exception], message: str, wrap: bool = False) -> jax.Array:
    """Checks an index against a size, and with `wrap` counts a negative one from the end. Its padding stays garbage."""
    array = index.array.astype(jnp.promote_types(index.dtype, jnp.int32))
    if index.is_within(size):
        return array
    array = jnp.where(array < 0, array + size, array) if wrap else array
    ensure((array >= 0) & (array < size), kind, message, over=index)
    return array


@rule(weight=0)
def require(condition: Length, kind: type[Exception]) -> None:
    """A check on sizes. Its message holds numbers, so it stays out of the key, in the fragment's label."""
    ensure(condition != 0, kind, "")


@rule(weight=0)
def count(x: Array, bound: Length | None) -> None:
    """Gives the next symbol its value. The lowering does that itself, since it changes what later sizes mean."""
