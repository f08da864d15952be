"""High ranks. The fault here kills its process."""

import pytest
import torch
from fuzz.ways import running
from support import assert_like_cpu, in_new_process


@pytest.mark.parametrize("rank", range(6, 13))
def test_products_are_summed_at_any_rank(rank):
    sizes = [6, 1, 5, 9, 9, 9, *[2] * (rank - 6)][:rank]
    table = torch.randint(4, sizes, generator=torch.Generator().manual_seed(0)).float()
    seen = table[(..., *[slice(1)] * (rank - 3))].clone()
    with running("optimised"):
        assert_like_cpu(lambda a, b: ((a * b).sum(2), (b * b).sum((0, 3)), (a + b).amax(-2)), seen, table)


def test_xla_still_crashes_without_the_guard(oldest_xla):
    program = """
        import faulthandler
        from torch_limber._src.xla import backend
        faulthandler.dump_traceback_later(60, exit=True)  # on some processors it hangs instead
        type(backend.target()).guards = ()
        seen, table = torch.ones(6, 4, 5, 1, 1, 1, 1, 1).to(DEV), torch.ones(6, 4, 5, 9, 9, 9, 9, 9).to(DEV)
        (seen * table).sum(2).cpu()
    """
    with pytest.raises(AssertionError, match=r"Fatal Python error|Timeout"):
        in_new_process(program, PYTHONFAULTHANDLER="1")
