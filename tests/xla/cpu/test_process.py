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


@pytest.mark.parametrize("is_allowed", [True, False])
def test_the_process_is_tuned_unless_that_is_forbidden(is_allowed):
    program = """
        import ctypes, gc, os
        gc.set_threshold(700, 7, 8)
        (torch.ones(1 << 20, device=DEV) * 2).sum().item()
        libc = ctypes.CDLL(None)
        libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
        keeps_memory = libc.malloc(1 << 27) < libc.sbrk(0)  # a block that is mapped afresh lies above the heap
        yields = os.SCHED_BATCH in [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]
        print(keeps_memory, yields, gc.get_threshold()[0] > 700, *gc.get_threshold()[1:])
    """
    printed = in_new_process(program, JAX_PLATFORMS="cpu", LIMBER_TUNE_PROCESS=str(int(is_allowed)))
    assert printed.split() == [*[str(is_allowed)] * 3, "7", "8"]
