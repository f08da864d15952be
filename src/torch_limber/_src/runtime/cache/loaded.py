"""The programs that are in memory. Those that were used longest ago make room, and come back from the disk."""

import weakref

from ...xla.plan import Plan
from ...xla.program import Executable, Interface, Program
from . import executables

#: Each executable takes some of the process's mappings, of which Linux allows 65,530.
MOST = 2048
#: An optimised program is compiled in parts, and takes as many mappings as this many drafts.
_OPTIMISED = 4

_programs: weakref.WeakSet[Program] = weakref.WeakSet()


def build(plan: Plan) -> Program:
    return _admit(Program(plan, *executables.build(plan), _again))


def recall(plan: Plan, interface: Interface) -> Program | None:
    executable = executables.load(interface.name)
    return executable and _admit(Program(plan, executable, interface, False, _again))


def _again(program: Program) -> Executable:
    executable = executables.load(program.interface.name) or executables.build(program.plan)[0]
    _admit(program)
    return executable


def _admit(program: Program) -> Program:
    if _OPTIMISED * len(_programs) >= MOST:
        room = MOST
        for other in sorted(_programs, key=lambda other: -other.last_used):
            room -= 1 if other.plan.is_draft else _OPTIMISED
            if room < _OPTIMISED:
                other.unload()
                _programs.discard(other)
    _programs.add(program)
    return program
