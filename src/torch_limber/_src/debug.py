"""Switches, read once on import."""

import os
from typing import Literal

MODES = ("", "check", "eager", "poison")

mode = os.environ.get("LIMBER_DEBUG", "")
if mode not in MODES:
    raise ValueError(f"LIMBER_DEBUG={mode!r} is not a debugging mode: use 'check', 'eager' or 'poison', or unset it")

#: Whether every graph is verified before it is lowered. The tests turn this on.
verify = bool(mode)

#: For the tests, makes every cut run as one "program", in "pieces" or as single "calls". With "haste", every quicker
#: program is ordered at once, and takes over at the next cut.
unit: Literal["program", "pieces", "calls", "haste"] | None = None

#: Whether limber may change settings of the whole process to make its steps quicker.
tunes_process = os.environ.get("LIMBER_TUNE_PROCESS") != "0"
