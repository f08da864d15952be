"""PyTorch's operator database in deterministic mode, forward and backward.

There `empty` holds NaN, so this also finds an operator that takes unwritten memory for zeros.
"""

import itertools

from opinfo import comparing
from opinfo.cases import SEED, conclude, for_each
from opinfo.gaps import DETERMINISTIC_GAPS

#: How many samples are searched for ones that the CPU refuses.
SAMPLES = 8
QUICK = {"empty_like", "empty_permuted", "new_empty_strided", "resize_", "put", "nn.functional.max_unpool2d"}


def _is_refused_by_the_mode(op, sample):
    try:
        comparing.plain(op, comparing.moved(op, sample, "cpu"))
    except Exception as error:
        return "deterministic" in str(error)
    return False


def _compare(op, notes, seed):
    dtype = comparing.main_dtype(op)
    samples = comparing.samples_of(op, dtype, seed, grad=op.supports_autograd and dtype.is_floating_point)
    samples = list(itertools.islice(samples, SAMPLES))
    comparing.compare_refusals(op, notes, [sample for sample in samples if _is_refused_by_the_mode(op, sample)])
    is_unwritten = op.name.startswith(comparing.UNWRITTEN)
    comparing.compare(op, notes, iter(samples), dims=[None] * (SAMPLES if is_unwritten else 1), tolerance=2e-3)


@for_each(dict.fromkeys(comparing.OPERATORS, ("deterministic",)), QUICK, DETERMINISTIC_GAPS)
def test_operator_behaves_as_on_the_cpu_in_deterministic_mode(name, aspect, deterministic):
    deterministic()
    conclude(*comparing.observe(comparing.OPERATORS[name], _compare, SEED))
