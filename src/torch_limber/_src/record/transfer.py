"""Copies between the host and the device."""

import types

import numpy as np
import torch

from .. import sites
from ..graph import Form, Storage, Value, form_of, underflow
from ..graph.paths import box_around, memory_order
from ..layout import Layout
from ..runtime import pending, refitting
from ..torch_internals import tensors
from ..xla import backend
from ..xla.dtypes import JAX_DTYPE, NOT_IN_NUMPY

_MOST_DIMENSIONS = 64
#: PyTorch would wake its threads to copy this many bytes, and they would then spin on the cores that XLA needs.
_FOR_ONE_THREAD = range(1 << 15, 1 << 24)


def _for_numpy(host: torch.Tensor) -> torch.Tensor:
    return host.view(NOT_IN_NUMPY[host.dtype]) if host.dtype in NOT_IN_NUMPY else host


def _as_array(host: torch.Tensor) -> np.ndarray:
    """A CPU tensor's own memory. `numpy()` would forbid its storage ever to be resized."""
    return np.from_dlpack(_for_numpy(host)).view(JAX_DTYPE[host.dtype])


def require_dense(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise NotImplementedError(f"limber cannot take a {kind} tensor here: make it dense first")


def form_of_host(tensor: torch.Tensor) -> Form:
    require_dense(tensor)
    return form_of(tensor.dtype, Layout.of(tensor))


def snapshot(source: torch.Tensor, form: Form) -> Value:
    """A value that holds a copy of `source`, broadcast and converted to the dense form `form`."""
    if form.ndim > _MOST_DIMENSIONS:
        raise RuntimeError(f"only tensors with up to {_MOST_DIMENSIONS} dims are supported")
    with tensors.without_torch_dispatch(), tensors.without_torch_function():
        host, source = torch.empty(form.sizes, dtype=form.dtype, device="cpu"), source.detach()  # type: ignore[arg-type]
        data = _for_numpy(host).numpy().view(JAX_DTYPE[form.dtype])
        is_plain = source.is_cpu and type(source) is torch.Tensor and not (source.is_conj() or source.is_neg())
        if is_plain and source.dtype == form.dtype and source.shape == form.sizes and data.nbytes in _FOR_ONE_THREAD:
            np.copyto(data, _as_array(source))
        else:
            host.copy_(source)
    value = Value(form, sites.here(), data=data)
    pending.current().tape.note_upload(value)
    underflow.note_upload(value)
    return value


def from_bytes(data: torch.Tensor, base: Form) -> Value:
    """A value that holds a copy of a storage's bytes, which are on the host."""
    return snapshot(over(data, base), base)


def storage_bytes(storage: Storage, reason: str, view: Form | None = None) -> torch.Tensor:
    """A storage's contents as a CPU tensor of bytes. It may share memory with the device: never write to it.

    Given a `view`, the bytes outside that may be garbage.
    """
    value = pending.finished(storage, reason)
    base = value.form
    if value.data is None or base.numel == 0:
        return torch.zeros(base.nbytes, dtype=torch.uint8, device="cpu")  # type: ignore[arg-type]
    order = memory_order(base.layout)
    order = [axis for axis in range(base.ndim) if axis not in order] + order
    is_view = view is not None and view.numel and view.dtype.itemsize == base.dtype.itemsize
    box = box_around(base.layout, view.layout) if view and is_view else [range(int(size)) for size in base.sizes]
    if view and (corner := refitting.corner(value, box)) is not None:
        array = np.empty([int(base.sizes[axis]) for axis in order], corner.dtype)  # pages that nobody touches are free
        array[tuple([slice(box[axis].start, box[axis].stop) for axis in order])] = corner.transpose(order)
    else:
        array = backend.fetch(value, sites.here()).transpose(order)
    array = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    # PyTorch has no read-only tensors, and warns when it is given a read-only array.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array)))


def over(data: torch.Tensor, form: Form) -> torch.Tensor:
    """The CPU tensor with a given form over some bytes."""
    layout = form.layout
    view = torch.empty(0, dtype=form.dtype, device="cpu")
    view.set_(data.untyped_storage(), layout.offset if form.numel else 0, layout.sizes, layout.strides)
    tensors.set_signs(view, form.conj, form.neg)
    return view
