"""One small rule for each operator, a file for each family. Padded arrays go in and come out."""

import importlib
import pkgutil

from .rule import BINDINGS, RULES, Rule

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

#: The rules that come with limber, as opposed to a user's own kernels.
BUILT_IN = frozenset(RULES)

__all__ = ["BINDINGS", "BUILT_IN", "RULES", "Rule"]
