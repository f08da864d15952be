import itertools
import math

import pytest
from sampling import covering


@pytest.mark.parametrize("n", [2, 3, 9])
@pytest.mark.parametrize("counts", [(6,), (3, 2), (2, 2, 2), (7, 4), (2, 5, 2)], ids=str)
def test_one_in_keeps_every_value_of_every_parameter_and_no_more_cases_than_it_must(counts, n):
    cases = [dict(enumerate(values)) for values in itertools.product(*map(range, counts))]
    kept = [cases[position] for position in covering(cases, n)]
    assert [len({case[name] for case in kept}) for name in range(len(counts))] == list(counts)
    assert len(kept) == max(*counts, math.ceil(len(cases) / n))
