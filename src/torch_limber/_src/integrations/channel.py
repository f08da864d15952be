"""Tensors into a collective's message, and out again. They may be on this device or on the CPU."""

import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist

from .. import sites
from ..graph import Storage, Value, dense_form
from ..record.tensor import LimberTensor, final_form, wrap
from ..runtime import locking, pending, refitting
from ..runtime.distributed import collectives
from ..xla import backend
from ..xla.dtypes import JAX_DTYPE

_REASON = "a collective needed its input"
_turn = threading.RLock()


def length_of(tensor: torch.Tensor) -> int:
    """The number of real numbers in a tensor. A size that depends on data is found by a cut."""
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"limber's collectives do not support {tensor.layout} tensors")
    numel = tensor.numel()
    if isinstance(tensor, LimberTensor) and not isinstance(numel, int):
        numel = final_form(tensor, _REASON).numel
    return numel * (1 + tensor.is_complex())


class Channel:
    """This rank's end of a set of ranks."""

    def __init__(self, device_ids: tuple[int, ...], rank: int, seconds: float) -> None:
        self.device_ids, self.rank, self.size, self.seconds = device_ids, rank, len(device_ids), seconds

    def agree(self, what: str, sends: Sequence[int], expects: Sequence[int]) -> int:
        """Makes sure that all ranks are in the same collective, and returns the length of its longest row.

        Padding would hide a difference from XLA. Every rank sees the same headers, so all raise or none does.
        """
        header = np.array([[zlib.crc32(what.encode()), *sends, *expects]], np.int64)
        headers = backend.get(self._run(what, collectives.all_gather, "", header))
        names, sent, expected = headers[:, 0], headers[:, 1 : 1 + self.size], headers[:, 1 + self.size :].T
        if others := np.flatnonzero(names != header[0, 0]).tolist():
            raise RuntimeError(
                f"this rank called {what}, but rank {others[0]} called something else. "
                "All ranks must make the same collective calls, in the same order."
            )
        for source, target in np.argwhere(sent != expected):
            raise RuntimeError(
                f"in {what}, rank {source} gives {sent[source, target]} elements to rank {target}, "
                f"which expects {expected[source, target]}"
            )
        return int(sent.max())

    def exchange(
        self,
        what: str,
        collective: collectives.Collective,
        given: Sequence[torch.Tensor | None],
        wanted: Sequence[torch.Tensor | None],
        how: str = "",
        lengths: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> None:
        """Makes a row of each tensor in `given`, runs the collective, and copies its rows into `wanted`.

        A side has one row, or one for each rank. `lengths` says what goes to and comes from each rank, where the
        tensors do not.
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
        agreed = f"{what} of {first.dtype}", out, back
        if self.size == 1:
            self.agree(*agreed)
        else:
            # All that can fail on one rank alone comes before the header, and no other thread comes after it.
            def send(rows: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
                if missing := collectives.room_for(self.agree(*agreed)) - rows.shape[1]:
                    rows = np.pad(rows, [(0, 0), (0, missing)])
                return self._run(what, collective, how, rows)

            message = _tensor(_in_order(send, _array(message)), message)
        for row, (tensor, length) in enumerate(zip(wanted, expects)):
            if tensor is not None and length:
                part = message[row, :length]
                tensor.copy_(
                    (torch.view_as_complex(part.view(-1, 2)) if tensor.is_complex() else part).view(tensor.shape)
                )

    def _run(
        self, what: str, collective: collectives.Collective, how: str, rows: jax.Array | np.ndarray
    ) -> jax.Array | np.ndarray:
        if self.size == 1:
            return rows
        try:
            return _in_order(collectives.clique(self.device_ids).run, collective, how, rows, self.seconds)
        except collectives.Lost as error:
            raise dist.DistBackendError(f"{what} failed: {error}") from None


def _in_order(job: Callable[..., Any], *args: Any) -> Any:
    """Calls a job while no other thread's collective can start. Those threads can still use the device."""

    def in_turn() -> Any:
        with _turn:
            return job(*args)

    return locking.unlocked(in_turn)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _array(message: torch.Tensor) -> jax.Array | np.ndarray:
    """The cut is what takes the message past its checks and overflows, so that the collective runs just once."""
    if not isinstance(message, LimberTensor):
        return message.view(torch.uint8).numpy().view(JAX_DTYPE[message.dtype])
    with pending.lock:
        return refitting.staged(pending.finished(message._storage, _REASON), tuple(message.shape))


def _tensor(array: jax.Array | np.ndarray, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(like, LimberTensor):
        return torch.from_numpy(np.array(backend.get(array, sites.here())).view(np.uint8)).view(like.dtype)
    form = dense_form(like.dtype, array.shape)
    return wrap(form, Storage(Value(form, sites.here(), data=array)))
