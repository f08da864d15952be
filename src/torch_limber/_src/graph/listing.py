"""A function's calls, with all that is needed to compute its results away from any tape."""

from typing import NamedTuple

from ..sites import Site
from .form import Form
from .key import Key


class Listing(NamedTuple):
    """Two that are equal compute the same from the same leaves."""

    key: Key
    #: Those of the fragments, and then the scalars.
    numbers: bytes
    #: Which of the numbers are the keys of random draws.
    draws: tuple[int, ...]
    #: The slot and the form of each result. No size depends on data.
    results: tuple[tuple[int, Form], ...]
    #: The label and the site of each call.
    sources: tuple[tuple[str, Site], ...]
