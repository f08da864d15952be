"""Where in the user's code something happened."""

import contextlib
import os
import sys
from types import CodeType, FrameType
from typing import TypeAlias

import torch

#: A code object and an instruction in it: cheaper to take than a line number.
Site: TypeAlias = tuple[CodeType, int]

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
)
_is_library: dict[str, bool] = {}


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def here() -> Site:
    """The innermost caller outside PyTorch and limber."""
    frame: FrameType = sys._getframe(1)
    while True:
        name = frame.f_code.co_filename
        inside = _is_library.get(name)
        if inside is None:
            inside = _is_library[name] = is_library(name)
        if not inside or (caller := frame.f_back) is None:
            return frame.f_code, frame.f_lasti
        frame = caller


def describe(site: Site) -> str:
    code, instruction = site
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"
