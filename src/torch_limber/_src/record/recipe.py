"""All that is worked out once for a signature."""

from typing import NamedTuple

from ..caches import Aging
from ..graph import Form, Fragment
from ..sizes import Demand
from .signature import Signature


class Recipe(NamedTuple):
    """How to record a call. A template is one for any sizes, and a list's is those of its rows put together."""

    fragment: Fragment
    #: Which of the call's tensors the fragment reads, or None for all.
    inputs: tuple[int, ...] | None
    #: None stands for a result that the operator leaves undefined.
    forms: tuple[Form | None, ...] = ()
    is_single: bool = False
    demands: tuple[Demand, ...] = ()


recipes: Aging[Signature, Recipe] = Aging()
