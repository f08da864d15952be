"""PyTorch's autograd engine, run on the calling thread, so that backward records on that thread's tape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from ..threads import context
from . import gathering, leaves, patches, patching, pauses, pinning
from .autograd import Roots


class Request(NamedTuple):
    """A backward pass that has been asked for."""

    #: Takes the arguments of the engine's `run_backward`.
    engine: Callable[..., Any]
    roots: Any
    gradients: Sequence[torch.Tensor | None]
    keeps_graph: bool
    #: The tensors that it is for, unless it is for every leaf; and whether their gradients are to be returned.
    inputs: Sequence[Any]
    returns: bool
    allows_unused: bool

    def run(self) -> Any:
        return self.engine(self.roots, self.gradients, self.keeps_graph, False, self.inputs, self.allows_unused)

    def answer(self, gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...] | None:
        """What the engine would return, if these were the gradients of the inputs."""
        if not self.allows_unused and (unused := [place for place, one in enumerate(gradients) if one is None]):
            raise RuntimeError(_UNUSED.format(unused[0]))
        return gradients if self.returns else None

    def around(self, job: Callable[[], object]) -> None:
        """Does a job as if the engine were running this pass."""
        root = pauses.carrying(job, [get_gradient_edge(root).node for root in self.roots])
        self._replace(roots=(root,), gradients=(torch.ones_like(root),), inputs=()).run()


#: Called with its roots as a backward pass begins, unless it is inside another.
before_backward: list[Callable[[Roots], None]] = []
#: Each is given the tensors whose gradients are asked for, and whether those go to `.grad`. It may give others.
rewriting_inputs: list[Callable[[tuple[torch.Tensor, ...], bool], tuple[torch.Tensor, ...]]] = []

_UNUSED = """\
The differentiated Tensor at index {} appears to not have been used in the graph. Set allow_unused=True if this is the \
desired behavior."""
_NOT_ON_CUDA = """\
Once torch_limber is imported, PyTorch cannot run backward on torch.cuda tensors (pytorch#161129).
To train on limber, move the model and the data with .to("limber"). For Trainer and Accelerate, set the variable \
ACCELERATE_TORCH_DEVICE=limber. For Lightning, pass strategy=torch_limber.lightning.LimberStrategy().
To train on torch.cuda, leave out the import."""


class _Engine:
    around: Callable[[Request], Any] = staticmethod(Request.run)

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        is_outermost = torch._C._current_graph_task_id() < 0
        for callback in before_backward if is_outermost else ():
            callback(args[0] if args else kwargs["tensors"])
        accumulates, has_inputs = kwargs.get("accumulate_grad", False), len(args) > 4 and bool(args[4])
        for rewrite in rewriting_inputs if has_inputs else ():
            args = *args[:4], rewrite(args[4], accumulates), *args[5:]
        this = leaves.Reach(accumulates and not (has_inputs or kwargs.get("inputs")))
        is_ordinary = len(args) > 4 and not args[3] and not kwargs.get("disallow_implicit_grad_accumulation")
        if is_ordinary and this.fills_every_leaf:
            this = leaves.to_every_leaf(args[0])
            args = *args[:4], this.inputs, *args[5:]
        is_compiled, context.has_new_grad_setter = context.has_new_grad_setter, False
        if not is_ordinary or not is_outermost or is_compiled or this.inputs:
            return gathering.apart(functools.partial(self._run, this, args, kwargs))
        allows_unused = args[5] if len(args) > 5 else kwargs.get("allow_unreachable", False)
        others = {name: value for name, value in kwargs.items() if name != "allow_unreachable"}

        def engine(*given: Any) -> Any:
            return gathering.apart(functools.partial(self._run, this, given, others))

        return self.around(Request(engine, args[0], args[1], args[2], args[4], not accumulates, allows_unused))

    def _run(self, this: leaves.Reach, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_threads, outer = torch._C._is_multithreading_enabled(), context.reach
        try:
            context.reach = this
            torch._C._set_multithreading_enabled(False)
            with pinning.in_backward():
                return self._engine.run_backward(*args, **kwargs)
        except RuntimeError as error:
            if "INTERNAL ASSERT" in str(error) and "stream" in str(error) and torch.cuda.is_initialized():
                raise RuntimeError(_NOT_ON_CUDA) from error
            raise
        finally:
            torch._C._set_multithreading_enabled(has_threads)
            context.reach = outer


def install() -> None:
    patching.apply(patches.ENGINE, _execution_engine=_Engine)
    leaves.note_node_hooks()


def around_backward(function: Callable[[Request], Any]) -> None:
    """Hands over each outermost pass that makes no graph and follows no compiled call."""
    _Engine.around = staticmethod(function)
