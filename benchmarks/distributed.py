"""DDP and FSDP on one process and on two, beside the same code on the CPU with gloo. Each process has one core."""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from tabulate import tabulate

from .workloads.base import between, perceptron

_WRAPPERS, _DEVICES = ("DDP", "FSDP"), {"cpu": "gloo", "limber": "limber"}
_WIDTH, _LAYERS = 512, 8


def _wrapped(wrapper: str, device: str) -> torch.nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(*(perceptron([_WIDTH] * 3) for _ in range(_LAYERS // 2))).to(device)
    if wrapper == "DDP":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def _train(wrapper: str, device: str, steps: int) -> dict[str, float]:
    """Means over the second half of the steps. The batches' lengths differ by step and by rank."""
    torch.manual_seed(0)
    model, steady = _wrapped(wrapper, device), steps - steps // 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank() + 1)
    limber = sys.modules.get("torch_limber")
    for step in range(steps):
        if step == steps // 2:
            start = time.perf_counter()
            limber and limber.reset_metrics()
        loss = (model(torch.randn(between(224, 256), _WIDTH).to(device)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        last = loss.item()
    found = {"ms": (time.perf_counter() - start) / steady * 1e3, "loss": last}
    if limber:
        counts = limber.metrics()
        each = {"launches": counts.executions, "waits": counts.collective_waits, "bytes": counts.downloaded_bytes}
        found |= {name: count / steady for name, count in each.items()} | {"compiles": counts.compiles}
    return found


def _serve(device: str, steps: int, rank: int, size: int, folder: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    torch.set_num_threads(1)
    if device == "limber":
        import torch_limber  # noqa: F401
    dist.init_process_group(_DEVICES[device], init_method=f"file://{folder}/store", rank=rank, world_size=size)
    print(json.dumps({wrapper: _train(wrapper, device, steps) for wrapper in _WRAPPERS}))
    dist.destroy_process_group()


def _launch(device: str, steps: int, size: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        variables = os.environ | loopback | {"JAX_PLATFORMS": "cpu", "LIMBER_CACHE_DIR": f"{folder}/cache"}
        commands = [[sys.executable, "-m", __name__, json.dumps([device, steps, r, size, folder])] for r in range(size)]
        ranks = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) for command in commands]
        printed = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise RuntimeError(f"a rank of {size} failed on {device}")
    return json.loads(printed[0].splitlines()[-1])


def table(steps: int) -> str:
    runs = {(device, size): _launch(device, steps, size) for device in _DEVICES for size in (1, 2)}
    rows = []
    for wrapper in _WRAPPERS:
        for device in _DEVICES:
            one, two, eager = runs[device, 1][wrapper], runs[device, 2][wrapper], runs["cpu", 2][wrapper]
            if not abs(two["loss"] - eager["loss"]) <= 1e-4 + 1e-2 * eager["loss"]:
                raise RuntimeError(f"{wrapper} ends with the loss {two['loss']}, where eager has {eager['loss']}")
            counts = map(two.get, ("launches", "waits", "bytes", "compiles"))
            rows.append([wrapper, device, one["ms"], two["ms"], two["ms"] - one["ms"], *counts])
    headers = ["", "device", "one process, ms", "two", "cost of the second", "launches", "waits", "bytes downloaded"]
    return f"One steady step\n\n{tabulate(rows, [*headers, 'late compiles'], 'pipe', floatfmt='.1f')}"


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
