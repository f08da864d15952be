"""Counts the bytes that cross between the host and the device."""

import dataclasses

from ..sites import Site

_MOST_LINES = 512


@dataclasses.dataclass
class Line:
    site: Site
    times: int = 0
    nbytes: int = 0


class Direction:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.nbytes = 0
        #: Keyed by the `id` of a site's code, whose own hash reads all of it.
        self.lines: dict[tuple[int, int], Line] = {}

    def note(self, nbytes: int, site: Site | None) -> None:
        """A program's own numbers and its status have no site."""
        self.nbytes += nbytes
        if site and ((key := (id(site[0]), site[1])) in self.lines or len(self.lines) < _MOST_LINES):
            line = self.lines.get(key) or self.lines.setdefault(key, Line(site))
            line.times += 1
            line.nbytes += nbytes


uploads, downloads = Direction(), Direction()
