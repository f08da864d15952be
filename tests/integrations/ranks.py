"""What each process of `test_distributed.py` runs. Usage: ranks.py FOLDER, under torchrun."""

import copy
import datetime
import json
import os
import re
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from documented import follow
from support import replaying
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import torch_limber

DEV, RANKS, Op = "limber", range(2), dist.ReduceOp
rank = int(os.environ.get("RANK", 0))
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def noise(*sizes, seed, dtype=torch.float32):
    return (4 * torch.randn(sizes, generator=torch.Generator().manual_seed(seed))).to(dtype)


def same(got, want, **tolerance):
    got = got.full_tensor() if hasattr(got, "full_tensor") else got
    torch.testing.assert_close(got.detach().cpu(), want.detach(), equal_nan=True, **tolerance)


@scenario
def tensors_made_before_the_group_survive_it():
    x = torch.arange(3.0, device=DEV) + rank
    x.cpu()
    pending = x * 2
    dist.init_process_group(DEV, timeout=datetime.timedelta(seconds=200), device_id=torch.device(DEV, 0))
    dist.all_reduce(pending)
    assert (pending.tolist(), (x - rank).tolist()) == ([2, 6, 10], [0, 1, 2])


@scenario
def a_collective_counts_as_an_execution():
    x = torch.ones(3, device=DEV)
    torch_limber.sync()
    before = torch_limber.metrics().executions
    dist.all_reduce(x)
    torch_limber.sync()
    assert torch_limber.metrics().executions >= before + 2  # what packs its message, and itself


@scenario
def a_collective_stops_only_what_needs_its_result():
    store, x, y = dist.FileStore(f"{sys.argv[1]}/turns", 2), torch.ones(40, 30, device=DEV), torch.ones(3, device=DEV)
    if rank == 1:
        store.wait(["rank 0 has gone on"])
    torch_limber.reset_metrics()
    dist.all_reduce(x)
    assert (y + 1).tolist() == [2] * 3
    doubled = x[1] * 2
    store.set(f"rank {rank} has gone on", "")
    assert doubled[0].item() == 4 and torch_limber.metrics().downloaded_bytes < 200


@scenario
def coalesced_and_newer_forms():
    parts, wholes = [torch.full([n], rank + 1.0, device=DEV) for n in (1, 2)], torch.empty(6, device=DEV).split([2, 4])
    with dist._coalescing_manager(device=torch.device(DEV, 0)):
        for whole, part in zip(wholes, parts):
            dist.all_gather_into_tensor(whole, part)
    assert torch.cat(wholes).tolist() == [1, 2, 1, 1, 2, 2]
    by_rank = [[torch.empty_like(part) for part in parts] for _ in RANKS]
    dist.all_gather_coalesced(by_rank, parts)
    assert [torch.cat(row).tolist() for row in by_rank] == [[1] * 3, [2] * 3]
    dist.all_reduce_coalesced(parts, Op.MAX)
    assert torch.cat(parts).tolist() == [2] * 3
    if hasattr(dist, "gather_single"):
        dist.gather_single(parts[0] + rank, wholes[0] if rank == 1 else None, dst=1)
        assert wholes[0].tolist() == [[1, 2], [2, 3]][rank]


@scenario
def all_reduce():
    cases = [
        *((Op.SUM, torch.add, dtype) for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64)),
        (Op.SUM, torch.logical_or, torch.bool),
        (Op.AVG, lambda a, b: (a + b) / 2, torch.float64),
        (Op.PRODUCT, torch.mul, torch.float32),
        (Op.MAX, torch.maximum, torch.float32),
        (Op.MIN, torch.minimum, torch.int32),
        (Op.BXOR, torch.bitwise_xor, torch.int32),
    ]
    for op, combine, dtype in cases:
        a, b = both = [noise(3, 4, seed=r, dtype=dtype) for r in RANKS]
        if a.is_floating_point():
            a[0, 1] = b[1, 1] = torch.nan
        for device in (DEV, "cpu"):
            whole, want = both[rank].to(device, copy=True), both[rank].clone()
            dist.all_reduce(whole[:, 1:].t(), op, async_op=True).wait()
            want[:, 1:] = combine(a, b)[:, 1:]
            same(whole, want)


@scenario
def broadcast_keeps_every_bit():
    for want in (torch.tensor([-0.0, torch.nan, 3]), torch.tensor(True), torch.tensor([2**62]), torch.ones(0, 2)):
        x = (want if rank == 1 else torch.zeros_like(want)).to(DEV)
        dist.broadcast(x, src=1)
        assert x.cpu().numpy().tobytes() == want.numpy().tobytes()


