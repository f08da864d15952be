"""What limber changes in the process, and what it leaves."""

import gc

import pytest
from support import in_new_process

from torch_limber._src.xla import backend


@pytest.mark.parametrize("young", [0, 90_000])
def test_the_collector_is_never_made_to_run_more_often(young):
    before = gc.get_threshold()
    try:
        gc.set_threshold(young, 7, 8)
        backend._collect_less_often()
        assert gc.get_threshold()[:2] == (young, 7)
    finally:
        gc.set_threshold(*before)


def test_the_collector_runs_less_often_and_the_cpu_is_as_it_was_once_long_programs_have_ended():
    program = """
        import gc, threading
        gc.set_threshold(700, 7, 8)
        torch.set_num_threads(3)
        x = torch.rand(1500, 1500)
        for _ in range(3):
            torch.testing.assert_close((x.to(DEV) @ x.to(DEV)).cpu(), x @ x, rtol=1e-4, atol=0)
        for thread in threading.enumerate():
            if thread.name.startswith("limber"):
                thread.join()
        print(torch.get_num_threads(), gc.get_threshold()[0] > 700, *gc.get_threshold()[1:])
    """
    assert in_new_process(program).split() == ["3", "True", "7", "8"]
