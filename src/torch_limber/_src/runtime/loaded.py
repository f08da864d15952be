"""The executables that are in memory. Those that were used longest ago make room, and come back from the disk."""

import weakref

from .. import tuning
from ..xla.plan import Plan
from ..xla.program import Executable, Interface, Program
from . import compiler, locking, report
from .cache import executables

_programs: weakref.WeakSet[Program] = weakref.WeakSet()


def lazily(plan: Plan, interface: Interface) -> Program:
    """A program whose executable stays on disk until it is needed."""
    return Program(plan, interface, _load)


def admitted(plan: Plan, interface: Interface, executable: Executable) -> Program:
    program = lazily(plan, interface)
    program.loaded = executable
    _admit(program)
    return program


def _load(program: Program) -> Executable:
    name = program.interface.name
    executable = report.timed("loading", "limber::load", lambda: locking.unlocked(executables.load, name))
    report.logger.debug("loading %d nodes from the cache", program.plan.grouping.graph.node_count)
    if executable is None:  # it has been pruned, or damaged
        compiler.wait([future := compiler.submit(program.plan, is_urgent=True)])
        executable = future.result().executable
        report.log.totals["compile"] += 1
    _admit(program)
    return executable


def _admit(program: Program) -> None:
    if tuning.WEIGHT_OF_OPTIMISED * len(_programs) >= tuning.MOST_LOADED:
        left = tuning.MOST_LOADED
        for other in sorted(_programs, key=lambda other: -other.last_used):
            left -= 1 if other.plan.is_draft else tuning.WEIGHT_OF_OPTIMISED
            if left < tuning.WEIGHT_OF_OPTIMISED:
                other.loaded = None
                _programs.discard(other)
    _programs.add(program)