@scenario
def gathering_and_scattering():
    both = [noise(4, 3, seed=r) for r in RANKS]
    mine, whole, half = both[rank].to(DEV), torch.empty(8, 3, device=DEV), torch.empty(2, 3, device=DEV)
    dist.all_gather_into_tensor(whole, mine)
    same(whole, torch.cat(both))
    dist.reduce_scatter_tensor(half, mine)
    same(half, sum(both).chunk(2)[rank])
    dist.reduce_scatter(half, list(mine.chunk(2)), Op.MAX)
    same(half, torch.maximum(*both).chunk(2)[rank])
    dist.scatter(half, list(mine.chunk(2)) if rank == 1 else None, src=1)
    same(half, both[1].chunk(2)[rank])
    parts = [torch.zeros_like(mine) for _ in RANKS]
    dist.gather(mine, parts if rank == 0 else None, dst=0)
    same(torch.cat(parts), torch.cat(both) * (rank == 0))
    dist.reduce(mine, dst=1)
    same(mine, [both[0], sum(both)][rank])


@scenario
def uneven_and_dynamic_lengths():
    both = [noise(20, 3, seed=r) for r in RANKS]
    kept = [x[x[:, 0] > 0] for x in both]
    mine = both[rank].to(DEV)
    parts = [torch.empty_like(x, device=DEV) for x in kept]
    with torch_limber.strict():
        dist.all_gather(parts, mine[mine[:, 0] > 0])
    same(torch.cat(parts), torch.cat(kept))
    long = [noise(3 + 3000 * r, seed=r) for r in RANKS]
    parts = [torch.empty_like(x, device=DEV) for x in long]
    dist.all_gather(parts, long[rank].to(DEV))
    same(torch.cat(parts), torch.cat(long))
    nothing, kept_here = torch.empty(0, device=DEV), torch.empty_like(long[rank], device=DEV)
    dist.all_to_all(*([x if r == rank else nothing for r in RANKS] for x in (kept_here, parts[rank])))
    same(kept_here, long[rank])
    splits = [[0, 20], [13, 7]]
    received = [row[rank] for row in splits]
    output = torch.empty(sum(received), 3, device=DEV)
    dist.all_to_all_single(output, mine, received, splits[rank])
    same(output, torch.cat([x.split(row)[rank] for x, row in zip(both, splits)]))


@scenario
def changing_lengths_stop_compiling():
    for i, length in enumerate([600, 700, 1000, 517, 900, 640, 999, 801, 533]):
        if i == 5:
            before = torch_limber.metrics().compiles
        x = noise(length, seed=rank).to(DEV)
        dist.all_reduce(x)
        same(x, sum(noise(length, seed=r) for r in RANKS))
    assert torch_limber.metrics().compiles == before


@scenario
def objects_barriers_and_messages():
    gathered, word = [None, None], [{"rank": rank}]
    dist.all_gather_object(gathered, "x" * 3000 * rank)
    dist.broadcast_object_list(word, src=1)
    dist.barrier()
    assert (gathered, word) == (["", "x" * 3000], [{"rank": 1}])
    mine, theirs = torch.full([3], rank, device=DEV), torch.empty(3, dtype=torch.int64, device=DEV)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    ):
        work.wait()
    dist.send(mine + 5, 0) if rank else dist.recv(mine, 1)
    assert (theirs.tolist(), mine.tolist()) == ([1 - rank] * 3, [[6] * 3, [1] * 3][rank])


@scenario
def functional_collectives():
    both, world = [noise(4, 2, seed=r) for r in RANKS], dist.group.WORLD
    mine = both[rank].to(DEV)
    same(functional.all_reduce(mine, "avg", world) + 0, sum(both) / 2)
    same(functional.all_gather_tensor(mine, 1, world) + 0, torch.cat(both, 1))
    same(functional.reduce_scatter_tensor(mine, "sum", 0, world) + 0, sum(both).chunk(2)[rank])
    same(functional.all_to_all_single(mine, None, None, world) + 0, torch.cat([x.chunk(2)[rank] for x in both]))
    same(functional.broadcast(mine, 1, world) + 0, both[1])
    same(mine, both[rank])


