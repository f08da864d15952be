"""What `tensor.untyped_storage()` returns. C++'s own storage has no memory behind it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import sites
from ..graph import Builder, Form, Storage, Tape, Value, access, dense_form, form_of
from ..runtime import pending, report
from ..sizes import Size, exact_quotient, require
from ..torch_internals import storages, tensors
from .dispatch import Args, Kwargs, call, run
from .naming import NAME, device, is_ours
from .scopes import base_form
from .transfer import from_bytes, storage_bytes

aten = torch.ops.aten
#: Libraries tell what is shared by its address. These lie far apart, and beyond any real memory.
_addresses = itertools.count(1 << 60, 1 << 40)


def set_length(storage: Storage, base: Form, nbytes: Size, tape: Tape, dtype: torch.dtype | None = None) -> None:
    """Makes a storage `nbytes` long. All its aliases keep what still fits. `dtype` is what it will be read as."""
    if nbytes == base.nbytes:
        return
    is_blank = base.numel == 0 or nbytes == 0 or storage.value.is_unwritten
    dtype = (dtype or base.dtype) if is_blank else base.dtype
    if (numel := exact_quotient(nbytes, dtype.itemsize)) is None:
        dtype, numel = torch.uint8, nbytes
    form = dense_form(dtype, [numel])
    if is_blank and not form.symbolic:
        return pending.current().write_from_host(storage, Value(form, sites.here()))
    builder = Builder([] if is_blank else [base])
    if is_blank:
        new = access.full(builder, dtype, form.sizes)
    else:
        new, _ = access.resized(builder, *access.reinterpreted(builder, builder.inputs[0], base, dtype), numel)
    inputs = [storage.value] * len(builder.inputs)
    tape.write(storage, tape.record(builder.finish("resize_", [(new, form)]), inputs, (), sites.here())[0])


class DeviceStorage(storages.ThroughHost, torch.UntypedStorage):
    _storage: Storage
    _address: int
    _wrap: Callable[..., torch.Tensor]

    def nbytes(self) -> int:
        return run(lambda *_: int(self._base().nbytes), (), {})

    size = __len__ = nbytes

    def data_ptr(self) -> int:
        return 0 if self._storage.value.form.numel == 0 else self._address

    def resizable(self) -> bool:
        return True

    def resize_(self, size: int) -> DeviceStorage:
        require(size >= 0, f"a storage cannot have {size} bytes")
        run(lambda *_: set_length(self._storage, self._base(), size, pending.current().tape), (), {})
        return self

    def copy_(self, source: torch.UntypedStorage, non_blocking: bool | None = None) -> DeviceStorage:  # type: ignore[override]
        source = source.untyped()
        if source.nbytes() != self.nbytes():
            raise RuntimeError(f"size does not match, self was {self.nbytes()} bytes but src was {source.nbytes()}")
        if isinstance(source, DeviceStorage):
            call(aten.copy_.default, self._over(None, like=source), source._over(None))
        else:
            run(lambda *_: self._hold(as_tensor(source.cpu()), self._base()), (), {})
        return self

    def fill_(self, value: int) -> DeviceStorage:
        call(aten.fill_.Scalar, self._over(torch.uint8), value)
        return self

    def clone(self) -> DeviceStorage:
        return call(aten.clone.default, self._over(None)).untyped_storage()

    def cpu(self) -> torch.UntypedStorage:
        with pending.lock:
            report.value_read(sites.here())
            return storage_bytes(self._storage, "a storage was read").untyped_storage().clone()

    def to(self, *, device: torch.device | str | int, non_blocking: bool = False) -> torch.UntypedStorage:
        return self if is_ours(device) else self.cpu().to(device=device)

    def share_memory_(self) -> DeviceStorage:
        """Does nothing until the storage is sent to another process, which is then refused."""
        pending.to_be_shared.add(self._storage)
        return self

    def new(self) -> DeviceStorage:
        return _allocate(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.cpu().tolist())

    def __getitem__(self, index: int | slice) -> int:
        if isinstance(index, slice):
            raise NotImplementedError("a limber storage cannot be sliced: slice a tensor over it")
        return self.cpu()[index]

    def __setitem__(self, index: int | slice, value: int) -> None:
        self._over(torch.uint8)[index].fill_(value)

    def __reduce__(self) -> tuple[operator.methodcaller, tuple[torch.UntypedStorage]]:
        return operator.methodcaller("to", device=NAME), (self.cpu(),)

    def _handle(self) -> torch.Tensor:
        """An empty tensor over this storage. One that was kept here would keep the storage alive for ever."""
        with tensors.inference_mode(False):
            handle = self._wrap(dense_form(torch.uint8, [0]), self._storage)
            storages.attach(handle, self)
        return handle

    def _base(self) -> Form:
        return base_form(self._storage, pending.current().tape)

    def _over(self, dtype: torch.dtype | None, like: DeviceStorage | None = None) -> torch.Tensor:
        """A tensor over all of this storage: flat, or without `dtype` in the form that it, or `like`, is held in."""

        def handler(*_: Args | Kwargs) -> torch.Tensor:
            base = (self if like is None else like)._base()
            form = base if dtype is None else dense_form(dtype, [base.nbytes // dtype.itemsize])
            return self._wrap(form, self._storage, pending.current().tape if form.symbolic else None, self._handle())

        return run(handler, (), {})

    def _hold(self, data: torch.Tensor, base: Form) -> None:
        """Takes its contents from bytes on the host."""
        if base.dtype == torch.bool and bool((data > 1).any()):  # XLA would keep only one bit of each
            base = form_of(torch.uint8, base.layout)
        pending.current().write_from_host(self._storage, from_bytes(data, base))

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


def as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def of(tensor: torch.Tensor, storage: Storage, wrap: Callable[..., torch.Tensor]) -> DeviceStorage:
    """The object that stands for a tensor's storage. `wrap` makes further tensors over it."""
    with tensors.without_torch_function():
        native: Any = storages.native_storage(tensor)
    if type(native) is not DeviceStorage:
        native._storage, native._address, native._wrap = storage, next(_addresses), wrap
        native.__class__ = DeviceStorage
    return native


def _allocate(contents: int | Sequence[int]) -> DeviceStorage:
    if not isinstance(contents, int):
        return torch.tensor(contents, dtype=torch.uint8).to(device()).untyped_storage()  # type: ignore[return-value]
    return call(aten.empty.memory_format, [contents], dtype=torch.uint8, device=device()).untyped_storage()


storages.serve(NAME, _allocate)
