"""`tensor.untyped_storage()`, and `set_`, which lays a tensor over one. C++'s own storage has no memory behind it."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
import torch

from .. import sites
from ..graph import Form, Storage, Value, access, dense_form, form_of
from ..layout import Layout, views
from ..runtime import stream
from ..sizes import require
from ..torch_internals import storages, tensors
from .dispatch import call, composite, handles, run
from .resizing import change, grow, numbers_in, set_length
from .tensor import NAME, LimberTensor, device, forms, is_ours, wrap
from .transfer import from_bytes, peek, storage_bytes

aten = torch.ops.aten
#: Libraries tell what is shared by its address. These lie far apart, and beyond any real memory.
_addresses = itertools.count(1 << 60, 1 << 40)


class DeviceStorage(storages.ThroughHost, torch.UntypedStorage):
    _storage: Storage
    _address: int

    def nbytes(self) -> int:
        return run(lambda *_: int(self._base().nbytes), (), {})

    size = __len__ = nbytes

    def data_ptr(self) -> int:
        return 0 if self._storage.value.form.numel == 0 else self._address

    def resizable(self) -> bool:
        return True

    def resize_(self, size: int) -> DeviceStorage:
        require(size >= 0, f"a storage cannot have {size} bytes")
        run(lambda *_: set_length(self._storage, self._base(), size, stream.current().tape), (), {})
        return self

    def copy_(self, source: Any, non_blocking: bool | None = None) -> Any:
        source = source.untyped()
        if source.nbytes() != self.nbytes():
            raise RuntimeError(f"size does not match, self was {self.nbytes()} bytes but src was {source.nbytes()}")
        if isinstance(source, DeviceStorage):
            call(aten.copy_.default, self._over(None, like=source), source._over(None))
        else:
            run(lambda *_: self._hold(_as_tensor(source.cpu()), self._base()), (), {})
        return self

    def fill_(self, value: int) -> DeviceStorage:
        call(aten.fill_.Scalar, self._over(torch.uint8), value)
        return self

    def clone(self) -> DeviceStorage:
        return of(call(aten.clone.default, self._over(None)))

    def cpu(self) -> torch.UntypedStorage:
        with stream.lock:
            return storage_bytes(self._storage, "a storage was read").untyped_storage().clone()

    def to(self, *, device: Any, non_blocking: bool = False) -> Any:
        return self if is_ours(device) else self.cpu().to(device=device)

    def new(self) -> DeviceStorage:
        return _allocate(0)

    def __iter__(self) -> Any:
        return iter(self.cpu().tolist())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            raise NotImplementedError("a limber storage cannot be sliced: slice a tensor over it")
        return peek(self._over(torch.uint8))[index].item()

    def __setitem__(self, index: Any, value: int) -> None:
        self._over(torch.uint8)[index].fill_(value)

    def __reduce__(self) -> Any:
        return operator.methodcaller("to", device=NAME), (self.cpu(),)

    def _handle(self) -> LimberTensor:
        """An empty tensor over this storage. One that was kept here would keep the storage alive for ever."""
        with tensors.inference_mode(False):
            handle = wrap(dense_form(torch.uint8, [0]), self._storage)
            storages.attach(handle, self)
        return handle

    def _base(self) -> Form:
        return forms(wrap(dense_form(torch.uint8, [0]), self._storage), stream.current().tape)[1]

    def _over(self, dtype: torch.dtype | None, like: DeviceStorage | None = None) -> LimberTensor:
        """A tensor over all of this storage: flat, or without `dtype` in the form that it, or `like`, is held in."""

        def handler(*_: Any) -> LimberTensor:
            base = (self if like is None else like)._base()
            form = base if dtype is None else dense_form(dtype, [base.nbytes // dtype.itemsize])
            return wrap(form, self._storage, stream.current().tape if form.symbolic else None, self._handle())

        return run(handler, (), {})

    def _hold(self, data: torch.Tensor, base: Form) -> None:
        """Takes its contents from bytes on the host."""
        if base.dtype == torch.bool and bool((data > 1).any()):  # XLA would keep only one bit of each
            base = form_of(torch.uint8, base.layout)
        stream.current().write_from_host(self._storage, from_bytes(data, base))

    def _retype(self, form: Form) -> None:
        """Bytes that have not left the host yet, as when they come from a file, take the form that they are read in."""
        value = self._storage.value
        if value.tape is not None or value.error is not None or form.symbolic:
            return
        if (value.form.dtype, value.form.ndim) != (torch.uint8, 1):
            return
        count, rest = divmod(int(value.form.nbytes), form.dtype.itemsize)
        base = form.base if access.covers(value.form, form) else dense_form(form.dtype, [count])
        if rest or base is value.form:
            return
        if value.is_unwritten:
            value.form = base
        elif isinstance(value.data, np.ndarray):
            self._hold(torch.from_numpy(value.data).reshape(-1), base)


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def of(tensor: LimberTensor) -> DeviceStorage:
    with tensors.without_torch_function():
        storage: Any = storages.native_storage(tensor)
    if type(storage) is not DeviceStorage:
        storage._storage, storage._address = tensor._storage, next(_addresses)
        storage.__class__ = DeviceStorage
    return storage


def _allocate(contents: Any) -> DeviceStorage:
    if not isinstance(contents, int):
        return of(torch.tensor(contents, dtype=torch.uint8).to(device()))  # type: ignore[arg-type]
    form = dense_form(torch.uint8, [contents])
    return of(wrap(form, Storage(Value(form, sites.here()))))


def _data_ptr(self: LimberTensor) -> int:
    if self._form.numel == 0:
        return 0
    return of(self)._address + int(self.storage_offset()) * self.element_size()


@handles(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
def _set_storage(x: torch.Tensor, source: Any, offset: Any = 0, size: Any = None, stride: Any = ()) -> torch.Tensor:
    if not (isinstance(x, LimberTensor) and isinstance(source, DeviceStorage)):
        raise RuntimeError(f"a tensor on {x.device} cannot be set to a storage on {source.device}")
    tape = stream.current().tape
    sizes = [source._base().nbytes // x.dtype.itemsize] if size is None else numbers_in(size, tape)
    strides = numbers_in(stride, tape) or Layout.dense([abs(n) if type(n) is int else n for n in sizes]).strides
    layout = views.as_strided(Layout((), ()), sizes, strides, *numbers_in([offset], tape))
    form = form_of(x.dtype, layout, x._form.conj, x._form.neg)
    source._retype(form)
    grow(source._storage, source._base(), form, tape)
    return change(x, form, source._handle(), None)


@composite(aten.set_.source_Tensor_storage_offset)
def _set_to_storage_of(x: torch.Tensor, source: torch.Tensor, offset: Any, size: Any, stride: Any = ()) -> torch.Tensor:
    if not source.is_contiguous():
        raise RuntimeError("passed in tensor to be used as storage must be contiguous")
    return x.set_(source.untyped_storage(), offset + source.storage_offset(), size, stride)


@handles(aten.is_set_to)
def _is_set_to(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (isinstance(a, LimberTensor) and isinstance(b, LimberTensor)):
        return False
    return a._storage is b._storage and Layout.of(a) == Layout.of(b)


LimberTensor.untyped_storage = of  # type: ignore[method-assign, assignment]
LimberTensor.data_ptr = LimberTensor.const_data_ptr = _data_ptr  # type: ignore[method-assign, assignment, attr-defined]
storages.on_allocation(NAME, _allocate)