@scenario
def subgroups():
    alone, again = [dist.new_group([r]) for r in RANKS][rank], dist.new_group(list(RANKS))
    x = torch.tensor([rank + 1.0], device=DEV)
    dist.all_reduce(x, group=alone)
    assert x.item() == rank + 1
    dist.all_reduce(x, group=again)
    assert x.item() == 3


@scenario
def ranks_that_disagree_all_raise_and_can_go_on():
    for device in (DEV, "cpu"):
        x, other = torch.ones(5 + rank, device=device), torch.ones(3, device=device)
        with pytest.raises(RuntimeError, match="gives 5 elements to rank 1, which expects 6"):
            dist.all_reduce(x)
            for _ in range(rank):  # ranks hear of it at different points, and nothing after it may be sent
                dist.all_reduce(other)
            other += x[:3]
            other.tolist()
        assert (x.tolist(), other.tolist()) == ([1] * (5 + rank), [1] * 3)
        with pytest.raises(RuntimeError, match="called something else"):
            dist.all_reduce(x[:5], [Op.SUM, Op.MAX][rank])
            x.tolist()
        dist.all_reduce(x[:5])
        assert x.tolist() == [2] * 5 + [1] * rank


@scenario
def a_bad_batch_on_one_rank_costs_all_one_step():
    weight = torch.zeros(2, device=DEV, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)

    def step(index):
        optimizer.zero_grad()
        weight[torch.tensor([index]).to(DEV)].backward()
        dist.all_reduce(weight.grad)
        optimizer.step()

    step(rank)
    with pytest.raises([RuntimeError, IndexError][rank], match=["rank 1 met an error", "late"][rank]):
        step(7 * rank)
    assert weight.tolist() == [-1, -1]
    step(0)
    assert weight.tolist() == [-3, -1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.rare = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(3, 3)

    def forward(self, x, use_rare=True):
        y = self.down(self.up(x).tanh())
        return self.rare(y) if use_rare else y


def train_like_one_process(model, use_rare=lambda step, rank: True):
    """The ranks' lengths differ; one has no rows at times, the other overflows late; only one reads."""

    def loss(net, step, rank, device):
        x = noise(200 + 7 * step * rank, 4, seed=2 * step + rank).to(device)
        threshold = (0, 99)[step % 2] if rank == 0 else (9 if step < 3 else -99)
        return net(x[x[:, 0] > threshold], use_rare(step, rank)).square().sum() / 200

    reference = Net()
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5) for net in (model, reference)]
    for step in range(4):
        mine = loss(model, step, rank, DEV)
        mine.backward()
        (sum(loss(reference, step, r, "cpu") for r in RANKS) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            mine.item()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        same(got, want, rtol=1e-4, atol=1e-5)
    return optimizers[0]


@scenario
def ddp():
    train_like_one_process(follow("Several processes", model=Net()).model)


@scenario
def ddp_with_unused_parameters():
    model = DistributedDataParallel(Net().to(DEV), [0], find_unused_parameters=True, gradient_as_bucket_view=True)
    train_like_one_process(model, lambda step, rank: step == rank)


@scenario
def ddp_with_sparse_gradients():
    model = DistributedDataParallel(nn.Embedding(9, 1, sparse=True).to(DEV))
    model(torch.tensor([[1, 4], [4, 7, 7]][rank], device=DEV)).sum().backward()
    same(model.module.weight.grad.to_dense(), torch.tensor([0, 0.5, 0, 0, 1, 0, 0, 1, 0])[:, None])


@scenario
def ddp_around_traces():
    model = DistributedDataParallel(Net().to(DEV), find_unused_parameters=True, gradient_as_bucket_view=True)
    torch_limber.reset_metrics()
    train_like_one_process(torch.compile(model), lambda step, rank: step == rank)
    assert re.search(r"^trace .* a backward pass", torch_limber.explain().details(), re.MULTILINE)


@scenario
def fsdp_and_its_checkpoint():
    def sharded():
        model = Net().to(DEV)
        fully_shard(model.up)
        return fully_shard(model)

    model, restored, folder = sharded(), sharded(), Path(sys.argv[1], "checkpoint")
    optimizer, new_optimizer = train_like_one_process(model), torch.optim.SGD(restored.parameters(), momentum=0.5)
    checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(restored, new_optimizer)))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(restored, new_optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    for got, want in zip(restored.parameters(), model.parameters()):
        same(got, want.full_tensor().cpu())
        same(new_optimizer.state[got]["momentum_buffer"], optimizer.state[want]["momentum_buffer"].full_tensor().cpu())


@scenario
def fsdp_with_its_backward_pass_replayed():
    model = Net().to(DEV)
    fully_shard(model.down)
    torch_limber.reset_metrics()
    with replaying():
        train_like_one_process(fully_shard(model))
    assert re.search(r"^trace .* new arguments", torch_limber.explain().details(), re.MULTILINE)


@scenario
def dtensor_and_tensor_parallelism():
    mesh, x = init_device_mesh(DEV, (2,)), noise(5, 4, seed=0)
    spread = distribute_tensor(x.to(DEV), mesh, [Shard(0)])
    same(spread.redistribute(mesh, [Shard(1)]).to_local(), x.chunk(2, 1)[rank])
    same((spread.t() @ spread).redistribute(mesh, [Replicate()]).to_local(), x.t() @ x)
    reference = Net()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference).to(DEV), mesh, plan)
    for net, device in ((model, DEV), (reference, "cpu")):
        net(x.to(device)).square().sum().backward()
    same(model.up.weight.grad, reference.up.weight.grad)


