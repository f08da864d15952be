"""A bad batch costs one batch, and Ctrl-C costs none. `make fuzz` runs many more of these loops."""

import itertools

import pytest
import torch
from faults.injecting import FAULTS_PER_LOOP, check_bad_batches, check_seed, loop_of
from faults.training_loops import Loop, Model

LOOPS = {
    "host scalars, and no read": (
        Loop("NAdam", reads_every=0, schedule="decay", average="by hand"),
        {0: "id", 3: "id"},
    ),
    "a subclass that thaws a layer": (Loop("subclass", thaws_at=2), {2: "label"}),
    "a third party's, in one program": (Loop("homemade", words=10, has_closure=True), {1: "id"}),
    "state in an object": (Loop("opaque", reads_every=0, average="module"), {1: "label"}),
    "a scaler": (Loop("fused AdamW", scales=True, clips=True), {0: "id", 2: "label"}),
    "a cache that a trace fills": (Loop("SGD", is_compiled=True), {0: "id"}),
    "a count before a closure": (Loop("subclass", has_closure=True), {1: "id"}),
    "accumulation": (Loop("SGD", accumulates=3, clears_last=True, has_statistics=True), {3: "id"}),
}


@pytest.mark.parametrize("name", LOOPS)
def test_training_goes_on_as_on_the_cpu(name):
    check_bad_batches(*LOOPS[name])


@pytest.mark.parametrize(("unit", "is_compiled"), [("program", False), ("pieces", True), ("haste", False)])
def test_random_loops_with_random_faults_agree_with_the_cpu(unit, is_compiled):
    loops = ((seed, loop_of(seed)) for seed in itertools.count(0, FAULTS_PER_LOOP))
    first = next(seed for seed, loop in loops if (loop.unit, loop.is_compiled) == (unit, is_compiled))
    for seed in range(first, first + 5):
        check_seed(seed)


def test_a_cpu_model_that_assigns_a_buffer_is_still_compiled_whole():
    model = Model(Loop(has_statistics=True))
    torch.compile(model, backend="eager", fullgraph=True)(torch.arange(4))
    assert model.centre.any()
