"""Applications of rules, with their sizes and scalars left out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import torch


class Variable(NamedTuple):
    """A number that is given later.

    In a pattern it is one of the fragment's own "number"s, a "late" scalar that comes with each call, or one of the
    fragment's "symbol"s, which the device finds. In a plan it is a program's "argument", or a symbol of the graph.
    """

    kind: Literal["number", "late", "symbol", "argument"]
    place: int

    def __repr__(self) -> str:
        return f"{self.kind}{self.place}"


class Formula(NamedTuple):
    """An operation from `sizes.intervals`, or with `is_real` one from `sizes.reals`."""

    op: str
    args: tuple[Term, ...] = ()
    is_real: bool = False

    def __repr__(self) -> str:
        return f"{'real_' * self.is_real}{self.op}({', '.join(map(repr, self.args))})"


#: A plain int stands for itself: a size of 1, or one that a rule needs exactly. Only a plan puts in a float.
Term: TypeAlias = int | float | Variable | Formula
#: The size 0, whose capacity is 1.
EMPTY = Formula("empty")


class Spec(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[Term, ...]

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.sizes)}"


class Operand(NamedTuple):
    """The value at a place in the pattern, taken to have these sizes."""

    place: int
    sizes: tuple[Term, ...]

    def __repr__(self) -> str:
        return f"%{self.place}{list(self.sizes)}"


class Computed(NamedTuple):
    """A number that a rule is handed, as a constant or as a traced scalar."""

    term: Term

    def __repr__(self) -> str:
        return f"<{self.term}>"


class Constant(NamedTuple):
    value: Any
    #: Tells apart what Python holds equal: 1, 1.0 and True, or 0.0 and -0.0.
    text: str

    def __repr__(self) -> str:
        return self.text


Argument: TypeAlias = "Operand | Computed | Constant | tuple[Argument, ...]"


class Node(NamedTuple):
    """One application of a rule. Its results take the next free places."""

    rule: str
    arguments: tuple[tuple[str, Argument], ...]
    results: tuple[Spec, ...]

    def __repr__(self) -> str:
        return f"{list(self.results)} = {self.rule}({', '.join(f'{name}={a}' for name, a in self.arguments)})"

    @property
    def operands(self) -> list[Operand]:
        return list(_operands(argument for _, argument in self.arguments))


def _operands(arguments: Iterable[Argument]) -> Iterator[Operand]:
    for argument in arguments:
        if isinstance(argument, Operand):
            yield argument
        elif not isinstance(argument, Computed | Constant):
            yield from _operands(argument)
