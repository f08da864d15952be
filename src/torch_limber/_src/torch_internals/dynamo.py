"""Making Dynamo leave some frames, and all that they call, to the interpreter. Nothing here imports it."""

from collections.abc import Callable
from typing import Any

import torch

from .imports import when_imported


class _Met(BaseException):
    """Ends a trace. Dynamo would turn an `Exception` into a graph break, or into an error of its own."""


def step_aside(folder: str, holds_ours: Callable[[Any], bool], is_ours: Callable[[Any], bool]) -> None:
    """Skips code from `folder`, calls with an argument that `holds_ours`, and code whose trace meets one that is."""
    when_imported("torch._dynamo", lambda: _patch(folder, holds_ours, is_ours))


def _patch(folder: str, holds_ours: Callable[[Any], bool], is_ours: Callable[[Any], bool]) -> None:
    from torch._dynamo.convert_frame import CatchErrorsWrapper
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
    from torch._dynamo.variables.builder import VariableBuilder

    convert, build, compile_graph = (
        CatchErrorsWrapper.__call__,
        VariableBuilder.__call__,
        OutputGraph.call_user_compiler,
    )
    # With `fullgraph=True`, PyTorch 2.13 raises after a call in which it counted no compiled frame.
    set_count = getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", lambda _: -1)
    met: set[Any] = set()

    def skip(for_good: bool) -> Any:
        if set_count(-1) >= 0:
            set_count(1)
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=for_good)

    def convert_frame(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._torchdynamo_orig_backend, "_export", False):
            return convert(self, frame, *args, **kwargs)
        code = frame.f_code
        if code.co_filename.startswith(folder):
            return skip(for_good=True)
        if code in met or any(map(holds_ours, frame.f_locals.values())):
            return skip(for_good=False)
        try:
            return convert(self, frame, *args, **kwargs)
        except _Met:
            met.add(code)
            return skip(for_good=False)

    def build_variable(self: Any, value: Any) -> Any:
        if is_ours(value) and not self.tx.output.export:
            raise _Met
        return build(self, value)

    def call_user_compiler(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        examples = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if any(map(is_ours, examples)) and not self.export:
            raise _Met
        return compile_graph(self, module, *args, **kwargs)

    CatchErrorsWrapper.__call__ = convert_frame  # type: ignore[method-assign]
    VariableBuilder.__call__ = build_variable  # type: ignore[method-assign]
    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign, assignment]
