"""How an operator gets its lowering: the `rule` decorator, and the annotations that it reads.

A parameter's annotation says what the rule is handed, and what stays in a graph's key:

    Padded          a tensor: its array, and its sizes
    Array           a tensor's bare array; or, where PyTorch accepts a number for a tensor, a scalar
    Scalar          a number that does not shape the result: a Python number, or a traced scalar once it has varied
    Length(s)       the same for ints that may shape the result, such as a size, a start or a padding
    Axis, Axes      dimensions of the first tensor, counted from the front. For Axes, None and [] become all of them.
                    In a rule that has an Axis, a 0-dim tensor arrives with one axis.
    anything else   a constant, which stays in the key, unless the `constants` hook makes a `Number` of it

The hooks and the CPU's miniature see just one Scalar of each sign and magnitude, and every value of any other number.

`X | None` and `Sequence[X]` work as well. A keyword parameter `out` receives the result's `Extent`, and `outs` those
of all results. What a rule returns is converted to the result's dtype and refitted to its capacities.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypedDict, Unpack

import jax
import torch
from jax.typing import ArrayLike

from ..graph import Form, Number
from ..graph.block import CHECKED_RULES
from ..torch_internals import operators
from ..torch_internals.operators import Op, Packet
from ..torch_internals.settings import Family
from .padded import Integer, Padded

aten = torch.ops.aten


class Kind(enum.Enum):
    PADDED = enum.auto()
    ARRAY = enum.auto()
    SCALAR = enum.auto()
    LENGTH = enum.auto()
    AXIS = enum.auto()
    AXES = enum.auto()
    CONSTANT = enum.auto()


Array: TypeAlias = Annotated[jax.Array, Kind.ARRAY]
Scalar: TypeAlias = Annotated[float | jax.Array, Kind.SCALAR]
Length: TypeAlias = Annotated[Integer, Kind.LENGTH]
Lengths: TypeAlias = Annotated[tuple[Integer, ...], Kind.LENGTH]
Axis: TypeAlias = Annotated[int, Kind.AXIS]
Axes: TypeAlias = Annotated[tuple[int, ...], Kind.AXES]
Result: TypeAlias = ArrayLike | Padded
Results: TypeAlias = Result | Sequence[Result] | None
Lower: TypeAlias = Callable[..., Results]

_FROM_THE_PLAN = {"out", "outs"}
#: Arguments that a rule may leave out, because they act only through the result's form.
_FORM_ONLY = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "half_to_float"}


SizesHook: TypeAlias = Callable[..., Sequence[Any]]
FormsHook: TypeAlias = Callable[..., Form | Sequence[Form | None]]
ConstantsHook: TypeAlias = Callable[..., Mapping[str, Any]]
ExactHook: TypeAlias = Callable[..., Mapping[str, Collection[int]]]


class Hooks(TypedDict, total=False):
    """The fields of `Rule` that a decorator passes on."""

    sizes: SizesHook
    forms: FormsHook
    check: Callable[..., None]
    memory_format: Callable[..., torch.memory_format]
    constants: ConstantsHook
    exact: ExactHook | bool
    precision: Family
    weight: int
    sample: int
    only_moves: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A lowering, and what the recorder needs to know about it.

    The hooks run when an operator is recorded. Each names the parameters that it wants, and gets a `Form` for a tensor.
    With neither `sizes` nor `forms`, the results' forms come from PyTorch's meta function.
    """

    name: str
    lower: Lower
    kinds: Mapping[str, Kind]
    #: Gives the result's sizes, or a list for several results, and checks that the inputs' sizes agree. The dtype, the
    #: order of the strides and all other errors are then those of the CPU's own kernel, called in miniature.
    sizes: SizesHook | None = None
    #: Gives the result's `Form`, or a list for several results, and checks everything.
    forms: FormsHook | None = None
    #: Refuses what the meta function would wrongly accept.
    check: Callable[..., None] | None = None
    #: Corrects the meta function's strides: a memory format for every result whose rank allows it.
    memory_format: Callable[..., torch.memory_format] | None = None
    #: Gives further constant arguments. It may ask for `results`, their forms.
    constants: ConstantsHook | None = None
    #: The axes that cannot be padded, by parameter; True for all axes of all inputs and results. Their sizes go into
    #: the key, and are read if only the device knows them.
    exact: ExactHook | bool = False
    #: Which of PyTorch's switches its products follow, as it stands when a call is recorded. With none they are exact.
    precision: Family | None = None
    #: The cost of touching one element, where an elementwise rule's is 1. It steers the choice of capacities.
    weight: int = 1
    #: What the miniature's tensors are filled with.
    sample: int = 0
    #: Whether its one result holds nothing but zeros and elements of its operands, whose bits it must then keep.
    only_moves: bool = False
    #: For the parameters that an overload does not have.
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def wants(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.lower).parameters) & _FROM_THE_PLAN


