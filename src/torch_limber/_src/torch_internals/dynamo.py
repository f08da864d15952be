"""Making Dynamo capture a device's tensors, hand their graphs to that device, and step aside where it cannot.

Nothing here imports Dynamo.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from operator import attrgetter
from types import CodeType
from typing import Any, Protocol

import torch
from torch.fx import GraphModule
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

from .. import interrupts
from . import higher_order, patches, patching

Compiled = Callable[..., object]


class Declined(BaseException):
    """Why a frame is left to the interpreter. Dynamo would turn an `Exception` into a graph break, or into its own."""


class _Met(BaseException):
    """Ends a capture that has met the device, so that it starts again with the device's settings."""


class _Capture:
    """One that is under way for the device."""

    def __init__(self) -> None:
        self.shown: dict[int, torch.Tensor] = {}
        #: The equalities between sizes that its guards ensure.
        self.guarded: set[Hashable] = set()


class Device(Protocol):
    #: The classes that are captured as plain tensors.
    tensors: Collection[type]
    #: The package whose code is never captured.
    package: str
    folder: str
    #: The attribute of a tensor that is the same text for two only if their unknown lengths are equal.
    length_name: str

    def is_ours(self, value: object) -> bool: ...
    def is_given(self, variables: Mapping[str, object]) -> bool:
        """A quick look at a frame's variables, which may raise `Declined`. What it misses is found by capturing."""

    def watcher(self) -> str | None:
        """What has to see each operator now, if anything does. No graph would be replayed then."""

    def shown(self, tensor: torch.Tensor) -> torch.Tensor:
        """What Dynamo is to take one of the device's tensors for: itself, or another if its length is unknown."""

    def compile(self, module: GraphModule) -> Compiled: ...
    def declined(self, code: CodeType, reason: str) -> None: ...


def serve(device: Device) -> None:
    patching.when_imported(patches.DYNAMO.after, lambda: _patch(device))


def see_through(mode: type[TorchFunctionMode]) -> None:
    """Has Dynamo take a mode for one that passes every call on."""
    vars(mode.__torch_function__)["_torchdynamo_inline"] = BaseTorchFunctionMode.__torch_function__


