"""Runs each stretch of a program's lines as a trace, whose arguments are the program's variables and lengths."""

import functools
import itertools
import re

from fuzz.writing import LENGTHS, attempt, namespace, variables
from support import DEV

from torch_limber._src.replay import Traced

IS_ON = False
#: Lines that make the inputs, or that no pure function could hold.
_OUTSIDE = re.compile(r"t\d+ = (new|wild)\(|del |.*(backward|requires_grad_)\(")


@functools.lru_cache(maxsize=256)
def _traced(lines, given, made):
    def function(*args):
        names = namespace(DEV, {}) | dict(zip(given, args))
        for line in lines:
            if error := attempt(line, names):
                raise error
        return [names[name] for name in made]

    return Traced(function)


def errors(lines, ours, theirs):
    """Runs lines on both sides. Yields each line or stretch, with what it raised on the device and on the CPU."""
    outcomes = [(line, attempt(line, theirs)) for line in lines]
    for is_traced, group in itertools.groupby(outcomes, lambda o: IS_ON and not (o[1] or _OUTSIDE.match(o[0]))):
        if not is_traced:
            yield from ((line, attempt(line, ours), error) for line, error in group)
            continue
        stretch, given = tuple(line for line, _ in group), (*variables(ours), *LENGTHS)
        made = tuple(name for line in stretch for name in re.findall(r"^([tn]\d+) = ", line))
        call = {"traced": _traced(stretch, given, made), "args": [ours[name] for name in given]}
        error = attempt("results = traced(*args)", call)
        ours.update(zip(made, call.get("results", ())))
        yield "; ".join(stretch), error, None
