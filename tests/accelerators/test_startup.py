"""What is set before JAX starts. The hosts are made up, and no accelerator's library is loaded."""

import os
import types
from unittest import mock

import pytest
import torch
from support import in_new_process

from torch_limber._src.integrations import self_test
from torch_limber._src.xla import startup

PREALLOCATE, FRACTION = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_CLIENT_MEM_FRACTION"
TORCHRUN = {"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "4"}
POD = TORCHRUN | {"WORLD_SIZE": "8", "TPU_HOST_BOUNDS": "1,1,2", "TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}


def started(environment, chosen=None, chips=0):
    """The environment and the visible GPUs, as a JAX that then finds one device would see them."""
    values = {"jax_cuda_visible_devices": "all"}
    jax = mock.Mock(config=types.SimpleNamespace(values=values, update=values.__setitem__))
    seen = {}
    jax.local_devices = lambda: seen.update(os.environ) or [mock.Mock(platform="gpu")]
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.multiple(startup, jax=jax, chosen=chosen),
        mock.patch.object(startup.xla_bridge, "backends_are_initialized", lambda: False),
        mock.patch.object(startup.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, None)),
    ):
        startup.allocate_on_demand()
        startup.start()
        return seen, values["jax_cuda_visible_devices"]


@pytest.mark.parametrize(
    ("environment", "chosen", "visible"),
    [
        ({}, None, "0"),
        (TORCHRUN, None, "2"),
        (TORCHRUN, 1, "1"),
        (TORCHRUN | {"CUDA_VISIBLE_DEVICES": "5"}, None, "all"),
    ],
)
def test_a_process_opens_only_its_own_gpu(environment, chosen, visible):
    assert started(environment, chosen)[1] == visible


@pytest.mark.parametrize(
    ("environment", "wanted"),
    [({}, ("false", "1")), ({PREALLOCATE: "true"}, ("true", None)), ({FRACTION: ".5"}, (None, ".5"))],
)
def test_memory_is_taken_on_demand_unless_the_user_has_spoken(environment, wanted):
    assert tuple(map(started(environment)[0].get, (PREALLOCATE, FRACTION))) == wanted


def test_each_process_on_a_tpu_host_gets_its_chip_and_the_topology():
    wanted = {
        "TPU_VISIBLE_CHIPS": "2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_PROCESS_ADDRESSES": "localhost:8476,localhost:8477,localhost:8478,localhost:8479",
        "TPU_PROCESS_PORT": "8478",
        "CLOUD_TPU_TASK_ID": "2",
    }
    assert started(TORCHRUN, chips=4)[0].items() >= wanted.items()
    assert "TPU_VISIBLE_CHIPS" not in started(TORCHRUN)[0]


def test_a_tpu_v7_host_takes_a_process_for_each_half_of_a_chip():
    eight = {"LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8", "TPU_ACCELERATOR_TYPE": "tpu7x-8"}
    found = started(eight | {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"})[0]
    wanted = {"TPU_VISIBLE_DEVICES": "5", "TPU_PROCESS_BOUNDS": "2,2,1,2", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1,1"}
    assert found.items() >= wanted.items() and "TPU_VISIBLE_CHIPS" not in found


def test_a_slice_of_several_hosts_and_the_users_own_settings():
    found = started(POD | {"TPU_PROCESS_PORT": "9000"}, chips=4)[0]
    assert (found["TPU_PROCESS_BOUNDS"], found["CLOUD_TPU_TASK_ID"], found["TPU_PROCESS_PORT"]) == (
        "2,2,2",
        "6",
        "9000",
    )
    assert found["TPU_PROCESS_ADDRESSES"].split(",")[3:5] == ["a:8479", "b:8476"]


@pytest.mark.parametrize(
    "environment", [TORCHRUN | {"WORLD_SIZE": "8"}, POD | {"LOCAL_WORLD_SIZE": "3", "WORLD_SIZE": "6"}]
)
def test_a_topology_is_not_guessed(environment):
    with pytest.raises(RuntimeError, match="TPU_"):
        started(environment, chips=4)


def test_set_device_picks_a_device_before_the_first_use():
    program = """
        def refuses(index):
            try:
                torch.limber.set_device(index)
            except RuntimeError:
                return True
        print(refuses(7), refuses(2), refuses(0), refuses(1))
        x = torch.ones(2, device="limber:2") + 1
        print(x.tolist(), x._storage.value.data.device.id)
    """
    assert in_new_process(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3").splitlines() == [
        "True None None True",
        "[2.0, 2.0] 2",
    ]


def test_the_self_test_reports_each_trial_and_goes_on_after_a_failure(capsys):
    def wrong(device):
        return [torch.tensor(len(device))]

    assert not self_test.report([wrong, self_test.late_error])
    *_, first, second, _, total = capsys.readouterr().out.splitlines()
    assert "AssertionError" in first and second.endswith("ok") and total.startswith("1 of 2 passed")


@pytest.mark.long
def test_the_self_test_passes():
    assert self_test.report(self_test.TRIALS)