#: How the name of a rule for a user's own function begins.
USERS = "from_jax/"
RULES: dict[str, Rule] = {}
#: For each overload: its rule, and the rule's name for each argument in its schema.
BINDINGS: dict[Op, tuple[Rule, tuple[str, ...]]] = {}


def is_built_in(name: str) -> bool:
    """Whether a rule comes with limber. Of a user's own function nothing can be assumed, not even that it stays."""
    return not name.startswith(USERS)


def kinds_of(function: Lower, default: Kind = Kind.CONSTANT) -> dict[str, Kind]:
    def kind(annotation: Any) -> Kind | None:
        if isinstance(annotation, Kind):
            return annotation
        if annotation is Padded:
            return Kind.PADDED
        return next(filter(None, map(kind, typing.get_args(annotation))), None)

    hints = typing.get_type_hints(function, include_extras=True)
    names = [name for name in inspect.signature(function).parameters if name not in _FROM_THE_PLAN]
    return {name: (kind(hints[name]) or Kind.CONSTANT) if name in hints else default for name in names}


def register(new: Rule, written: Lower, ops: Collection[Op | Packet], unused: Collection[str] = ()) -> Rule:
    """Binds a schema's arguments to the parameters of the function as `written`: by name, or else by position."""
    for name, parameter in inspect.signature(written).parameters.items():
        if name in new.kinds:
            new.defaults[name] = None if parameter.default is parameter.empty else parameter.default
    assert new.name not in RULES, f"two rules are named {new.name}"
    RULES[new.name] = new
    if "ensure" in written.__code__.co_names:
        CHECKED_RULES.add(new.name)
    parameters = list(new.kinds)
    for overload in (overload for op in ops for overload in operators.functional_overloads(op)):
        names = operators.argument_names(overload)
        spare = iter([parameter for parameter in parameters if parameter not in names])
        bound = [name if name in (*parameters, *_FORM_ONLY, *unused) else next(spare, "") for name in names]
        assert all(bound), f"the rule {new.name} has no parameter for an argument of {overload}: {names}"
        assert overload not in BINDINGS, f"{overload} has two rules"
        BINDINGS[overload] = new, tuple(bound)
    return new


def out_of_key(name: str, *special: float) -> Callable[..., dict[str, Number]]:
    """A `constants` hook that lets a number vary, but for the `special` values, which have code of their own."""

    def constants(**arguments: Any) -> dict[str, Number]:
        value = arguments[name]
        return {name: Number(float(value))} if isinstance(value, int | float) and value not in special else {}

    return constants


def is_among(number: Scalar, *values: float) -> bool:
    """Whether a number is one of these in every run."""
    return isinstance(number, int | float) and number in values


def name_for(function: Lower, ops: Collection[Op | Packet]) -> str:
    return str(next(iter(ops))) if ops else function.__name__


def rule(*ops: Op | Packet, unused: Collection[str] = (), **hooks: Unpack[Hooks]) -> Callable[[Lower], Rule]:
    """Makes a function the lowering of `ops`: overloads, or packets for all of their functional overloads.

    Without `ops` it is a primitive that is recorded by name. `unused` names the schema's arguments that the
    lowering has no use for, and `hooks` are the fields of `Rule`.
    """
    return lambda lower: register(Rule(name_for(lower, ops), lower, kinds_of(lower), **hooks), lower, ops, unused)
