"""The `_foreach_*` operators: one trip through PyTorch's dispatcher, and one call on the tape, for a whole list."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from ..record.dispatch import Args, Handler, Kwargs, handlers, run
from ..record.recorder import Recorder
from ..record.tensor import LimberTensor
from ..replay.rows import record_rows
from ..torch_internals import operators
from ..torch_internals.operators import Op
from .copying import copy_on_device

aten = torch.ops.aten
_PREFIX = "_foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def handler(op: Op) -> Handler | None:
    name = operators.base_name(op)
    parameters = operators.parameters(op)
    if not name.startswith(_PREFIX) or any(p.is_written and p.is_keyword for p in parameters):
        return None
    name = name.removeprefix(_PREFIX)
    stem = name.removesuffix("_")
    # The `scalars` of `addcmul` and `addcdiv` may come as one tensor on the CPU.
    wanted = ["number" if p.name == "scalars" else _item_type(p) for p in parameters if not p.is_keyword]
    single = _single(_RENAMED.get(stem, stem) + name[len(stem) :], wanted)
    if single is None:
        return None
    positional = 2 if name == "norm" else sum(not p.is_keyword for p in operators.parameters(single))
    # An argument such as `value` may be positional here and a keyword there.
    keywords = [{"scalars": "value"}.get(p.name, p.name) for p in parameters[positional:] if not p.is_keyword]
    is_in_place = operators.is_mutable(op)
    has_packed_scalars = (parameters[-1].name, parameters[-1].type) == ("scalars", "Tensor")

    def one(args: Args, kwargs: Kwargs) -> torch.Tensor:
        if not isinstance(args[0], LimberTensor):  # a list may mix devices, so PyTorch finds this one's
            return operators.call_on_cpu(single, args, kwargs)
        return run(handlers.of(single), args, kwargs)

    def every(args: Args, kwargs: Kwargs) -> Sequence[torch.Tensor]:
        recorder = copy_on_device if name == "copy_" else getattr(handlers.of(single), "__self__", None)
        lists = [arg for arg in args if isinstance(arg, list | tuple)]
        if isinstance(recorder, Recorder) and all(map(are_ours, lists if name == "copy_" else lists[:1])):
            results = record_rows(recorder, args, kwargs, args[0] if is_in_place else ())
            if results is not None:
                return results
        columns = (arg if isinstance(arg, list | tuple) else itertools.repeat(arg) for arg in (*args, *kwargs.values()))
        return [one(row[: len(args)], dict(zip(kwargs, row[len(args) :]))) for row in zip(*columns)]

    def each(args: Args, kwargs: Kwargs) -> Sequence[torch.Tensor] | None:
        if has_packed_scalars:
            args = (*args[:-1], _unpacked(args[-1]))
        lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        if len(lengths) > 1 or 0 in lengths:
            raise RuntimeError(f"{op} needs lists of one length, which is not 0, but got lengths {sorted(lengths)}")
        args, kwargs = args[:positional], dict(zip(keywords, args[positional:])) | kwargs
        if is_in_place:
            every(args, kwargs)
            torch.autograd.graph.increment_version(args[0])
            return None
        return every(args, kwargs)

    return each


def are_ours(tensors: Iterable[torch.Tensor | None]) -> bool:
    return all(issubclass(kind, LimberTensor) for kind in set(map(type, tensors)))


def _unpacked(scalars: torch.Tensor) -> list[float]:
    if not scalars.is_cpu or scalars.dim() != 1:
        raise RuntimeError(f"Expected scalars to be a vector on the CPU, got {scalars.dim()} dims on {scalars.device}")
    return scalars.tolist()


def _item_type(parameter: operators.Parameter) -> str:
    return parameter.type.removeprefix("List[").removesuffix("]")


def _single(name: str, wanted: list[str]) -> Op | None:
    """The overload for one element of each list. A Python number may stand where it takes a tensor."""
    if name == "linalg_vector_norm":
        return aten.linalg_vector_norm.default
    for candidate in operators.overloads(getattr(aten, name)) if hasattr(aten, name) else ():
        theirs = operators.parameters(candidate)
        types = [p.type for p in theirs]
        has_defaults = all(p.is_keyword or p.default is not None for p in theirs[len(wanted) :])
        if types[: len(wanted)] == wanted and has_defaults and not any(p.is_written and p.is_keyword for p in theirs):
            return candidate
    return None
