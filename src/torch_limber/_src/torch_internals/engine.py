"""PyTorch's autograd engine, run on the calling thread, so that backward records on that thread's tape."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from . import gathering, leaves, patches, patching, pinning
from .autograd import Roots

#: Is given the roots of a pass and a call of the engine, and does the pass.
Around: TypeAlias = Callable[[Roots, Callable[[], object]], object]

#: Called with its roots as a backward pass begins, unless it is inside another.
before_backward: list[Callable[[Roots], None]] = []
#: Each is given the tensors whose gradients are asked for, and whether those go to `.grad`. It may give others.
rewriting_inputs: list[Callable[[tuple[torch.Tensor, ...], bool], tuple[torch.Tensor, ...]]] = []

_NOT_ON_CUDA = """\
Once torch_limber is imported, PyTorch cannot run backward on torch.cuda tensors (pytorch#161129).
To train on limber, move the model and the data with .to("limber"). For Trainer and Accelerate, set the variable \
ACCELERATE_TORCH_DEVICE=limber. For Lightning, pass strategy=torch_limber.lightning.LimberStrategy().
To train on torch.cuda, leave out the import."""


class _Engine:
    around: Around = staticmethod(lambda _roots, run: run())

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
        this = leaves.Pass(accumulates and not (has_inputs or kwargs.get("inputs")))
        is_ordinary = this.fills_every_leaf and len(args) > 4 and not args[3]  # which asks for a graph
        if is_ordinary:
            this = leaves.to_every_leaf(args[0])
            args = *args[:4], this.inputs, *args[5:]
        run = functools.partial(gathering.apart, functools.partial(self._run, this, args, kwargs))
        is_compiled, leaves.local.has_new_grad_setter = leaves.local.has_new_grad_setter, False
        return self.around(args[0], run) if is_ordinary and is_outermost and not is_compiled else run()

    def _run(self, this: leaves.Pass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_threads, outer = torch._C._is_multithreading_enabled(), leaves.local.current
        try:
            leaves.local.current = this
            torch._C._set_multithreading_enabled(False)
            with pinning.in_backward():
                return self._engine.run_backward(*args, **kwargs)
        except RuntimeError as error:
            if "INTERNAL ASSERT" in str(error) and "stream" in str(error) and torch.cuda.is_initialized():
                raise RuntimeError(_NOT_ON_CUDA) from error
            raise
        finally:
            torch._C._set_multithreading_enabled(has_threads)
            leaves.local.current = outer


def install() -> None:
    patching.apply(patches.ENGINE, _execution_engine=_Engine)
    leaves.note_node_hooks()


def around_backward(function: Around) -> None:
    """Hands over each outermost pass that adds to every leaf's `.grad`, makes no graph and follows no compiled call."""
    _Engine.around = staticmethod(function)
