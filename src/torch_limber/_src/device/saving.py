"""`torch.save` and `torch.load`. A file holds what CPU tensors would have written.

A late error must not fall in the middle of a save, which has by then emptied the file. So it is raised beforehand.
"""

import contextlib
import io
import os
import pickle
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..graph import form_of
from ..record.naming import NAME
from ..record.storages import DeviceStorage
from ..record.tensor import LimberTensor, final_form
from ..runtime import pending
from ..torch_internals import storages, tensors

_REASON = "a file was to be written"


def _take_signs(tensor: torch.Tensor) -> None:
    if isinstance(tensor, LimberTensor):
        tensor._form = form_of(tensor.dtype, tensor._form.layout, tensor.is_conj(), tensor.is_neg())


def _require_value(item: object) -> bool | None:
    """Raises if a tensor or a storage is lost to an error. To pickle, True means that it need not look inside."""
    if isinstance(item, LimberTensor):
        final_form(item, _REASON)
    elif isinstance(item, DeviceStorage):
        pending.finished(item._storage, _REASON)
    elif isinstance(item, torch.Tensor):
        for inner in tensors.wrapped_by(item):
            _require_value(inner)
    return isinstance(item, torch.Tensor | torch.UntypedStorage | torch.TypedStorage) or None


def _raise_errors(contents: object, pickling: ModuleType = pickle) -> None:
    """Raises this thread's pending error, or that of a tensor in `contents`. Only pickle can find all of those."""
    if work := pending.existing():
        work.cut(_REASON)
    if pending.is_in_use():
        finder = type("Finder", (pickling.Pickler,), {"persistent_id": staticmethod(_require_value)})
        finder(SimpleNamespace(write=lambda _: None), protocol=pickle.HIGHEST_PROTOCOL).dump(contents)


def _save(
    save: Callable[..., None], obj: object, f: Any, pickle_module: ModuleType = pickle, *args: Any, **kwargs: Any
) -> None:
    try:
        if not isinstance(f, io.BytesIO):  # which is how pickle itself saves each storage
            _raise_errors(obj, pickle_module)
    except Exception:
        if not isinstance(f, str | os.PathLike):  # the caller has emptied it: it gets the values from before the error
            with contextlib.suppress(Exception):
                save(obj, f, pickle_module, *args, **kwargs)
        raise
    save(obj, f, pickle_module, *args, **kwargs)


def _save_distributed(save: Callable[..., Any], state_dict: object, *args: Any, **kwargs: Any) -> Any:
    _raise_errors([leaf for leaf in tensors.tree_leaves(state_dict) if isinstance(leaf, torch.Tensor)])
    return save(state_dict, *args, **kwargs)


storages.save_as_host_data(NAME, _take_signs)
storages.around_saving(_save, _save_distributed)
