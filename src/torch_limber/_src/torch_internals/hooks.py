"""For hooks and wrappers that all of PyTorch's users go through, so that `torch.compile` captures as it did."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from . import patches, patching
from .operators import Kernel

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def unseen_by_dynamo(wrapper: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Dynamo leaves the function to the interpreter, and treats what it calls as it would have without it."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(wrapper.__code__, strategy)
    return wrapper


def unless_compiled(wrapper: Kernel) -> patching.Change:
    """As `patching.around`, but Dynamo captures the original in the wrapper's place."""

    def change(original: Kernel) -> Kernel:
        new = patching.around(wrapper)(original)
        new.__dict__["_torchdynamo_inline"] = original
        return new

    return change


def inlined_by_dynamo(hook: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Dynamo follows a call to this function. At any other of ours it breaks its graph."""

    def allow(rules: dict[str, type]) -> dict[str, type]:
        from torch._dynamo import trace_rules, variables

        rules[f"{hook.__module__}.{hook.__name__}"] = variables.UserFunctionVariable
        trace_rules.clear_lru_cache()
        return rules

    patching.apply(patches.DYNAMO_RULES, manual_torch_name_rule_map=allow)
    return hook
