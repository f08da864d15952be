"""Views that PyTorch's own C++ makes, with no call into Python.

A view touches no element, so the meta device's kernels can make one of any tensor. It has the right device, base,
version and history, and lacks only its class and the keys that send its operators to Python. PyTorch has no function
that sets those keys on a tensor that exists, so they are written to the field that holds them.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from . import patches, patching

_Key = torch._C.DispatchKey
_PYTHON = torch._C.DispatchKeySet(_Key.Python).add(_Key.PythonTLSSnapshot)
_BITS = _PYTHON.raw_repr()

patching.apply(patches.KEY_SET)
#: Indexed by a tensor's address in words, this is its set of keys.
_key_sets = ctypes.cast(patches.key_set_offset() or 0, ctypes.POINTER(ctypes.c_uint64))


def is_available() -> bool:
    return patches.KEY_SET.is_applied


def context() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context in which views are made so. Apart from that, the dispatcher is set there as it is now."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return functools.partial(torch._C._ForceDispatchKeyGuard, included.add(_Key.Meta), excluded | _PYTHON)


def adopt(view: Any, kind: type, form: object, storage: object) -> torch.Tensor:
    view.__class__, view._form, view._storage = kind, form, storage
    _key_sets[view._cdata >> 3] |= _BITS
    return view


def are_alike(native: torch.Tensor, usual: torch.Tensor) -> bool:
    def described(x: torch.Tensor) -> tuple[object, ...]:
        keys = torch._C._dispatch_keys(x).raw_repr() | _BITS
        return keys, x.dtype, x.shape, x.stride(), x.storage_offset(), id(x._base), type(x.grad_fn), x.requires_grad

    return type(native) is torch.Tensor and described(native) == described(usual)
