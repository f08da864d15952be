"""Copies, pickles and files keep values, strides and sharing."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from support import DEV, counting, noise, nothing_runs, to_host
from torch import nn

import torch_limber


def family(device):
    """Tensors of many kinds, some of which share a storage."""
    base, wave = noise(4, 6).to(device) + 1, noise(3, dtype=torch.complex64).to(device)
    labelled = torch.ones(2, device=device, requires_grad=True)
    labelled.label = "kept"
    return {
        "base": base,
        "window": base.t()[1::2, 1:],
        "repeated": base[0].expand(2, 6),
        "image": noise(2, 3, 2, 2).to(device, memory_format=torch.channels_last),
        "selection": base[base[:, 0] > 0].t(),
        "conjugate": wave.conj(),
        "negative": wave.clone().conj().imag,
        "flags": base > 0,
        "brain": base.bfloat16(),
        "unsigned": torch.tensor([1, 2], dtype=torch.uint16).to(device),
        "scalar": base.sum(),
        "nothing": base.new_zeros(0, 3),
        "parameter": nn.Parameter(base * 2),
        "frozen": nn.Parameter(base * 3, requires_grad=False),
        "labelled": labelled,
    }


def facts(tensors):
    def of(x):
        layout = [int(n) for n in (*x.shape, *x.stride(), x.storage_offset())]
        return layout, x.dtype, x.requires_grad, isinstance(x, nn.Parameter), getattr(x, "label", None)

    return {name: of(x) for name, x in tensors.items()}


def assert_like(got, want, device):
    assert {x.device.type for x in got.values()} == {device}
    assert facts(got) == facts(want)
    for tensors in (got, want):
        tensors["base"].mul_(2)
    torch.testing.assert_close(to_host(got), to_host(want))


def saved(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old format"])
@pytest.mark.parametrize(
    ("source", "map_location", "device"),
    [
        (DEV, None, DEV),
        (DEV, "cpu", "cpu"),
        (DEV, {"limber:0": "cpu"}, "cpu"),
        (DEV, lambda storage, _: storage, "cpu"),
        ("cpu", None, "cpu"),
        ("cpu", DEV, DEV),
        ("cpu", torch.device(DEV, 0), DEV),
        ("cpu", {"cpu": DEV}, DEV),
    ],
)
def test_a_file_loads_where_it_is_asked_to(source, map_location, device, zipped):
    def unsigned_only_in_zips(tensors):  # PyTorch cannot read them back from its old format
        return {name: x for name, x in tensors.items() if zipped or name != "unsigned"}

    file, reference = (
        saved(unsigned_only_in_zips(family(place)), _use_new_zipfile_serialization=zipped) for place in (source, "cpu")
    )
    # From torch 2.16, `weights_only` refuses the old format.
    got, want = torch.load(file, map_location, weights_only=zipped), torch.load(reference, weights_only=zipped)
    assert_like(got, want, device)


def test_a_file_from_a_gpu_loads_and_compiles_nothing():
    file = saved({"weight": noise(3, 2).t()}, _use_new_zipfile_serialization=False).getvalue()
    file = file.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
    assert b"cuda:0" in file
    with nothing_runs():
        weight = torch.load(io.BytesIO(file), map_location=DEV, weights_only=False)["weight"]
        assert weight.device.type == DEV and torch.equal(weight.cpu(), noise(3, 2).t())


def test_a_file_can_be_mapped_into_memory(tmp_path):
    torch.save(family(DEV), tmp_path / "file")
    assert_like(torch.load(tmp_path / "file", mmap=True), family("cpu"), DEV)


def test_files_and_pickles_open_without_limber(tmp_path):
    layer = nn.Linear(2, 2).to(DEV)
    torch.save(family(DEV), tmp_path / "tensors")
    (tmp_path / "module").write_bytes(pickle.dumps(layer))
    assert all(b"limber" not in path.read_bytes().lower() for path in tmp_path.iterdir())
    reader = (
        "import pickle, sys, torch\n"
        "torch.save([torch.load('tensors'), pickle.load(open('module', 'rb')).weight], 'again')\n"
        "assert 'torch_limber' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", reader], cwd=tmp_path, check=True, timeout=300)
    tensors, weight = torch.load(tmp_path / "again")
    assert_like(tensors, family("cpu"), "cpu")
    assert type(weight) is nn.Parameter and torch.equal(weight, layer.weight.cpu())


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda xs: {k: copy.copy(x) for k, x in xs.items()}],
    ids=["deepcopy", "pickle", "copy"],
)
def test_duplicates_share_what_the_cpus_share(duplicate):
    originals = [
        {k: x for k, x in family(device).items() if k not in ("unsigned", "negative")} for device in (DEV, "cpu")
    ]
    assert_like(*map(duplicate, originals), DEV)
    torch.testing.assert_close(*map(to_host, originals))


def test_a_deep_copy_stays_lazy_and_takes_the_gradient_along():
    x = noise(6).to(DEV)
    kept = x[x > 0].requires_grad_()
    kept.grad = torch.ones_like(kept)
    with counting() as counts:
        twin = copy.deepcopy(kept)
    assert counts["executions"] == 0 and torch_limber.is_dynamic(twin)
    kept.grad.zero_()
    assert twin.tolist() == kept.tolist() and set(twin.grad.tolist()) == {1}
    with pytest.raises(RuntimeError, match="leaves"):
        copy.deepcopy(kept * 2)


def test_an_optimizer_resumes_from_a_file():
    def train(device):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(2):
            model(noise(4, 3).to(device)).square().sum().backward()
            optimizer.step()
            weights, moments = torch.load(saved((model.state_dict(), optimizer.state_dict())), map_location=device)
            model = nn.Linear(3, 2, device="meta")
            model.load_state_dict(weights, assign=True)
            optimizer = torch.optim.Adam(model.parameters())
            optimizer.load_state_dict(moments)
        return to_host(model.state_dict())

    torch.testing.assert_close(train(DEV), train("cpu"))
