"""Two real processes, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks.py")
SCENARIOS = re.findall(r"@scenario\ndef (\w+)", RANKS.read_text())
#: Two ranks cannot share one GPU.
ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """A process takes seconds to start, so one pair of them goes through all the scenarios."""
    folder = tmp_path_factory.mktemp("ranks")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, RANKS, folder]
    path = os.pathsep.join(filter(None, [str(RANKS.parents[1]), os.environ.get("PYTHONPATH")]))
    subprocess.run(command, env=os.environ | ON_THE_CPU | {"PYTHONPATH": path}, check=True, timeout=600)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", SCENARIOS)
def test_under_torchrun(outcomes, name):
    failures = [outcome[name] for outcome in outcomes if outcome[name] != "passed"]
    assert not failures, "\n".join(failures)


def start(program):
    variables = os.environ | ON_THE_CPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return [subprocess.Popen(command, env=variables | {"RANK": rank}, **pipes) for rank in "01"]


@pytest.mark.parametrize(
    ("leaver", "how", "message"),
    [
        (0, "os._exit(1)", "has probably died"),
        pytest.param(1, "sys.stdin.read()", "within the timeout of 3 s", marks=pytest.mark.long),
    ],
    ids=["rank 0 dies", "rank 1 hangs"],
)
def test_a_lost_rank_is_an_error_that_the_other_survives(leaver, how, message):
    ranks = start(f"""
        import datetime, os, sys, torch, torch_limber, torch.distributed as dist
        dist.init_process_group("limber")
        x = torch.ones(2, device="limber")
        dist.all_reduce(x)
        dist.barrier()
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
        if dist.get_rank() == {leaver}:
            {how}
        for _ in range(2):
            try:
                dist.all_reduce(x)
                x.tolist()
            except dist.DistBackendError as error:
                print(error)
        print((x + 1).tolist())
    """)
    try:
        survivor = ranks[1 - leaver]
        output = survivor.communicate(timeout=200)[0]
        assert survivor.returncode == 0
        assert message in output and "no longer in step" in output and "[3.0, 3.0]" in output
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


@pytest.mark.long
def test_two_hosts(tmp_path):
    """Two network namespaces, joined by a virtual cable and to nothing else."""
    if subprocess.run(["unshare", "--net", "--map-root-user", "true"], check=False).returncode:
        pytest.skip("this user may not make network namespaces")
    scenarios = "tensors_made_before_the_group_survive_it objects_barriers_and_messages ddp fsdp_and_its_checkpoint"
    rank = f"{sys.executable} {RANKS} {tmp_path} {scenarios}"
    script = f"""
        unshare --net sleep 600 >/dev/null 2>&1 &
        other=$!; trap "kill $other" EXIT; sleep 1
        ip link add near type veth peer name far netns $other
        ip address add 192.0.2.1/24 dev near; ip link set near up; ip link set lo up
        nsenter --net -t $other sh -ec 'ip address add 192.0.2.2/24 dev far; ip link set far up; ip link set lo up'
        RANK=1 nsenter --net -t $other {rank} &
        RANK=0 {rank}; wait $!
    """
    group = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": ""}
    variables = os.environ | ON_THE_CPU | group | {"PYTHONPATH": str(RANKS.parents[1])}
    subprocess.run(["unshare", "--net", "--map-root-user", "sh", "-ec", script], env=variables, check=True, timeout=600)
    for outcomes in (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)):
        assert outcomes == dict.fromkeys(scenarios.split(), "passed")