@scenario
def a_checkpoint_is_saved_while_training_goes_on():
    model, folder = fully_shard(Net().to(DEV)), Path(sys.argv[1], "in the background")
    saving = checkpoint.async_save(model.state_dict(), checkpoint_id=folder)
    train_like_one_process(model)
    saving.result()
    checkpoint.load(state := model.state_dict(), checkpoint_id=folder)
    same(state["up.weight"], Net().up.weight)


@scenario
def a_pipeline_of_two_stages():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    reference, x, y = Net(), noise(8, 4, seed=0), noise(8, 3, seed=1)
    layer = copy.deepcopy([reference.up, reference.down][rank]).to(DEV)
    schedule = Schedule1F1B(PipelineStage(layer, rank, 2, torch.device(DEV, 0)), 4, nn.functional.mse_loss)
    schedule.step(target=y.to(DEV)) if rank else schedule.step(x.to(DEV))
    nn.functional.mse_loss(reference.down(reference.up(x)), y).backward()
    same(layer.weight.grad, [reference.up, reference.down][rank].weight.grad)


def assert_one_step_on_both_ranks_rows(layer):
    """The rows are 1 and 3, so their mean gradient takes a weight from 0 to -2. A rank alone would get -1 or -3."""
    assert layer.weight.item() == -2


def one_weight():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


@scenario
def accelerate_and_trainer():
    from transformers import Trainer, TrainingArguments

    layer, rows = one_weight(), torch.tensor([[1.0], [3.0]])
    parts = {"model": layer, "optimizer": torch.optim.SGD(layer.parameters(), 1), "loader": DataLoader(rows)}
    done = follow("Accelerate in several processes", **parts)
    for row in done.loader:
        done.accelerator.backward(done.model(row).sum())
        done.optimizer.step()
    assert layer.weight.device.type == DEV and done.accelerator.gather(row).tolist() == rows.tolist()
    assert_one_step_on_both_ranks_rows(layer)

    class Model(nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    model, options = Model(one_weight()), {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    arguments = TrainingArguments(sys.argv[1], use_cpu=True, per_device_train_batch_size=1, report_to=[], **options)
    Trainer(model, arguments, train_dataset=[{"x": row} for row in rows]).train()
    assert model[0].weight.device.type == DEV
    assert_one_step_on_both_ranks_rows(model[0])


@scenario
def lightning_strategy():
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, x):
            assert x.device.type == DEV
            return self.layer(x).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    model, options = Model(), {"max_steps": 1, "barebones": True}
    model.layer = one_weight()
    follow("Lightning in several processes", options=options).trainer.fit(
        model, DataLoader(torch.tensor([[1.0], [3.0]]))
    )
    assert_one_step_on_both_ranks_rows(model.layer)


@scenario
def nothing_fell_back():
    assert not (found := torch_limber.metrics().fallbacks), found


@scenario
def a_new_default_group_serves_the_cpu_too():
    dist.destroy_process_group()
    dist.init_process_group(store=dist.FileStore(f"{sys.argv[1]}/store", 2), rank=rank, world_size=2)
    model = DistributedDataParallel(nn.Linear(1, 1))
    model(torch.tensor([2.0 * rank])).backward()
    assert model.module.weight.grad.item() == 1


if __name__ == "__main__":
    outcomes = {}
    for name in sys.argv[2:] or SCENARIOS:
        try:
            outcomes[name] = SCENARIOS[name]() or "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(outcomes))
