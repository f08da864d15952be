"""An operator's own numbers stay out of a graph's key: for a few entries, or with `make opinfo` for all."""

import re

from opinfo import arguments, comparing
from opinfo.gaps import IN_KEY
from support import IS_LONG

SOME = [
    *("pow", "roll", "tril", "topk", "full", "histc", "round.decimals_3", "cdist", "linalg.vector_norm", "rot90"),
    *(f"nn.functional.{name}" for name in ("leaky_relu", "huber_loss", "softshrink", "pad.constant", "nll_loss")),
    "nn.functional.celu",
]


def test_only_the_listed_numbers_enter_a_key_and_bad_values_are_still_refused():
    found = arguments.sweep(comparing.OPERATORS[name] for name in (comparing.OPERATORS if IS_LONG else SOME))
    assert len(found.tried) >= (400 if IS_LONG else len(SOME))
    assert not found.unchecked
    assert not [name for name in found.in_key if not any(re.fullmatch(listed, name) for listed in IN_KEY)]
    seen = {listed for listed in IN_KEY for name in found.in_key if re.fullmatch(listed, name)}
    assert seen == (set(IN_KEY) if IS_LONG else {r"rot90\.k"})
