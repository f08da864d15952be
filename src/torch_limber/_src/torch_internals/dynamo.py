"""Making Dynamo leave some frames, and all that they call, to the interpreter. Nothing here imports it."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

_DYNAMO = "torch._dynamo"


class _Met(BaseException):
    """Ends a trace. Dynamo would turn an `Exception` into a graph break, or into an error of its own."""


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._is_searching = name, callback, False

    def find_spec(self, name: str, *_: Any) -> Any:  # type: ignore[override]
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._callback()

        spec.loader.exec_module = exec_module
        return spec


def step_aside(folder: str, holds_ours: Callable[[Any], bool], is_ours: Callable[[Any], bool]) -> None:
    """Skips code from `folder`, calls with an argument that `holds_ours`, and code whose trace meets one that is."""
    patch = functools.partial(_patch, folder, holds_ours, is_ours)
    if _DYNAMO in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _AfterImport(_DYNAMO, patch))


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
