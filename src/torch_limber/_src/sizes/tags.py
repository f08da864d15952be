"""Ints that stand for symbolic sizes, for C++ that only hands sizes on but takes them as ints."""

from __future__ import annotations

from collections.abc import Hashable

import torch

_FIRST = 0x2B7E_1516 << 32


class Tags:
    """While these are `current`, no size is read. `asker`, a file of PyTorch's, gets a tag, and any other an error."""

    def __init__(self, asker: str) -> None:
        self._asker = asker
        self._tags: dict[Hashable, int] = {}
        #: The size that each tag stands for.
        self.sizes: dict[int, torch.SymInt] = {}

    def of(self, node: object, meaning: Hashable, file: object = "", _line: object = 0) -> int:
        if not str(file).endswith(self._asker):
            raise RuntimeError("it has to know a size that only the device knows")
        if (tag := self._tags.get(meaning)) is None:
            tag = self._tags[meaning] = _FIRST + len(self._tags)
            self.sizes[tag] = torch.SymInt(node)
        return tag
