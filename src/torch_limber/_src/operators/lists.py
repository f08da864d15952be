"""The `_foreach_*` operators: one trip through PyTorch's dispatcher for a whole list of tensors."""

import itertools
from typing import Any

import torch

from ..record.dispatch import Args, Handler, Kwargs, handlers, run
from ..record.recorder import Recorder
from ..record.tensor import LimberTensor
from ..torch_internals import operators

aten = torch.ops.aten
_PREFIX = "_foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def handler(op: Any) -> Handler | None:
    name = operators.base_name(op)
    parameters = operators.parameters(op)
    if not name.startswith(_PREFIX) or any(p.is_written and p.is_keyword for p in parameters):
        return None
    name = name.removeprefix(_PREFIX)
    stem = name.removesuffix("_")
    single = _single(_RENAMED.get(stem, stem) + name[len(stem) :], [p for p in parameters if not p.is_keyword])
    if single is None:
        return None
    positional = 2 if name == "norm" else sum(not p.is_keyword for p in operators.parameters(single))
    # An argument such as `value` may be positional here and a keyword there.
    keywords = [{"scalars": "value"}.get(p.name, p.name) for p in parameters[positional:] if not p.is_keyword]

    is_in_place = operators.is_mutable(op)

    def one(args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(args[0], LimberTensor):  # a list may mix devices, so PyTorch finds this one's
            return operators.call_on_cpu(single, args, kwargs)
        return run(handlers.of(single), args, kwargs)

    def each(args: Args, kwargs: Kwargs) -> Any:
        lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        if len(lengths) > 1 or 0 in lengths:
            raise RuntimeError(f"{op} needs lists of one length, which is not 0, but got lengths {sorted(lengths)}")
        [length] = lengths
        columns = [arg if isinstance(arg, list | tuple) else [arg] * length for arg in (*args, *kwargs.values())]
        names, found = [*keywords[: max(len(args) - positional, 0)], *kwargs], handlers.of(single)
        results, count = None, len(columns) - len(names)
        if isinstance(found, Recorder) and {LimberTensor}.issuperset(map(type, columns[0])):
            results = found.each(columns, names)
        if results is None:
            results = [one(row[:count], dict(zip(names, row[count:]))) for row in zip(*columns)]
        if is_in_place:
            torch.autograd.graph.increment_version([*itertools.filterfalse(torch.Tensor.is_inference, args[0])])
            return None
        return results

    return each


def _single(name: str, parameters: list[operators.Parameter]) -> Any:
    """The overload for one element of each list. A Python number may stand where it takes a tensor."""
    wanted = [p.type.removeprefix("List[").removesuffix("]") for p in parameters]
    if name == "linalg_vector_norm":
        return aten.linalg_vector_norm.default
    for candidate in operators.overloads(getattr(aten, name)) if hasattr(aten, name) else ():
        theirs = operators.parameters(candidate)
        types = [p.type for p in theirs]
        has_defaults = all(p.is_keyword or p.default is not None for p in theirs[len(wanted) :])
        if types[: len(wanted)] == wanted and has_defaults and not any(p.is_written and p.is_keyword for p in theirs):
            return candidate
    return None
