import gc
import runpy
import subprocess
import sys

import jax
import pytest
import torch
from support import DEV, counting, in_new_process, noise, nothing_runs

import torch_limber

MIB = 1 << 20


@pytest.mark.parametrize("api", [torch.limber, torch.accelerator], ids=["limber", "accelerator"])
class TestLikeCuda:
    def test_memory_follows_the_tensors(self, api):
        gc.collect()
        api.empty_cache()
        before = api.memory_allocated()
        uploaded = torch.ones(MIB).to(DEV)
        assert api.memory_allocated() - before == 4 * MIB
        computed = uploaded + 1
        api.synchronize()
        assert api.memory_allocated() - before == 8 * MIB and api.memory_reserved() >= api.memory_allocated()
        del uploaded, computed
        assert api.memory_allocated() == before

    def test_the_peak_counts_what_a_program_needed_for_a_moment(self, api):
        gc.collect()
        api.reset_peak_memory_stats()
        before = api.max_memory_allocated()
        x = torch.ones(before // 4 + MIB).to(DEV)
        (x + 1).cpu()
        del x
        assert api.max_memory_allocated() >= before + 8 * MIB
        api.reset_peak_memory_stats()
        assert api.max_memory_allocated() == api.memory_allocated() == before

    def test_a_stream_waits_for_pending_work(self, api):
        x = noise(3).to(DEV) + 1
        with counting() as counts:
            api.current_stream().synchronize()
        assert counts["executions"] == 1
        with nothing_runs():
            x.cpu()

    def test_there_is_one_device(self, api):
        assert (api.device_count(), api.is_available()) == (1, True)
        with pytest.raises(RuntimeError, match="one limber device"):
            api.synchronize(1)
        with pytest.raises(ValueError, match="cpu"):
            api.synchronize("cpu")


def test_streams_and_events_order_work_without_a_cut():
    side, default = torch.limber.Stream(), torch.limber.current_stream()
    with nothing_runs():
        x = torch.ones(2, device=DEV)
        side.wait_stream(default)
        with torch.limber.stream(side):
            assert torch.limber.current_stream() is side
            x += 1
            x.record_stream(side)
        with side:
            assert torch.accelerator.current_stream() is side
        default.wait_event(side.record_event())
    assert torch.limber.current_stream() is default
    assert x.tolist() == [2, 2]


def test_timed_events_enclose_the_work_between_them():
    start, end = (torch.limber.Event(enable_timing=True) for _ in range(2))
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    start.record()
    x = noise(3).to(DEV) + 1
    end.record()
    with nothing_runs():
        x.cpu()
    assert end.query() and start.elapsed_time(end) > 0


def test_the_random_state_of_all_devices_can_be_restored():
    states = torch.limber.get_rng_state_all()
    first = torch.rand(3, device=DEV).cpu()
    torch.limber.set_rng_state_all(states)
    with torch.random.fork_rng(device_type=DEV):
        assert torch.equal(torch.rand(3, device=DEV).cpu(), first)
    assert torch.equal(torch.rand(3, device=DEV).cpu(), first)


def test_properties():
    properties = torch.limber.get_device_properties(0)
    free, total = torch.accelerator.get_memory_info()
    assert properties.name == torch.limber.get_device_name() == jax.devices()[0].device_kind
    assert 0 < free <= total == properties.total_memory
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]


def test_pinning_gives_a_copy_that_says_so():
    x = noise(3)
    pinned = x.pin_memory()
    getattr(torch.accelerator, "empty_host_cache", int)()  # it crashes for a device that has no allocator
    assert pinned.is_pinned() and not x.is_pinned() and torch.equal(pinned, x)


@pytest.mark.parametrize("device", ["cpu", DEV])
def test_data_parallel_leaves_its_module_where_it_is(device):
    layer, x = torch.nn.Linear(2, 2).to(device), noise(3, 2).to(device)
    assert torch.equal(torch.nn.DataParallel(layer)(x), layer(x))


def test_code_that_stays_on_the_cpu_starts_nothing():
    program = """
        import sys
        assert not {"torch._dynamo", "transformers", "lightning"} & set(sys.modules)
        from jax._src import xla_bridge
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for batch in torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, pin_memory=True):
            torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False).sum().backward()
            optimizer.step()
        torch.accelerator.synchronize()
        print(torch.accelerator.max_memory_allocated(), model.weight.device, xla_bridge.backends_are_initialized())
    """
    assert in_new_process(program).split() == ["0", "cpu", "False"]


def test_the_module_describes_the_installation(capsys, monkeypatch, tmp_path, cold):
    monkeypatch.setattr("sys.argv", ["torch_limber"])
    runpy.run_module("torch_limber", run_name="__main__")
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (rows["limber"], rows["torch"]) == (torch_limber.__version__, torch.__version__)
    assert torch.limber.get_device_name() in rows["device"] and rows["cache"].startswith(f"{tmp_path} (0.0 MiB")


def test_an_old_pytorch_is_refused_before_anything_else_can_fail():
    program = (
        "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu'); import torch_limber"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "ImportError: limber needs PyTorch 2.11 to 2.16, and found 2.9.1+cpu" in done.stderr
