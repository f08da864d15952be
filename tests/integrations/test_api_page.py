import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from documented import DOCS

import torch_limber

PAGE = (DOCS / "api.md").read_text()
#: The demo is a command, and has no names to offer.
MODULES = {module.name for module in pkgutil.iter_modules(torch_limber.__path__)} - {"_src", "__main__", "demo"}
SUBMODULES = [f"torch_limber.{name}" for name in sorted(MODULES)]


def listed(heading):
    """The names in the first column of a section's table."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(\w+)", cell)}


@pytest.mark.parametrize("name", ["torch_limber", "torch.limber", *SUBMODULES])
def test_the_page_lists_just_the_public_names(name):
    if name == "torch_limber.lightning":
        pytest.importorskip("lightning")
    module = torch.limber if name == "torch.limber" else importlib.import_module(name)
    assert listed(name) == set(module.__all__)
    assert all(hasattr(module, public) for public in module.__all__)


def test_the_page_lists_every_variable():
    source = "".join(path.read_text() for path in Path(torch_limber.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\bLIMBER_[A-Z_]+", source)) <= listed("Environment and command line")
