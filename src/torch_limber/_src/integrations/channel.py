"""Tensors into a collective's message, and out again. They may be on this device or on the CPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .. import sites
from ..graph import Storage, Value, access, dense_form
from ..record.tensor import LimberTensor, final_form, forms, wrap
from ..runtime import pending, refitting
from ..runtime.distributed import cluster, collectives
from ..runtime.distributed.lanes import EXCUSE, DeviceLane, Header, HostLane
from ..torch_internals.distributed import Gloo
from ..xla import backend
from ..xla.dtypes import JAX_DTYPE

_REASON = "a collective needed its input"
_NOTHING = dense_form(torch.bool, (0,))
_device_lanes: dict[tuple[int, ...], DeviceLane] = {}


def length_of(tensor: torch.Tensor) -> int:
    """The number of real numbers in a tensor. A size that depends on data is found by a cut."""
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"this collective takes no {tensor.layout} tensor on limber")
    numel = tensor.numel()
    if isinstance(tensor, LimberTensor) and not isinstance(numel, int):
        numel = final_form(tensor, _REASON).numel
    return numel * (1 + tensor.is_complex())


@dataclasses.dataclass
class Channel:
    """This rank's end of a set of ranks."""

    store: dist.Store
    device_ids: tuple[int, ...]
    rank: int
    seconds: float

    def __post_init__(self) -> None:
        self.size, self._pairs = len(self.device_ids), dict[int, Channel]()
        if self.size > 1:
            self._host = HostLane(functools.partial(self._connect, "host"))
            lane = _device_lanes.get(self.device_ids) or DeviceLane(lambda: self._connect("device"), self.device_ids)
            self._device = _device_lanes[self.device_ids] = lane

    def _connect(self, lane: str) -> Gloo:
        store = dist.PrefixStore(f"{lane} lane of {self.device_ids}", self.store)
        return Gloo(store, self.rank, self.size, cluster.own_address(self.store), self.seconds)

    def open(self) -> None:
        """Connects to the other ranks, and waits until all have. Rank 0 may own the store, and must not go before."""
        if self.size > 1:
            self._host.connection()
            self.barrier("the creation of a group")

    def pair(self, other: int) -> Channel:
        """The channel between this rank and one other."""
        if other not in self._pairs:
            ids = tuple([self.device_ids[rank] for rank in sorted((self.rank, other))])
            self._pairs[other] = self if self.size == 2 else Channel(self.store, ids, int(other < self.rank), 0)
        self._pairs[other].seconds = self.seconds
        return self._pairs[other]

    def barrier(self, what: str) -> None:
        if self.size > 1:
            header, work = Header(what, [0] * self.size, [0] * self.size, self.seconds), pending.current()
            with pending.lock:
                self._or_excuse(header, pending.sync)
                work.exchanges.start(lambda: self._device.agree(header), _spare(), _NOTHING, work)
        pending.sync()

    def exchange(
        self,
        what: str,
        collective: collectives.Collective,
        given: Sequence[torch.Tensor | None],
        wanted: Sequence[torch.Tensor | None],
        how: str = "",
        lengths: tuple[Sequence[int], Sequence[int]] | None = None,
        whole: torch.Tensor | None = None,
    ) -> None:
        """Makes a row of each tensor in `given`, starts the collective, and has its rows go into `wanted`.

        A side has one row, or one for each rank. `lengths` says what goes to and comes from each rank, where the
        tensors do not. `whole` is the tensor of which `wanted` are the equal parts, if there is one.
        """
        first, *rest = (tensor for tensor in (*given, *wanted) if tensor is not None)
        if any((tensor.dtype, tensor.device) != (first.dtype, first.device) for tensor in rest):
            raise ValueError(f"the tensors of {what} must all have one dtype and be on one device")
        sends, expects = ([0 if tensor is None else length_of(tensor) for tensor in side] for side in (given, wanted))
        dtype = first.dtype.to_real() if first.is_complex() else first.dtype
        message = torch.zeros(len(given), collectives.room_for(max(*sends, *expects)), dtype=dtype, device=first.device)
        for row, (tensor, length) in enumerate(zip(given, sends)):
            if tensor is not None and length:
                message[row, :length].copy_(_real(tensor.resolve_conj()).reshape(length))
        out, back = lengths or [side * (self.size // len(side)) for side in (sends, expects)]
        header = Header(f"{what} of {first.dtype}", out, back, self.seconds)
        if self.size == 1 and out != back:
            raise RuntimeError(f"in {what}, this rank gives {out[0]} elements and expects {back[0]}")
        if self.size > 1 and not isinstance(message, LimberTensor):
            rows = self._host.run(header, collective, how, message.view(torch.uint8).numpy().view(JAX_DTYPE[dtype]))
            message = torch.from_numpy(np.ascontiguousarray(rows).view(np.uint8)).view(dtype)
        elif self.size > 1:
            with pending.lock:
                rows, work = self._or_excuse(header, lambda: _array(message)), pending.current()
                own = _storage_of(wanted[0] if len(wanted) == 1 else whole)
                storage, form = own or _spare(), dense_form(dtype, (len(wanted), max(expects)))
                work.exchanges.start(lambda: self._device.run(header, collective, how, rows), storage, form, work)
            if own:  # with nothing on the tape, the next cut need not wait
                return
            message = wrap(form, storage)
        for row, (tensor, length) in enumerate(zip(wanted, expects)):
            if tensor is not None and length:
                part = message[row, :length]
                part = torch.view_as_complex(part.view(-1, 2)) if tensor.is_complex() else part
                tensor.copy_(part.view(tensor.shape))

    def _or_excuse(self, header: Header, cut: Callable[[], Any]) -> Any:
        """If a cut raises an error of this rank's own, the others are told, and do not wait in vain."""
        exchanges = pending.current().exchanges
        streak = exchanges.streak
        try:
            return cut()
        except Exception:
            if exchanges.streak is streak:
                exchanges.break_off(lambda: self._device.agree(header._replace(what=EXCUSE)))
            raise


def _spare() -> Storage:
    return Storage(Value(_NOTHING, sites.here()))


def _storage_of(tensor: torch.Tensor | None) -> Storage | None:
    """A tensor's storage, if the tensor is all of that, in order."""
    if not isinstance(tensor, LimberTensor) or tensor.is_complex() or tensor._storage.watchers:
        return None
    form, base = forms(tensor, pending.current().tape)
    return tensor._storage if form.is_contiguous and not form.is_signed and access.covers(base, form) else None


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _array(message: Any) -> Any:
    """The cut is what takes the message past its checks and overflows, so that the collective runs just once."""
    array, shape = pending.current().launched(message._storage.value, _REASON), tuple(message.shape)
    if isinstance(array, np.ndarray):
        return backend.put(array)
    return array if array.shape == shape else refitting.refitted(array, shape)
