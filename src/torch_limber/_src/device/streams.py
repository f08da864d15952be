"""Streams and events. Work runs in the order in which it was recorded, whatever its stream, so no wait is needed."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator

import torch
from torch.types import Device

from ..record.dispatch import handles
from ..record.naming import NAME
from ..runtime import pending
from ..threads import context


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0) -> Stream:
        return super().__new__(cls, torch.device(NAME, 0))

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self._outer: list[torch.Stream] = []

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        """Runs what is pending, since a loop that polled would otherwise never end."""
        self.synchronize()
        return True

    def synchronize(self) -> None:
        pending.sync()


class Event(torch.Event):
    """To record one with `enable_timing` runs what is pending, and so the time between two is that of their work."""

    def __new__(cls, *args: bool, **kwargs: bool) -> Event:
        return super().__new__(cls, torch.device(NAME))

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._is_timed, self._is_pending = enable_timing, False
        self._seconds: float | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        self._is_pending = True
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self._is_pending:
            pending.sync()
            self._is_pending = False

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds from this event to another."""
        if self._seconds is None or not isinstance(end_event, Event) or end_event._seconds is None:
            raise ValueError("Both events must be created with enable_timing=True, and recorded, to be timed")
        return 1000 * (end_event._seconds - self._seconds)


_default = functools.cache(Stream)  # there can be no stream until the device is registered


def default_stream(device: Device = None) -> Stream:
    return _default()


def current_stream(device: Device = None) -> Stream:
    return context.stream or _default()


def set_stream(stream: torch.Stream) -> None:
    if stream.device.type != NAME:
        raise ValueError(f"Expected a stream of the limber device, but got one of {stream.device}")
    context.stream = stream if isinstance(stream, Stream) else None


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    outer = current_stream()
    set_stream(stream or outer)
    try:
        yield
    finally:
        set_stream(outer)


@handles(torch.ops.aten.record_stream.default)
def _record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """A buffer lives for as long as a program needs it."""
