"""Switches, read once on import."""

import os

MODES = ("", "eager", "poison")

mode = os.environ.get("LIMBER_DEBUG", "")
if mode not in MODES:
    raise ValueError(f"LIMBER_DEBUG={mode!r} is not a debugging mode: set it to 'eager' or 'poison', or unset it")

#: Whether every graph is verified before it is lowered. The tests turn this on.
verify = bool(mode)

#: Whether limber may change settings of the whole process to make its steps quicker.
tunes_process = os.environ.get("LIMBER_TUNE_PROCESS") != "0"
