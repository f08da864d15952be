"""Applies the rows of `patches.py`, each after checking that the library still is what the row expects."""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import sys
import warnings
import zlib
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeAlias

import torch
import wrapt

#: What is found where a target does not exist.
MISSING: Any = object()
#: Says whether what was found at a target is what limber was written for.
Expectation: TypeAlias = Callable[[Any], bool]
#: From what was found at a target, makes what takes its place.
Change: TypeAlias = Callable[[Any], Any]


@dataclasses.dataclass(eq=False)
class Patch:
    """One thing that limber changes in another library, or relies on there. All of its targets change, or none."""

    reason: str
    #: What is expected at each target, which is written "module:Class.name".
    targets: Mapping[str, Expectation]
    #: What users lose if a target has changed. With None, answers depend on the patch, and the import is refused.
    loss: str | None = None
    #: The patch waits until something else imports this module.
    after: str = "torch"
    #: Whether modules that have already run `from ... import` for a target get the new function too.
    is_imported_by_name: bool = False
    is_applied: bool = dataclasses.field(default=False, init=False)


def apply(patch: Patch, **changes: Change) -> None:
    """Checks a patch's targets, and changes those that are named in `changes`, by the last part of their names."""
    assert changes.keys() <= {_split(target)[1] for target in patch.targets}, f"no such target among {[*changes]}"
    when_imported(patch.after, functools.partial(_apply_now, patch, changes))


def when_imported(module: str, callback: Callable[[], object]) -> None:
    wrapt.register_post_import_hook(lambda _: callback(), module)


def to(new: object) -> Change:
    """A change that has no use for what was there."""
    return lambda _: new


def around(wrapper: Callable[..., Any]) -> Change:
    """A change that has `wrapper` called in a function's place, with that function as its first argument."""
    return lambda original: functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _apply_now(patch: Patch, changes: Mapping[str, Change]) -> None:
    found = {target: find(target) for target in patch.targets}
    if changed := [target for target, is_expected in patch.targets.items() if not is_expected(found[target])]:
        message = f"limber was not written for this release's {', '.join(changed)} (PyTorch is {torch.__version__})."
        if patch.loss is None:
            raise ImportError(f"{message} It needs that so that {patch.reason}. Upgrade limber, or downgrade that.")
        warnings.warn(f"{message} So {patch.loss}.", stacklevel=1)
        return
    for target, original in found.items():
        path, name = _split(target)
        if name in changes and (original is not MISSING or patch.targets[target] is absent):
            owner, new = pkgutil.resolve_name(path), changes[name](original)
            is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod | BuiltinFunctionType)
            setattr(owner, name, staticmethod(new) if is_static and isinstance(owner, type) else new)
            for module in list(sys.modules.values()) if patch.is_imported_by_name else ():
                if isinstance(module, ModuleType) and vars(module).get(name) is original:
                    setattr(module, name, new)
    patch.is_applied = True


def find(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (AttributeError, ImportError):
        return MISSING


def _split(target: str) -> tuple[str, str]:
    """The path of a target's owner, and its own name."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return f"{module}:{owner}", name


# Expectations


def takes(parameters: str) -> Expectation:
    """A Python function with these parameters. After "...", more may follow."""
    names = parameters.replace(",", " ").split()
    count = len(names) - 1 if names[-1:] == ["..."] else None
    return lambda found: inspect.isfunction(found) and [*inspect.signature(found).parameters][:count] == names[:count]


def is_a(kind: type) -> Expectation:
    return lambda found: isinstance(found, kind)


def absent(found: Any) -> bool:
    """A name that the patch adds."""
    return found is MISSING


def optional(expectation: Expectation) -> Expectation:
    """A target that only some releases have. Without it there is nothing to patch."""
    return lambda found: found is MISSING or expectation(found)


def computes(digest: int) -> Expectation:
    """A Python function whose body has this `digest_of`, for one whose arithmetic limber repeats."""
    return lambda found: inspect.isfunction(found) and digest_of(found) == digest


def digest_of(function: Callable[..., Any]) -> int | None:
    """A checksum of a function's body. Comments, messages, formatting and the release of Python do not count."""
    try:
        [definition] = ast.parse(inspect.getsource(function)).body
    except OSError:  # a frozen application has no source
        return None
    nodes = [node for statement in definition.body for node in ast.walk(statement)]  # type: ignore[attr-defined]
    words = [(type(node).__name__, *(getattr(node, field, "") for field in ("id", "attr", "arg"))) for node in nodes]
    numbers = [node.value for node in nodes if isinstance(node, ast.Constant) and not isinstance(node.value, str)]
    return zlib.crc32(repr((words, numbers)).encode())
