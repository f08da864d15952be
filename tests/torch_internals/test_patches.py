"""The table of patches is complete, fits the installed releases, and notices when it does not."""

import importlib
import json
import re
import sys
import types

import pytest
import torch
from documented import DOCS
from support import DEV, in_new_process, noise

from torch_limber._src.torch_internals import patches, patching
from torch_limber._src.torch_internals.patching import Patch, absent, computes, optional, takes

TABLE = {name: row for name, row in vars(patches).items() if isinstance(row, Patch)}


@pytest.mark.parametrize("name", TABLE)
def test_each_row_is_applied(name):
    pytest.importorskip(TABLE[name].after)
    if name == "LIGHTNING_MEMORY":
        importlib.import_module("torch_limber.lightning")
    assert TABLE[name].is_applied


def test_the_docs_list_each_row():
    def cells(row):
        names = dict.fromkeys(target.partition(":")[2] for target in row.targets)
        more = f" and {len(names) - 2} more" if len(names) > 3 else ""
        shown = ", ".join(f"`{name}`" for name in [*names][: 2 if more else 3])
        return f"| {shown}{more} | {row.reason} | {row.loss or 'the import is refused'} |"

    rows = re.findall(r"^\| `.*", (DOCS / "patches.md").read_text(), re.M)
    assert rows == list(map(cells, TABLE.values()))


def test_nothing_in_pytorch_is_replaced_but_what_the_table_lists():
    program = """
        import json, sys, torch._dynamo.compiled_autograd, torch.nn.attention.flex_attention, torch.utils.checkpoint

        def everything():
            owners = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
            owners += [kind for module in owners for kind in vars(module).values() if type in type(kind).__mro__]
            return {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}

        before = everything()
        import torch_limber
        after = everything()
        is_code = lambda value: callable(value) or hasattr(type(value), "__get__")
        print(json.dumps([key[1] for key, old in before.items() if is_code(old) and after.get(key) is not old]))
    """
    replaced = set(json.loads(in_new_process(program, imports="torch")))
    listed = {re.split("[:.]", target)[-1] for row in TABLE.values() for target in row.targets}
    by_pytorch = {"name", "__str__", "__repr__"}  # it renames a member of one of its own enums for the device
    assert len(replaced) > 30 and replaced <= listed | by_pytorch


def test_each_function_of_the_accelerator_api_is_replaced_or_known_to_work():
    names = {name.removeprefix("_accelerator_") for name in vars(torch._C) if name.startswith("_accelerator_")}
    replaced = {target.partition("_accelerator_")[2] for target in patches.ACCELERATOR.targets}
    working = {"getAccelerator", "getDeviceIndex", "exchangeDevice", "maybeExchangeDevice"}
    assert {
        name for name in names - replaced - working if "hooks_" not in name and "AllocatorSettings" not in name
    } == set()


@pytest.mark.skipif(not hasattr(torch.accelerator, "random"), reason="it came with PyTorch 2.14")
def test_the_accelerators_random_state_is_the_devices():
    torch.manual_seed(7)
    torch.rand(2, device=DEV)
    assert torch.accelerator.random.initial_seed() == 7
    assert torch.equal(torch.accelerator.random.get_rng_state(), torch.limber.get_rng_state())


@pytest.fixture
def library(monkeypatch):
    class Tool:
        @staticmethod
        def twice(x):
            return 2 * x

    module = types.ModuleType("some_library")
    module.Tool, module.half = Tool, lambda x: x / 2
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


plus_one = patching.around(lambda original, x: original(x) + 1)


def test_a_patch_changes_its_targets_and_skips_an_optional_one(library):
    targets = {"Tool.twice": takes("x"), "half": takes("..."), "new": absent, "gone": optional(callable)}
    patch = Patch("", {f"some_library:{name}": expected for name, expected in targets.items()})
    patching.apply(patch, twice=plus_one, half=plus_one, gone=plus_one, new=patching.to(5))
    assert (library.Tool().twice(2), library.half(2), library.new) == (5, 2, 5)
    assert patch.is_applied and not hasattr(library, "gone")


@pytest.mark.parametrize(("name", "expected"), [("half", takes("x, y")), ("half", absent), ("gone", callable)])
def test_a_changed_target_leaves_all_alone_and_is_named(library, name, expected):
    targets = {"some_library:Tool.twice": takes("x"), f"some_library:{name}": expected}
    with pytest.warns(UserWarning, match=f"some_library:{name} .* So it is slower"):
        patching.apply(patch := Patch("", targets, loss="it is slower"), twice=plus_one)
    with pytest.raises(ImportError, match=f"some_library:{name} .* answers are right"):
        patching.apply(Patch("answers are right", targets), twice=plus_one)
    assert library.Tool.twice(2) == 4 and not patch.is_applied


def test_a_patch_waits_for_its_module(tmp_path, monkeypatch):
    (tmp_path / "later_library.py").write_text("def half(x):\n    return x / 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    patching.apply(Patch("", {"later_library:half": takes("x")}, after="later_library"), half=plus_one)
    assert "later_library" not in sys.modules
    assert importlib.import_module("later_library").half(2) == 2


def formula(a, b):
    return a * 0.9 + b


def the_same_formula(a, b):
    return (a * 0.9) + b  # written otherwise


def another_number(a, b):
    return a * 0.8 + b


def another_operator(a, b):
    return a * 0.9 - b


def test_a_change_in_arithmetic_is_noticed():
    is_same = computes(patching.digest_of(formula))
    assert list(map(is_same, (the_same_formula, another_number, another_operator))) == [True, False, False]


@pytest.mark.long
def test_with_every_speed_up_turned_off_training_gives_the_same_answers():
    program = """
        import copy, warnings, wrapt

        def break_optional_rows(patches):
            for row in vars(patches).values():
                if isinstance(row, patches.Patch) and row.loss:
                    row.targets = dict.fromkeys(row.targets, lambda found: False)

        wrapt.register_post_import_hook(break_optional_rows, "torch_limber._src.torch_internals.patches")
        with warnings.catch_warnings(record=True) as warned:
            import torch_limber, torch._dynamo.compiled_autograd
        assert sum("was not written for" in str(warning.message) for warning in warned) > 10

        def train(model, device):
            optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model, backend="eager")
            for call in (model, model, model, compiled, compiled):
                optimizer.zero_grad()
                call(torch.ones(2, 3, device=device)).tanh().square().sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
            return model.weight.detach().cpu()

        model = torch.nn.Linear(3, 2)
        torch.testing.assert_close(train(copy.deepcopy(model).to(DEV), DEV), train(model, "cpu"))
        print("same")
    """
    assert in_new_process(program, imports="torch").split() == ["same"]


def test_the_guard_names_the_device_and_its_one_stream():
    assert torch.Stream(DEV).device == torch.empty(1, device=DEV).device == torch.device(DEV, 0)
    assert torch.Stream(DEV).stream_id == torch.accelerator.current_device_index() == 0


def test_an_exception_in_backward_arrives_as_itself():
    def refuse(_):
        raise KeyError("from the hook")

    y = noise(3).to(DEV).requires_grad_().sin()
    y.register_hook(refuse)
    with pytest.raises(KeyError, match="from the hook"):
        y.sum().backward()
