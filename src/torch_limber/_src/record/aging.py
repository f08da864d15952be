"""A cache that forgets what has not been used for a while, and whose hits cost what a dict's do."""

from collections.abc import Sized
from typing import TypeVar

Key = TypeVar("Key", bound=Sized)
Entry = TypeVar("Entry")


class Aging(dict[Key, Entry | None]):
    """`cache[key]` is None for what it does not have.

    The dict is the young generation. Once its keys' lengths add up to `room` it becomes the old one, from which only
    what is used again is carried over.
    """

    def __init__(self, room: int) -> None:
        self.room, self._used = room, 0
        self._old: dict[Key, Entry | None] = {}

    def __missing__(self, key: Key) -> Entry | None:
        entry = self._old.pop(key, None)
        return entry if entry is None else self.keep(key, entry)

    def keep(self, key: Key, entry: Entry) -> Entry:
        if self._used >= self.room:
            self._old, self._used = self.copy(), 0
            super().clear()
        self[key] = entry
        self._used += len(key)
        return entry

    def clear(self) -> None:
        self._old, self._used = {}, 0
        super().clear()
