"""A quick run of the fuzzer. `make fuzz` is the long one."""

import pytest
from fuzz.checking import batch, report


@pytest.mark.parametrize("seed", range(0, 40, 5))
def test_random_programs_agree_with_the_cpu(seed):
    assert report(batch(seed, 5)) is None