def _patch(device: Device) -> None:
    from torch._dynamo import config, trace_rules
    from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.source import AttrSource
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
    from torch._dynamo.variables.builder import VariableBuilder

    # With `fullgraph=True`, PyTorch 2.13 raises after a call in which it counted no compiled frame.
    set_count = getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", lambda _: -1)
    #: Why each code could not be captured, by the devices of its arguments: with others it may well be.
    failures: weakref.WeakKeyDictionary[CodeType, dict[Hashable, str]] = weakref.WeakKeyDictionary()
    for_device: list[_Capture] = []

    def skip(for_good: bool) -> ConvertFrameReturn:
        if set_count(-1) >= 0:
            set_count(1)
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=for_good)

    def convert_frame(
        convert: Callable[..., Any], self: CatchErrorsWrapper, frame: Any, *args: Any
    ) -> ConvertFrameReturn:
        code, variables = frame.f_code, frame.f_locals
        if getattr(self._torchdynamo_orig_backend, "_export", False):
            return convert(self, frame, *args)
        if code.co_filename.startswith(device.folder):
            return skip(for_good=True)
        try:
            is_given = device.is_given(variables)
            case = is_given, *[value.device for value in variables.values() if type(value) is torch.Tensor]
            if reason := failures.get(code, {}).get(case):
                raise Declined(reason)
            if is_given and higher_order.is_wrapper(code):
                raise Declined("")  # nobody has asked for it
            if not is_given:
                with contextlib.suppress(_Met):
                    return convert(self, frame, *args)
            if reason := device.watcher():
                raise Declined(reason)
            with compile_lock, config.patch(capture_dynamic_output_shape_ops=True):
                for_device.append(_Capture())
                try:
                    converted = convert(self, frame, *args)
                    if converted.guarded_code is None and not trace_rules.check(code):
                        device.declined(code, "Dynamo captures none of it: TORCH_LOGS=graph_breaks may say why")
                    return converted
                except interrupts.unless_signalled(Exception, Declined) as error:
                    reason = str(error) if type(error) is Declined else _summary(error)
                    raise Declined(failures.setdefault(code, {}).setdefault(case, reason)) from None
                finally:
                    for_device.pop()
        except Declined as reason:
            device.declined(code, str(reason))
            return skip(for_good=False)

    def wrap_value(wrap: Callable[..., Any], self: VariableBuilder, value: object) -> object:
        if self.tx.output.export or not device.is_ours(value):
            return wrap(self, value)
        if not for_device:
            raise _Met
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Declined("it uses a size that only the device knows")
        if not isinstance(value, torch.Tensor):
            return wrap(self, value)
        capture, output = for_device[-1], self.tx.output
        if id(value) not in capture.shown:
            capture.shown[id(value)] = device.shown(value)
        shown = capture.shown[id(value)]
        if shown is value:
            return self.wrap_tensor(value)
        name = functools.reduce(AttrSource, device.length_name.split("."), self.source)
        install_guard(name.make_guard(GuardBuilder.EQUALS_MATCH))
        if shown in output.side_effects:
            raise Declined("it reaches one tensor, whose size only the device knows, in two ways")
        marks = {
            "_dynamo_unbacked_indices": {0},
            "_dynamo_shape_ids": {0: attrgetter(device.length_name)(value) or None},
        }
        vars(shown).update(marks)
        before, variable = _equalities(output), self.wrap_tensor(shown)
        capture.guarded |= _equalities(output) - before
        return variable

    def call_user_compiler(
        compile_graph: Callable[..., Any], self: OutputGraph, module: GraphModule, *args: Any
    ) -> Compiled:
        examples = torch.utils._pytree.tree_leaves([example(node) for node in module.graph.nodes])
        if self.export or not any(map(device.is_ours, examples)):
            return compile_graph(self, module, *args)
        if not for_device:
            raise _Met
        # Where two such sizes are broadcast, Dynamo takes them to be equal. One of them may be 1.
        if _equalities(self) - for_device[-1].guarded:
            raise Declined("Dynamo would assume that sizes which only the device knows are equal")
        return device.compile(module)

    patching.apply(
        patches.DYNAMO,
        __call__=patching.around(convert_frame),
        _wrap=patching.around(wrap_value),
        call_user_compiler=patching.around(call_user_compiler),
        infer_subclass_type=lambda infer: lambda value: None if type(value) in device.tensors else infer(value),
        # Without this, `torch.tensor(data, device=...)` makes a real tensor among the fake ones.
        avoid_device_init=lambda avoids: property(lambda self: bool(for_device) or avoids.fget(self)),
    )
    trace_rules.add(device.package)


def _summary(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"Dynamo raised {type(error).__name__}: {line:.80}"


def _equalities(output: Any) -> set[Hashable]:
    """What a capture has assumed to be equal among sizes that it cannot know."""
    asserts = output.shape_env.deferred_runtime_asserts
    return {fact.expr for facts in asserts.values() for fact in facts if fact.expr.is_Equality}


def is_guard(code: CodeType) -> bool:
    """Whether some code is what Dynamo writes to check a frame's sizes."""
    return (code.co_filename, code.co_name) == ("<string>", "guard")


def example(node: torch.fx.Node) -> object:
    return node.meta.get("example_value")


def starts_differentiating(target: object) -> bool:
    """Whether a node's target enters a level of forward mode, or of `torch.func.grad` and its kin."""
    return getattr(target, "__name__", None) in ("_enter_dual_level", "_grad_increment_nesting")


def is_operator(target: object) -> bool:
    """Whether a node's target is one of PyTorch's own or torchvision's, which does nothing but call operators."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() == "flex_attention"
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith(("aten.", "prims.", "torchvision."))
    module = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    return module.partition(".")[0] in ("torch", "_operator", "operator", "math", "builtins", "einops")
