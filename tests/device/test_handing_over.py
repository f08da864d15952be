"""A tensor that is saved, moved, copied or handed to other code stays whole, or is refused at once."""

import copy
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed.checkpoint as checkpoints
from support import DEV, assert_like_cpu, noise
from torch import nn

import torch_limber

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated", "ignore:torch.distributed is")


def bad_lookup():
    return noise(3).to(DEV)[torch.tensor([7]).to(DEV)]


def test_a_late_error_leaves_the_last_checkpoint_alone(tmp_path):
    path = tmp_path / "last.pt"
    torch.save([torch.ones(2, device=DEV)], path)
    lost = bad_lookup()
    for contents in ([torch.zeros(2, device=DEV)], {"inside": [lost]}):
        with pytest.raises(IndexError):
            torch.save(contents, path)
        assert torch.load(path)[0].tolist() == [1, 1]


def test_a_file_that_is_open_already_gets_the_values_from_before_the_error(tmp_path):
    state = torch.ones(2).to(DEV)
    bad_lookup()
    state += 1
    with pytest.raises(IndexError), open(tmp_path / "last.pt", "wb") as file:
        torch.save(state, file)
    assert torch.load(tmp_path / "last.pt").tolist() == [1, 1]


def test_a_distributed_checkpoint_is_saved_in_the_background_and_survives_a_late_error(tmp_path):
    state = {"x": noise(3).to(DEV) * 2}
    saving = checkpoints.async_save(state, checkpoint_id=tmp_path, no_dist=True)
    state["x"].zero_()
    saving.result()
    bad_lookup()
    with pytest.raises(BaseException, match="out of"):
        checkpoints.save(state, checkpoint_id=tmp_path, no_dist=True)
    checkpoints.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(state["x"].cpu(), noise(3) * 2)


def test_vars_holds_only_the_users_attributes():
    old, new = (nn.Parameter(torch.full((2,), value, device=DEV)) for value in (1.0, 2.0))
    old.label = "kept"
    assert vars(old) == {"label": "kept"}
    new.__dict__.update(old.__dict__)
    assert (new.label, new.tolist()) == ("kept", [2, 2])
    new.__dict__ = {}
    assert isinstance(new, nn.Parameter) and not hasattr(new, "label") and new.tolist() == [2, 2]


def test_swap_tensors_swaps_the_values():
    a, b = torch.zeros(2, device=DEV), torch.ones(3, device=DEV)
    torch.utils.swap_tensors(a, b)
    assert ((a + 1).tolist(), (b + 1).tolist()) == ([2, 2, 2], [1, 1])


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter, lambda x: x.requires_grad_() * 1])
def test_data_moves_any_tensor_both_ways(make):
    x = make(noise(3))
    needs_grad = x.requires_grad
    for place in (DEV, "cpu", DEV):
        x.data = x.data.to(place)
        assert x.device.type == place and x.requires_grad == needs_grad
        assert torch.equal((x * 2).cpu(), noise(3) * 2)


@pytest.mark.parametrize(
    "fill",
    [
        lambda out: torch.arange(1, 7, out=out),
        lambda out: torch.linspace(1, 6, 6, out=out),
        lambda out: torch.logspace(1, 6, 6, base=2, out=out),
    ],
)
def test_a_range_fills_an_out_of_as_many_elements(fill):
    assert_like_cpu(lambda grid: (fill(grid[:, 2:]), grid), torch.zeros(3, 4))


def test_a_lazy_clone_is_a_copy():
    assert_like_cpu(lambda x: (x[1:]._lazy_clone().add_(1), x), noise(3, 2))


def test_dlpack_is_refused():
    for export in (torch.utils.dlpack.to_dlpack, torch.from_dlpack):
        with pytest.raises(BufferError, match="cpu"):
            export(torch.ones(2, device=DEV))


def test_a_typed_storage_can_be_copied():
    storage = torch.arange(3.0, device=DEV).storage()
    assert [duplicate(storage).cpu().tolist() for duplicate in (copy.deepcopy, copy.copy)] == [[0, 1, 2]] * 2


def test_another_process_gets_a_copy_unless_sharing_was_asked_for():
    layer = nn.Linear(2, 2).to(DEV)
    received = ForkingPickler.loads(ForkingPickler.dumps(layer))
    assert received.weight.device.type == DEV and received.weight.tolist() == layer.weight.tolist()
    with pytest.raises(RuntimeError, match="share_memory"):
        ForkingPickler.dumps(layer.share_memory())
    torch_limber.sync()
