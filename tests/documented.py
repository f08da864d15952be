"""Runs the code in the docs, so that a page cannot drift from what works."""

import re
import types
from pathlib import Path

import torch

import torch_limber

DOCS = Path(__file__).parents[1] / "docs"


def follow(heading, page="integrations.md", **names):
    """Runs the first block under a heading, with `names` defined, and returns all that is defined afterwards."""
    page = DOCS / page
    code = re.search(rf"^#+ {re.escape(heading)}\n.*?```python\n(.*?)```", page.read_text(), re.M | re.S)[1]
    names |= {"torch": torch, "torch_limber": torch_limber, "__name__": "recipe"}
    exec(compile(code, f"{page.name}: {heading}", "exec"), names)
    return types.SimpleNamespace(**names)
