"""A call that raises at once leaves nothing on the tape: no check, fact, write or count."""

import pytest
import torch
from support import DEV, noise, nothing_runs, to_host
from torch.nn import functional

from torch_limber._src.runtime import pending

#: Each gets a matrix, a mask that keeps two of its rows, and those rows.
REFUSED = {
    "assignment through a mask": lambda x, mask, rows: x.__setitem__(mask, x[:3].long()),
    "assignment through a new mask": lambda x, mask, rows: x.__setitem__((slice(None), mask[:3]), x.long()),
    "second index": lambda x, mask, rows: rows[3, 9],
    "view with a fact": lambda x, mask, rows: rows.__setitem__(..., x[:3, :2]),
    "composite": lambda x, mask, rows: functional.cross_entropy(rows, mask[:3].long(), weight=x[0, :2]),
    "product": lambda x, mask, rows: torch.addmm(x[:3], rows, x[:3].long()),
    "out": lambda x, mask, rows: torch.masked_select(x, mask[:, None], out=mask),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_call_costs_no_later_work(name):
    def run(device):
        x, mask = noise(4, 3).to(device), torch.tensor([True, False, True, False]).to(device)
        rows = x[mask]
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            REFUSED[name](x, mask, rows)
        x += 1
        return x, rows * 2, x[mask], x[:, mask[:3]], x.masked_select(mask[:, None])

    torch.testing.assert_close(to_host(run(DEV)), run("cpu"))


def test_the_tape_is_as_it_was():
    x, mask, wrong = noise(4).to(DEV) + 1, torch.ones(4, dtype=torch.bool).to(DEV), torch.ones(2).long().to(DEV)
    tape = pending.current().tape

    def contents():
        return [list(part) for part in (tape.calls, tape.leaves, tape.origins, tape.checked, tape.facts, tape.writes)]

    before = contents()
    with nothing_runs(), pytest.raises(RuntimeError, match="dtypes"):
        torch.index_put_(x, (mask,), wrong)
    assert contents() == before


def test_the_rows_of_a_refused_list_are_not_written():
    first, blank, whole = torch.ones(2).to(DEV), torch.empty(2, device=DEV), torch.ones(2).long().to(DEV)
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch._foreach_add_([first, blank, whole], 0.5)
    assert (first.tolist(), (blank * 0).tolist()) == ([1, 1], [0, 0])
