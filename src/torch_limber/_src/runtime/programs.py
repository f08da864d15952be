"""The programs of one graph: those that it has, those that are on order, and what is lost for want of others."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from .. import caches, debug, interrupts, tuning
from ..graph.key import Graph
from ..policy import budget
from ..policy.tightening import Saving
from ..sites import Site
from ..xla import backend
from ..xla.plan import Capacities, Plan
from ..xla.program import Program
from . import compiler, loaded, report
from .cache.archive import Archive


class Reason(NamedTuple):
    """Why a program was ordered, for `explain`."""

    why: str
    site: Site


class _Order(NamedTuple):
    plan: Plan
    future: concurrent.futures.Future[compiler.Built]
    reason: Reason
    #: When it takes over, on the budget's clock.
    ready_at: float
    #: The account that paid for it. None if a cut is waiting for it.
    account: budget.Account | None


class Programs:
    """A compile's end changes nothing here, so no choice depends on how long one takes. Only `collect` does."""

    def __init__(self, graph: Graph, label: Hashable = ()) -> None:
        """`label` tells apart the sets of one graph on disk."""
        self.graph, self._archive = graph, Archive(graph, label)
        #: From the cheapest to the dearest.
        self.ready: list[Program] = [loaded.lazily(*entry) for entry in self._archive.load()]
        self.orders: dict[Hashable, _Order] = {}
        self._accounts: dict[Hashable, budget.Account] = {}
        self._earlier = len(self.ready)
        #: The best guess at how much one more has to compile.
        self.bulk = max([graph.bulk, *(program.bulk for program in self.ready)])
        self.has_checks = any(program.interface.checks for program in self.ready)

    def order(self, name: Hashable, plan: Plan, reason: Reason, account: budget.Account | None = None) -> None:
        if name not in self.orders:
            price = budget.price(self.bulk, plan.is_draft)
            future = compiler.submit(plan, is_urgent=account is None)
            self.orders[name] = _Order(plan, future, reason, budget.ready_at(price) if account else 0, account)
            budget.spend(0 if account else price)

    def lose(
        self, name: Hashable, seconds: float, wanted: Callable[[], tuple[Plan | None, Reason]], is_draft: bool = False
    ) -> None:
        """Charges a loss to the program of that name, and orders it in the background once it has paid."""
        if self.orders:
            return
        if (account := self._accounts.get(name)) is None:
            account = budget.Account(budget.price(self.bulk, is_draft), self._earlier)
            caches.keep_latest(self._accounts, name, account)
        if account.lose(seconds):
            plan, reason = wanted()
            if plan:
                self.order(name, plan, reason, account)
            else:
                del self._accounts[name]

    def ran_as_draft(self, program: Program, site: Site) -> None:
        wanted = functools.partial(_optimised, program.plan, site)
        self.lose(program.interface.name, program.lost_as_draft, wanted)

    def charge_padding(self, plan: Plan, savings: Iterable[Saving], site: Site, times: int = 1) -> None:
        """Charges what some equal runs of a plan have lost against tighter ones."""
        price = times * backend.target().prices.element
        for rooms, tight, saving in savings:
            self.lose(("tight", rooms), saving * price, functools.partial(_tightened, plan, tight, site))

    def collect(self, everything: bool = False) -> None:
        """Takes in the programs whose time has come, and waits for any that is late."""
        for name, order in list(self.orders.items()):
            if everything or order.ready_at <= budget.clock:
                if not order.future.done():
                    compiler.wait([order.future])
                with interrupts.deferred():
                    if self.orders.get(name) is order:
                        del self.orders[name]
                        self._take(order, order.future.exception())

    def _take(self, order: _Order, error: BaseException | None) -> None:
        if error is None:
            built = order.future.result()
            program = loaded.admitted(order.plan, built.interface, built.executable)
            report.made(program, *order.reason, built.was_compiled, built.seconds)
            self._keep(program)
        elif order.account is None or debug.verify:
            raise error
        else:
            order.account.close()
            report.log.note("failed compile", f"{error!s:.100}", order.reason.site)

    def _keep(self, program: Program) -> None:
        others = (other for other in self.ready if other.plan._replace(is_draft=False) != program.plan)
        recent = sorted(others, key=lambda other: -other.last_used)[: tuning.MOST_PROGRAMS - 1]
        self.ready = sorted([program, *recent], key=lambda other: other.work)
        self._accounts = {name: account for name, account in self._accounts.items() if account.is_closed}
        self._earlier, self.bulk = self._earlier + 1, program.bulk
        self.has_checks |= bool(program.interface.checks)
        self._archive.store(self.ready)


def _tightened(plan: Plan, tight: Capacities, site: Site) -> tuple[Plan, Reason]:
    return plan._replace(capacities=tight, is_draft=False), Reason("padding that had been wasted", site)


def _optimised(draft: Plan, site: Site) -> tuple[Plan, Reason]:
    return draft._replace(is_draft=False), Reason("a draft that kept running", site)
