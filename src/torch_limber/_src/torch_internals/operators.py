"""Operator schemas, and the kernels and decompositions that PyTorch has for them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch._decomp
import torch._dispatch.python
import torch._refs
import torch.utils._python_dispatch

#: One overload of an operator, and all overloads of one name.
Op: TypeAlias = torch._ops.OpOverload
Packet: TypeAlias = torch._ops.OpOverloadPacket
#: Takes an operator's arguments. Only its schema knows their types.
Kernel: TypeAlias = Callable[..., Any]

_Key = torch._C.DispatchKey

python_dispatcher = torch._dispatch.python.enable_python_dispatcher
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    is_keyword: bool
    is_written: bool


@functools.cache
def parameters(op: Op) -> tuple[Parameter, ...]:
    def default(argument: torch._C.Argument, value: int) -> int | torch.dtype | torch.memory_format:
        enums: dict[str, Mapping[int, torch.dtype | torch.memory_format]] = {
            "ScalarType": _DTYPE_CODES,
            "MemoryFormat": _FORMAT_CODES,
        }
        return next((codes[value] for name, codes in enums.items() if name in str(argument.real_type)), value)

    return tuple(
        Parameter(
            a.name,
            str(a.type),
            None if a.default_value is None else default(a, a.default_value),
            a.kwarg_only,
            a.alias_info is not None and a.alias_info.is_write,
        )
        for a in op._schema.arguments
    )


_DTYPE_CODES = {3: torch.int32, 4: torch.int64, 6: torch.float32}
_FORMAT_CODES = {0: torch.contiguous_format, 1: torch.preserve_format}


def argument_names(op: Op) -> list[str]:
    return [parameter.name for parameter in parameters(op)]


def return_types(op: Op) -> list[str]:
    return [str(result.type) for result in op._schema.returns]


def base_name(op: Op) -> str:
    return op._schema.name.split("::")[1]


def is_mutable(op: Op) -> bool:
    return op._schema.is_mutable


def overloads(op: Op | Packet) -> list[Op]:
    """The overloads that can reach a device, of a packet or of just one overload."""
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    return [found for name in op.overloads() if torch._C._dispatch_has_kernel((found := getattr(op, name)).name())]


def tensor_methods() -> dict[str, bool]:
    """The public methods that stand for operators which return tensors and no view, and whether each is a composite."""
    found = {}
    for name in dir(torch.Tensor):
        schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if not name.startswith("_") else ()
        aliases = [result.alias_info for schema in schemas for result in schema.returns if "Tensor" in str(result.type)]
        if (
            aliases
            and all(alias is None or alias.is_write for alias in aliases)
            and callable(getattr(torch.Tensor, name))
        ):
            found[name] = any(map(implicit_kernel, overloads(getattr(torch.ops.aten, name))))
    return found


def functional_overloads(op: Op | Packet) -> list[Op]:
    """Of a packet, the overloads that write to no argument and that PyTorch does not break up itself."""
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    return [found for found in overloads(op) if not is_mutable(found) and not implicit_kernel(found)]


def _kernel(op: Op, key: torch._C.DispatchKey) -> Kernel | None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if has_kernel else None


def implicit_kernel(op: Op) -> Kernel | None:
    """The C++ kernel that autograd normally runs in place of `op`, so that a device sees only its parts."""
    return _kernel(op, _Key.CompositeImplicitAutograd) if torch._C._dispatch_has_kernel(op.name()) else None


def flattened(items: Iterable[Any]) -> list[Any]:
    """An operator's arguments or results, with each list's items in its place. A pytree takes ten times as long."""
    return [leaf for item in items for leaf in (flattened(item) if isinstance(item, list | tuple) else (item,))]


def has_own_cpu_kernel(op: Op) -> bool:
    """Whether the CPU has a kernel of its own in place of an implicit one."""
    return bool(implicit_kernel(op) and _kernel(op, _Key.CPU))


def explicit_kernel(op: Op) -> Kernel | None:
    """The C++ kernel that serves every device by calling other operators."""
    if op.namespace != "aten" and (own := _kernel(op, _Key.PrivateUse1)):  # a library's own, as FSDP's are
        return own
    # Beside a CPU kernel, the second kind only allocates the results and calls the `out=` overload.
    second = None if _kernel(op, _Key.CPU) else _kernel(op, _Key.CompositeExplicitAutogradNonFunctional)
    return _kernel(op, _Key.CompositeExplicitAutograd) or second


def decomposition(op: Op) -> Kernel | None:
    return torch._decomp.decomposition_table.get(op)


def call_on_cpu(op: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a kernel as it is, whatever modes the caller has turned on."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), without_dispatch_modes():
        tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        if tensor is not None and isinstance(op, torch._ops.OpOverload) and _refuses_numbers(op):
            args = [_wrapped(arg, tensor) if "Tensor" in p.type else arg for p, arg in zip(parameters(op), args)]
        return op(*args, **kwargs)


def _refuses_numbers(op: Op) -> bool:
    return not torch._C._should_allow_numbers_as_tensors(base_name(op).removesuffix("_"))


def _wrapped(argument: torch.Tensor | complex | None, beside: torch.Tensor) -> torch.Tensor | None:
    """C++ may pass any operator a number for a tensor, but Python may pass one to few."""
    if not isinstance(argument, int | float | complex):
        return argument
    exact = torch.tensor(argument, dtype=torch.float64 if isinstance(argument, float) else None, device="cpu")
    return exact.to(beside.device, torch.result_type(beside, argument))


def is_random(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def may_write(op: Op, parameter: Parameter) -> bool:
    """Whether a kernel may write to an argument. The schemas of the batch norms do not own up to it."""
    return parameter.is_written or ("norm" in base_name(op) and parameter.name in ("running_mean", "running_var"))
