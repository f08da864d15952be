import concurrent.futures
import os
import stat
import textwrap

import pytest
import torch
from support import DEV, counting, in_new_process

import torch_limber
from torch_limber._src import caches, tuning
from torch_limber._src.runtime import compiler
from torch_limber._src.runtime.cache import disk


@pytest.fixture
def cache(tmp_path, monkeypatch):
    compiler.drain()  # or an earlier test's compile would write here
    monkeypatch.setenv("LIMBER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk, "_has_warned", False)
    caches.clear()
    return tmp_path / "cache"


def as_a_new_process(width=4):
    """Forgets what is in memory, runs a loop of changing lengths and counts, and says how many compiles it took."""
    caches.clear()
    with counting() as counts:
        for length in range(20, 40):
            host = torch.arange(length * width, dtype=torch.float64).view(length, width)
            results = [(x[x[:, 0] % 3 == 0] * 2 + 1).sin().sum().item() for x in (host.to(DEV), host)]
            assert results[0] == pytest.approx(results[1])
    return counts["compiles"]


def test_a_second_run_compiles_nothing(cache):
    assert as_a_new_process() > 0
    assert as_a_new_process() == 0


def test_a_second_run_takes_up_the_same_programs(cache):
    def programs():
        torch_limber.reset_metrics()
        as_a_new_process()
        return [program.interface.name for program in torch_limber.explain()._programs]

    assert programs() == programs()


@pytest.mark.unit("program")
def test_a_model_of_another_width_learns_nothing_from_the_first(cache):
    as_a_new_process(width=4)
    torch_limber.reset_metrics()
    assert as_a_new_process(width=5) > 0
    assert "f64[20,5]" in "".join(torch_limber.explain().hlo())


@pytest.mark.parametrize(
    "damage", [lambda data: data[:17], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda _: b""]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    compiles = as_a_new_process()
    for path in cache.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert as_a_new_process() == compiles
    assert as_a_new_process() == 0


def test_an_entry_under_another_name_is_not_believed(cache):
    disk.store("one", b"contents")
    (cache / "one.limber").rename(cache / "other.limber")
    assert disk.load("other") is None


def test_only_the_owner_can_read_it_and_what_others_could_write_is_ignored(cache):
    disk.store("name", b"contents")
    with disk.claim("name"):
        assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())] == [0o700, 0o600, 0o600]
    assert disk.load("name") == b"contents"
    (cache / "name.limber").chmod(0o666)
    assert disk.load("name") is None


def test_it_stays_within_its_size_and_keeps_what_was_used_last(cache, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_BYTES_ON_DISK", 16_000)
    for i in range(40):
        disk.store(str(i), bytes(1000))
        os.utime(cache / f"{i}.limber", (i, i))
        assert disk.load("0") is not None
    assert 0 < disk.size() <= 16_000


def test_a_folder_that_cannot_be_written_costs_one_warning(cache):
    cache.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="LIMBER_CACHE_DIR") as caught:
        assert as_a_new_process() > 1
    assert len(caught) == 1


@pytest.mark.unit(None)
def test_a_loaded_program_can_call_lapack(cache, capsys):
    program = """
        x = torch.eye(3).add(0.5).to(DEV)
        for _ in range(8):
            x = x * 1.0
        print(round(torch.linalg.det(x).item(), 4), torch_limber.metrics().compiles)
    """
    torch_limber.reset_metrics()
    exec(textwrap.dedent(program))
    assert capsys.readouterr().out.startswith("2.5") and in_new_process(program).split() == ["2.5", "0"]


def test_the_ranks_of_a_host_compile_each_program_once(cache):
    program = """
        x = torch.ones(3, device=DEV).cumsum(0)
        print(x.tolist() == [1, 2, 3], x._storage.value.data.device.id, torch_limber.metrics().compiles)
    """

    def rank(number):
        return in_new_process(program, LOCAL_RANK=str(number), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        answers, devices, compiles = zip(*pool.map(rank, range(2)))
    assert (answers, devices, sum(map(int, compiles))) == (("True", "True"), ("0", "1"), 1)
