"""What limber changes in the process, and what it leaves."""

import pytest
from support import in_new_process


@pytest.mark.parametrize(("young", "raised"), [(700, True), (0, False), (90_000, False)])
def test_the_collector_is_never_made_to_run_more_often(young, raised):
    program = f"""
        import gc
        gc.set_threshold({young}, 7, 8)
        torch.ones(3, device=DEV).sum().item()
        print(gc.get_threshold()[0] > {young}, gc.get_threshold()[0] < {young}, *gc.get_threshold()[1:])
    """
    assert in_new_process(program).split() == [str(raised), "False", "7", "8"]


def test_the_cpu_is_as_it_was_once_long_programs_have_ended():
    program = """
        import threading
        torch.set_num_threads(3)
        x = torch.rand(1500, 1500)
        for _ in range(3):
            torch.testing.assert_close((x.to(DEV) @ x.to(DEV)).cpu(), x @ x, rtol=1e-4, atol=0)
        for thread in threading.enumerate():
            if thread.name.startswith("limber"):
                thread.join()
        print(torch.get_num_threads())
    """
    assert in_new_process(program).strip() == "3"
