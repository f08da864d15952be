"""A few of the database's entries through `to_jax`. `converted.py` runs them all."""

import pytest
from opinfo.converted import verdict


@pytest.mark.parametrize("name", ["gather", "topk", "nn.functional.batch_norm", "linalg.solve", "fft.rfft", "full"])
def test_an_operator_is_right_through_jit(name):
    assert verdict(name, 0) == "right"


def test_only_a_size_from_data_is_left_out():
    assert verdict("nonzero", 1) == "left out" and "a value was read" in verdict("item", 0)
