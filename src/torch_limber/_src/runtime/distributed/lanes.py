"""Ordered series of collectives among some ranks, each behind a header that catches ranks that disagree.

Padding would hide a difference from XLA. The headers go from host to host through PyTorch's gloo, so they cost the
device nothing. Every rank sees all of them, so all raise or none does.
"""

import contextlib
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch.distributed as dist

from ... import interrupts
from ...torch_internals.distributed import Gloo
from . import collectives
from .collectives import Collective

#: What a rank sends in place of a collective whose input it could not compute.
EXCUSE = "nothing"


class Header(NamedTuple):
    what: str
    #: How many elements go to each rank, and are to come from each.
    sends: Sequence[int]
    expects: Sequence[int]
    seconds: float


class Lane:
    def __init__(self, connect: Callable[[], Gloo]) -> None:
        self.connection = functools.cache(connect)
        self._lost: str | None = None

    @contextlib.contextmanager
    def _talking(self, header: Header) -> Iterator[Gloo]:
        """After a fault in here, nobody knows how far the other ranks have got."""
        if self._lost:
            reason = f"an earlier collective failed, and the ranks are no longer in step: {self._lost}"
            raise dist.DistBackendError(f"{header.what} failed: {reason}")
        self._lost = "it was interrupted"
        try:
            yield self.connection()
        except interrupts.unless_signalled(Exception) as error:
            is_late = isinstance(error, TimeoutError) or "timed out" in str(error).lower()
            timeout = f"some rank did not take part within the timeout of {header.seconds:g} s"
            self._lost = timeout if is_late else f"another rank has probably died ({error})"
            raise dist.DistBackendError(f"{header.what} failed: {self._lost}") from None
        self._lost = None

    def agree(self, header: Header) -> int:
        """Makes sure that all ranks are in the same collective, and returns the length of its longest row."""
        what, size, name = header.what, len(header.sends), zlib.crc32(header.what.encode())
        with self._talking(header) as gloo:
            rows = gloo.all_gather(np.array([[name, *header.sends, *header.expects]], np.int64), header.seconds)
        names, sent, expected = rows[:, 0], rows[:, 1 : 1 + size], rows[:, 1 + size :].T
        for other in np.flatnonzero(names == zlib.crc32(EXCUSE.encode())):
            raise RuntimeError(f"{what} was called off, since rank {other} met an error in the work before it")
        for other in np.flatnonzero(names != name):
            raise RuntimeError(
                f"this rank called {what}, but rank {other} called something else. "
                "All ranks must make the same collective calls, in the same order."
            )
        for source, target in np.argwhere(sent != expected):
            raise RuntimeError(
                f"in {what}, rank {source} gives {sent[source, target]} elements to rank {target}, "
                f"which expects {expected[source, target]}"
            )
        return int(sent.max())


class DeviceLane(Lane):
    """Only the process's worker uses it. Groups of the same devices share XLA's communicator, and so one lane."""

    def __init__(self, connect: Callable[[], Gloo], device_ids: Sequence[int]) -> None:
        super().__init__(connect)
        self._clique = collectives.Clique(device_ids)

    def run(self, header: Header, collective: Collective, how: str, rows: jax.Array) -> jax.Array:
        """All that can fail on one rank alone comes before the header."""
        try:
            rows.block_until_ready()
        except jax.errors.JaxRuntimeError:
            with contextlib.suppress(RuntimeError):
                self.agree(header._replace(what=EXCUSE))
            raise
        missing = collectives.room_for(self.agree(header)) - rows.shape[1]
        with self._talking(header), jax.enable_x64(True):
            rows = jnp.pad(rows, [(0, 0), (0, missing)]) if missing else rows
            return self._clique.run(collective, how, rows, header.seconds)


class HostLane(Lane):
    """For one group's CPU tensors, in the thread that calls. So a checkpoint can be saved while training goes on."""

    def __init__(self, connect: Callable[[], Gloo]) -> None:
        super().__init__(connect)
        self._turn = threading.Lock()

    def run(self, header: Header, collective: Collective, how: str, rows: np.ndarray) -> np.ndarray:
        with self._turn:
            missing = collectives.room_for(self.agree(header)) - rows.shape[1]
            with self._talking(header) as gloo, np.errstate(all="ignore"):
                return _on_host(gloo, collective, how, np.pad(rows, [(0, 0), (0, missing)]), header)


def _on_host(gloo: Gloo, collective: Collective, how: str, rows: Any, header: Header) -> np.ndarray:
    size, seconds = len(header.sends), header.seconds
    if collective is collectives.all_gather:
        return gloo.all_gather(rows, seconds)
    if collective is collectives.all_to_all:
        return gloo.all_to_all(rows, seconds)
    if collective is collectives.reduce_scatter:
        return collectives.combined(gloo.all_to_all(rows, seconds), how, np)
    if collective is collectives.broadcast:
        return _on_host(gloo, collectives.all_reduce, "bor", rows.view(np.uint8), header).view(rows.dtype)
    parts = np.pad(rows[0], (0, -rows.size % size)).reshape(size, -1)
    share = _on_host(gloo, collectives.reduce_scatter, how, parts, header)
    return gloo.all_gather(share, seconds).reshape(1, -1)[:, : rows.size]
