import torch
from support import DEV

import torch_limber
from torch_limber._src.runtime import pending


def test_a_block_prints_its_calls_and_their_nodes():
    x = torch.ones(2, 3).to(DEV)
    torch_limber.sync()
    _alive = x.T + 1
    first, *nodes, last = repr(pending.current().tape.calls[-1].fragment.block).splitlines()
    assert (first, last) == ("c0 = call(in0)", "return c0") and "aten.add" in nodes[-1]
