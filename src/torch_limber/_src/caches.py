"""Every cache of limber's that is in memory is made here, has a limit, and is emptied by `clear`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sized
from typing import Any, Protocol, TypeVar

from . import tuning

Key = TypeVar("Key", bound=Sized)
Entry = TypeVar("Entry")


class Learner(Protocol):
    def forget(self) -> None: ...


_clearers: list[Callable[[], None]] = []
#: The objects with caches of their own, which may be dropped.
learners: weakref.WeakSet[Learner] = weakref.WeakSet()


def clear() -> None:
    """Forgets all that has been worked out, learned or compiled. The cache on disk stays."""
    for clear_one in (*_clearers, *[learner.forget for learner in learners]):
        clear_one()


def lru(
    entries: int = tuning.CACHE_ENTRIES, typed: bool = False
) -> Callable[[Callable[..., Entry]], functools._lru_cache_wrapper[Entry]]:
    """As `functools.lru_cache`."""

    def decorate(function: Any) -> Any:
        cached = functools.lru_cache(entries, typed)(function)
        _clearers.append(cached.cache_clear)
        return cached

    return decorate


class Aging(dict[Key, Entry | None]):
    """A cache that forgets what has not been used for a while, and whose hits cost what a dict's do.

    `cache[key]` is None for what it does not have. The dict is the young generation. Once its keys' weights add up to
    `limit` it becomes the old one, from which only what is used again is carried over.
    """

    def __init__(self, limit: int = tuning.CACHE_TOKENS, weigh: Callable[[Key], int] = len) -> None:
        self.limit, self._weigh, self._used = limit, weigh, 0
        self._old: dict[Key, Entry | None] = {}
        _clearers.append(self.clear)

    def __missing__(self, key: Key) -> Entry | None:
        entry = self._old.pop(key, None)
        return entry if entry is None else self.keep(key, entry)

    def keep(self, key: Key, entry: Entry) -> Entry:
        if self._used >= self.limit:
            self._old, self._used = self.copy(), 0
            super().clear()
        self[key] = entry
        self._used += self._weigh(key)
        return entry

    def clear(self) -> None:
        self._old, self._used = {}, 0
        super().clear()


def keep_latest(items: dict[Any, Entry], key: Any, item: Entry, most: int = tuning.FEW_ENTRIES) -> Entry:
    """Adds to a small dict that belongs to some other object, and drops its oldest entry if it is full."""
    if len(items) >= most:
        del items[next(iter(items))]
    items[key] = item
    return item
