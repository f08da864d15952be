"""The executables that are in memory. Those that were used longest ago make room, and come back from the disk."""

import weakref

from ... import tuning
from ...xla.plan import Plan
from ...xla.program import Executable, Interface, Program
from .. import compiler, report
from . import executables

_programs: weakref.WeakSet[Program] = weakref.WeakSet()


def lazily(plan: Plan, interface: Interface) -> Program:
    """A program whose executable stays on disk until it is needed."""
    return Program(plan, interface, _load)


def admitted(plan: Plan, interface: Interface, executable: Executable) -> Program:
    program = lazily(plan, interface)
    program.executable = executable
    _admit(program)
    return program


def _load(program: Program) -> Executable:
    executable = compiler.wait(lambda: executables.load(program.interface.name))
    if executable is None:  # it has been pruned, or damaged
        executable = compiler.wait(compiler.submit(program.plan, is_urgent=True).result).executable
        report.log.totals["compile"] += 1
    _admit(program)
    return executable


def _admit(program: Program) -> None:
    if tuning.WEIGHT_OF_OPTIMISED * len(_programs) >= tuning.MOST_LOADED:
        left = tuning.MOST_LOADED
        for other in sorted(_programs, key=lambda other: -other.last_used):
            left -= 1 if other.plan.is_draft else tuning.WEIGHT_OF_OPTIMISED
            if left < tuning.WEIGHT_OF_OPTIMISED:
                other.unload()
                _programs.discard(other)
    _programs.add(program)
