"""A program's checks without its work, so that a step can know that they pass while the device is still busy.

An optimizer's step waits for the checks ahead of it. A loop that reads nothing would then take turns with the device.
But most checks look only at the batch, and with no outputs XLA drops all the rest of a program.
"""

import weakref

import jax

from ..sites import Site
from ..xla.program import Program
from . import report
from .cache import loaded
from .plan import capacity

#: A preflight may do this share of its program's arithmetic.
_MOST_WORK = 1 / 16

#: How often Python has waited for nothing but a program's checks.
_waits: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()
_preflights: weakref.WeakKeyDictionary[Program, Program | None] = weakref.WeakKeyDictionary()


def note_wait(program: Program, cut: tuple[str, Site]) -> None:
    """Makes a preflight once the waits have cost what its compile does."""
    if not program.is_long or program in _preflights:
        return
    _waits[program] = _waits.get(program, 0) + 1
    if _waits[program] * program.work >= capacity.compile_cost(program.plan.grouping.graph.node_count):
        _preflights[program] = None
        preflight, seconds = report.compiling(loaded.build, program.plan._replace(outputs=(), replacements={}))
        report.made(preflight, "checks that a step kept waiting for", None, cut, seconds)
        if _flops(preflight) <= _MOST_WORK * _flops(program):
            _preflights[program] = preflight


def start(program: Program, arguments: list[jax.Array]) -> jax.Array | None:
    """Called just before the program starts. Gives the status that it is going to have, if it has a preflight."""
    preflight = _preflights.get(program) if program.is_long else None
    if preflight is None:
        return None
    [[status]] = preflight.start(arguments)
    report.ran(preflight)
    return status


def _flops(program: Program) -> float:
    return program.executable.cost_analysis().get("flops", 0)
