"""The examples of `to_jax`, run briefly as a user runs them."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import pytest

from examples import export

MESH = os.path.join(os.path.dirname(export.__file__), "train_on_a_mesh.py")


def test_an_export_gives_pytorchs_answer_without_it(tmp_path, capsys):
    export.main([str(tmp_path / "model.jax")])
    (_, want), (where, got) = (line.split(":") for line in capsys.readouterr().out.splitlines())
    assert where == "for cpu cuda tpu without PyTorch"
    assert [*map(float, got.split())] == pytest.approx([*map(float, want.split())], abs=1e-5)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_training_on_a_mesh_gives_pytorchs_losses(processes):
    command = [sys.executable, MESH, "--steps=3", "--layers=1"]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            command += [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--processes={processes}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(4 // processes)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(processes):
            started = subprocess.Popen([*command, f"--rank={rank}"], stdout=subprocess.PIPE, text=True, env=environment)
            ranks.append(stack.enter_context(started))
            stack.callback(started.kill)
        for rank in ranks:
            printed = rank.communicate(timeout=300)[0]
            assert rank.returncode == 0
            got, want = zip(*[map(float, pair) for pair in re.findall(r"mesh (\S+) +PyTorch (\S+)", printed)])
            assert len(got) == 3 and got == pytest.approx(want, abs=1e-4)
            assert "each of 4 devices holds (32, 32) of a weight of (64, 32)" in printed
