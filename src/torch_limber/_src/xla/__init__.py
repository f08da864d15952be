"""From a graph and a plan to an XLA executable: the rules, the lowering that calls them, and the back end."""

from . import checks, rules
from .rule import BINDINGS, RULES, Rule

__all__ = ["BINDINGS", "RULES", "Rule", "checks", "rules"]
