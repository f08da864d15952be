"""PyTorch's storage objects, and its way of saving and loading them."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._utils
import torch.serialization

from . import patches, patching
from .hooks import unseen_by_dynamo

#: The storage object that C++ keeps for a tensor. It stays the same Python object, attributes and all.
native_storage = torch._C.TensorBase.untyped_storage
#: Where a file says that a storage was. PyTorch decodes these bytes, and so takes them for the CPU.
_LOCATION = b"cpu"


def attach(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Makes C++ see an empty wrapper tensor as an alias of a storage that has no memory behind it."""
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.set_.source_Storage_storage_offset(tensor, storage, 0, [0], [1])


def serve(name: str, allocate: Callable[[int | Sequence[int]], torch.UntypedStorage]) -> None:
    """Lets PyTorch's storage classes work with those of the device `name`, which derive from `ThroughHost`."""

    def new(native: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        """C++ has no allocator for the device, and would crash. Libraries make a CPU storage by `type(storage)`."""
        if (place := kwargs.get("device")) is not None and torch.device(place).type == name:
            return allocate(*args or [0])
        return native(torch.UntypedStorage if issubclass(cls, ThroughHost) else cls, *args, **kwargs)

    def copy(native: Callable[..., Any], target: torch.UntypedStorage, source: Any, *args: Any, **kwargs: Any) -> Any:
        return native(target, source.cpu() if source.device.type == name else source, *args, **kwargs)

    def typed(native: Callable[..., Any], like: torch.TypedStorage, storage: torch.UntypedStorage) -> Any:
        if isinstance(storage, ThroughHost):
            return torch.TypedStorage(wrap_storage=storage, dtype=like.dtype, _internal=True)
        return native(like, storage)

    changes: dict[str, Callable[..., Any]] = {"__new__": new, "copy_": copy, "_new_wrapped_storage": typed}
    patching.apply(patches.STORAGES, **{target: patching.around(change) for target, change in changes.items()})


def hide_memory(wrapper: type[torch.Tensor]) -> None:
    """Keeps C++ from answering about the memory of a `wrapper`, which has none. The class's own methods answer."""

    def unbound(native: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
        own = getattr(wrapper, native.__name__)
        return unseen_by_dynamo(functools.wraps(native)(lambda x: own(x) if wrapper in type(x).__mro__ else native(x)))

    def export(native: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        return data.__dlpack__() if isinstance(data, wrapper) else native(data, *args, **kwargs)

    has_data = patching.around(lambda native, x: isinstance(x, wrapper) or native(x))
    patching.apply(
        patches.MEMORY,
        **dict.fromkeys(("data_ptr", "const_data_ptr", "untyped_storage"), unbound),
        **dict.fromkeys(("to_dlpack", "_to_dlpack", "_to_dlpack_versioned"), patching.around(export)),
        _has_storage_data=has_data,
    )


def around_saving(save: Callable[..., None], save_distributed: Callable[..., Any]) -> None:
    """Each is called in place of PyTorch's function, and is given that first."""
    patching.apply(patches.SAVING, save=patching.around(save))
    patching.apply(patches.DISTRIBUTED_SAVING, _save_state_dict=patching.around(save_distributed))


def save_as_host_data(name: str, on_signs: Callable[[torch.Tensor], None]) -> None:
    """Files with this device's storages in them load onto it in this process, and onto the CPU in any that lacks it."""
    tagger: Any = lambda storage: _LOCATION if storage.device.type == name else None  # noqa: E731
    torch.serialization.register_package(19, tagger, lambda *_: None)

    def set_signs(set_metadata: Callable[..., None], tensor: torch.Tensor, metadata: dict[str, bool]) -> None:
        set_metadata(tensor, metadata)
        on_signs(tensor)

    def locate(usual: Callable[[Any], Any], device: Any) -> Any:
        """A tensor subclass takes `map_location` for its device as it stands, and would then lack the index."""
        return torch.device(name, 0) if str(found := usual(device)) == name else found

    changes: dict[str, Callable[..., Any]] = {
        "_maybe_decode_ascii": lambda decode, text: f"{name}:0" if text == _LOCATION else decode(text),
        "_get_restore_location": locate,
        "set_tensor_metadata": set_signs,
    }
    patching.apply(patches.LOADING, **{target: patching.around(change) for target, change in changes.items()})


def reduced(tensor: torch.Tensor, kind: type, state: dict[str, Any]) -> tuple[Any, ...]:
    """What pickle would be told about a CPU tensor of class `kind`, with this tensor's storage and `state`."""
    hooks: dict[int, Callable[[torch.Tensor], torch.Tensor | None]] = collections.OrderedDict()
    if issubclass(kind, torch.nn.Parameter):
        rebuild: Any = torch._utils._rebuild_parameter_with_state if state else torch._utils._rebuild_parameter
        return rebuild, (tensor.data, tensor.requires_grad, hooks, *[state] * bool(state))
    torch.utils.hooks.warn_if_has_hooks(tensor)
    is_new = tensor.dtype in torch.storage._new_dtypes()
    dtype, metadata = torch.uint8 if is_new else tensor.dtype, torch._utils.get_tensor_metadata(tensor)
    storage = torch.TypedStorage(wrap_storage=tensor.untyped_storage(), dtype=dtype, _internal=True)
    layout = int(tensor.storage_offset()), tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))
    rebuild = torch._utils._rebuild_tensor_v3 if is_new else torch._utils._rebuild_tensor_v2
    arguments = storage, *layout, tensor.requires_grad, hooks, *[tensor.dtype] * is_new, *[metadata] * bool(metadata)
    if state or kind is not torch.Tensor:
        return torch._tensor._rebuild_from_type_v2, (rebuild, kind, arguments, state)
    return rebuild, arguments


class ThroughHost:
    """The private half of a storage's methods, for a class that has `cpu` and `copy_`."""

    def _write_file(self: Any, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self: Any, *args: Any) -> Any:
        return self.copy_(torch.UntypedStorage(self.nbytes(), device="cpu")._set_from_file(*args))

    def _byteswap(self: Any, width: int) -> None:
        host = self.cpu()
        host._byteswap(width)
        self.copy_(host)
