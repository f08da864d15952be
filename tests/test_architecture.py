"""Rules about the source that import-linter cannot hold."""

import ast
import pathlib

import pytest

import torch_limber

PACKAGE = pathlib.Path(torch_limber.__file__).parent


def private_torch_names(source):
    """The dotted names in `source` that start at `torch` and pass through a private part."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    # An operator's name is part of its public schema, whatever it starts with.
    ours = [name for name in names if name.startswith("torch.") and not name.startswith("torch.ops.")]
    return [name for name in ours if any(part[:1] == "_" and part[-2:] != "__" for part in name.split("."))]


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("torch._C.x()", True),
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch import _refs", True),
        ("torch.ops.aten._softmax, torch.__version__, x._form", False),
    ],
)
def test_private_names_are_recognised(source, is_private):
    assert bool(private_torch_names(source)) == is_private


def test_private_pytorch_names_appear_only_in_torch_internals():
    paths = [path for path in PACKAGE.rglob("*.py") if "torch_internals" not in path.parts]
    found = {str(path.relative_to(PACKAGE)): private_torch_names(path.read_text()) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}
