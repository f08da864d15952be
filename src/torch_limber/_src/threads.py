"""All the state that each thread has to itself. Every room may use it, so it imports theirs for annotations alone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from .device.streams import Stream
    from .record.random_state import Generator
    from .runtime.pending import Pending
    from .sizes import Demand, Expr
    from .sizes.tags import Tags
    from .torch_internals.leaves import Reach
    from .torch_internals.settings import Reader


class Context(threading.local):
    # Recording

    #: None until `pending.current` has been called in this thread, as it has in any handler.
    pending: Pending = None  # type: ignore[assignment]
    stream: Stream | None = None
    #: The seconds that `report.timed` has booked.
    booked = 0.0
    #: Whether TorchScript's tracer, interpreter or saver is on the stack.
    is_scripted = False

    # Sizes

    #: Gathers the conditions that are left to the device.
    demands: list[Demand] | None = None
    #: The last questions that were answered with a default.
    doubts: tuple[Expr, ...] = ()
    tags: Tags | None = None

    # Replays

    #: The answers that are taken in place of the settings'; and what is asked of those, with the answers.
    held_settings: dict[Reader, Any] | None = None
    asked_settings: dict[Reader, Any] | None = None
    #: The default generator: the process's, unless `drawing_from` has given the thread another.
    generator: Generator
    #: Is called before a draw from any other generator, and with the default one before all are seeded.
    on_other_generator: Callable[[torch.Generator | None], None] | None = None
    #: Is called before an operator draws on the CPU.
    on_cpu_draw: Callable[[torch.Generator | None], None] | None = None

    # Backward passes

    #: That of the innermost that is running.
    reach: Reach
    #: Whether a `GradSetter` has been made since the last one began.
    has_new_grad_setter = False
    #: How many hooks of any kind have been added, and removed.
    hooks_added = hooks_removed = 0
    #: How many nodes autograd had made at the end of the last pass, and how many hooks had been added.
    graph_start = 0, 0
    #: While a pass is replayed: the nodes that it starts from, and the hooks that have been removed.
    first_nodes: Sequence[torch.autograd.graph.Node] = ()
    hooks_gone: list[object] | None = None


context = Context()
