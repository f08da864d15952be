"""Keeps XLA from the rewrites and fusions that it gets wrong. `faults` lists them, and the rest is the machinery."""

from . import barriers
from .faults import EVERYWHERE, ON_THE_CPU, extremes_with_nan, rounded, stored
from .rewriting import Guard, guarded

__all__ = ["EVERYWHERE", "ON_THE_CPU", "Guard", "barriers", "extremes_with_nan", "guarded", "rounded", "stored"]
