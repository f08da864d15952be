"""Where in the user's code something happened."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeAlias

import torch

#: A code object and an instruction in it: cheaper to take than a line number.
Site: TypeAlias = tuple[CodeType, int]

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(str(importlib.util.find_spec("jax").origin)) + os.sep,  # type: ignore[union-attr]
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    "<eval_with_key>",  # the code that torch.fx writes for a graph
)


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


class _Verdicts(dict[str, bool]):
    def __init__(self, judge: Callable[[str], bool]) -> None:
        self._judge = judge

    def __missing__(self, filename: str) -> bool:
        return self.setdefault(filename, self._judge(filename))


_INSTALLED = re.compile(r"\S*(site|dist)-packages/")
_is_library = _Verdicts(is_library)
_is_installed = _Verdicts(lambda name: is_library(name) or bool(_INSTALLED.search(name)))


def here(skip: int = 1) -> Site:
    """The innermost caller outside PyTorch, JAX and limber. The first `skip` frames are known to be inside."""
    frame: FrameType = sys._getframe(skip)
    while _is_library[(code := frame.f_code).co_filename] and (caller := frame.f_back):
        frame = caller
    return code, frame.f_lasti


def own_line() -> Site:
    """The innermost caller outside all installed packages. It may be many frames up, so few calls ask for it."""
    frame: FrameType = sys._getframe(2)
    while _is_installed[(code := frame.f_code).co_filename] and (caller := frame.f_back):
        frame = caller
    return code, frame.f_lasti


def shortened(text: str) -> str:
    """With each path from its package on, or from the working directory."""
    return _INSTALLED.sub("", text).replace(f" {os.path.join(os.getcwd(), '')}", " ")


def describe(site: Site) -> str:
    code, instruction = site
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
