"""An error loses nothing: it arrives once, names the user's line, and leaves tensors as they were before it."""

import concurrent.futures
import runpy
import sys
import threading

import pytest
import torch
from support import DEV, counting, in_new_process, noise
from torch import nn
from torch.nn import functional

import torch_limber
from torch_limber._src import debug
from torch_limber._src.runtime import run
from torch_limber._src.runtime.cache import executables


def on_device(*values):
    return torch.tensor(values).to(DEV)


MISTAKES = {
    "index": lambda x, i: x[i + 3],
    "index_put": lambda x, i: x.clone().index_put_((i - 9,), x[0]),
    "gather": lambda x, i: x.gather(1, i[None] + 3),
    "embedding": lambda x, i: functional.embedding(i - 1, x),
    "label": lambda x, i: functional.cross_entropy(x[:2], i + 3),
    "division": lambda x, i: i // i,
    "remainder": lambda x, i: i % i,
    "empty max": lambda x, i: x[x > 100].max(),
    "empty argmin": lambda x, i: x[x[:, 0] > 100].argmin(0),
    "select": lambda x, i: x[x > 100].select(0, 0),
    "sizes": lambda x, i: x[x > 100].view(2, 2),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_has_the_cpus_type_and_the_users_line_and_takes_back_what_followed(name):
    mistake, x, index = MISTAKES[name], noise(3, 4), torch.tensor([0, 1])
    with pytest.raises((IndexError, RuntimeError)) as wanted:
        mistake(x, index)
    state = on_device(1.0, 2.0)
    with pytest.raises(wanted.type, match=f"test_errors.py:{mistake.__code__.co_firstlineno}") as raised:
        state.mul_(10)
        mistake(x.to(DEV), index.to(DEV))
        state[1:].zero_()
        state.tolist()
    assert raised.type is wanted.type
    assert state.tolist() == [10, 20]


def test_the_first_of_two_mistakes_wins_and_is_raised_once():
    index = on_device(5, 0)
    on_device(1.0)[index]
    second = index // index
    with pytest.raises(IndexError):
        torch_limber.sync()
    torch_limber.sync()
    with pytest.raises(IndexError):
        second.tolist()


def test_what_owes_something_to_a_mistake_raises_again_and_all_else_has_its_value():
    x = on_device(1.0, 2.0)
    before, after = x * 2, x * x[on_device(2)]
    cache, doubled = (before + x).sin_().unsqueeze_(0), x.mul_(2) + 1
    for read in (before.tolist, after.tolist, after[:1].tolist, after.sum, doubled.tolist):
        with pytest.raises(IndexError):
            read()
    assert before.tolist() == [2, 4] and x.tolist() == [1, 2]
    torch.testing.assert_close(cache.cpu(), torch.tensor([[3.0, 6.0]]).sin())
    assert after.copy_(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.resize_(5, 5).zero_(),
        lambda x: x.t_(),
        lambda x: x.set_(x * 0),
        lambda x: setattr(x, "data", x[x > 0].double()),
        lambda x: x.copy_(torch.zeros(2, 3)),
        lambda x: x.untyped_storage().resize_(0),
        lambda x: torch.cat([x.clone()] * 2, out=x.resize_(0)),
    ],
)
def test_changes_of_shape_and_storage_are_taken_back_too(change):
    x = noise(2, 3).to(DEV)
    row = x[1]
    x[on_device(2)]
    change(x)
    with pytest.raises(IndexError):
        torch_limber.sync()
    row += 1
    torch.testing.assert_close(x.cpu(), noise(2, 3) + torch.tensor([[0], [1]]), check_stride=True)


@pytest.mark.parametrize("reads", [True, False], ids=["reading", "never reading"])
def test_training_goes_on_after_a_bad_batch(reads):
    def train(device):
        torch.manual_seed(0)
        model, caught = nn.Linear(4, 3).to(device), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(label):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(noise(2, 4).to(device)), torch.tensor([0, label]).to(device))
            loss.backward()
            optimizer.step()
            return loss.item() if reads else None

        step(1)
        step(2)
        with pytest.raises(IndexError):
            step(7)
            step(0)
            caught += 1
        step(1)
        return model.weight.detach().cpu(), caught

    torch.testing.assert_close(train(DEV), train("cpu"))


def test_an_exception_in_a_backward_hook_arrives_as_itself():
    x = on_device(1.0).requires_grad_()
    x.register_hook(lambda _: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        (x * 2).sum().backward()


def failing_once(monkeypatch, owner, name, error):
    original = getattr(owner, name)

    def fail(*_, **__):
        monkeypatch.setattr(owner, name, original)
        raise error

    run.caches.clear()
    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize(
    ("owner", "name", "length"),
    [(executables, "build", 11), (run.Run, "launch", 12), (run.Run, "_believed", 13)],
    ids=["while compiling", "before the run", "after the run"],
)
def test_ctrl_c_leaves_the_work_pending(cold, monkeypatch, owner, name, length):
    state = torch.ones(length << 16).to(DEV)  # large enough to be donated
    state.add_(1)
    failing_once(monkeypatch, owner, name, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        state.cpu()
    state.mul_(3)
    assert state.cpu().unique().tolist() == [6]


def test_a_failed_compile_leaves_the_weights_as_they_were(cold, monkeypatch):
    state = on_device(1.0, 2.0)
    state.add_(1)
    failing_once(monkeypatch, executables, "build", RuntimeError("the compiler gave up"))
    with pytest.raises(RuntimeError, match="the compiler gave up"):
        state.cpu()
    assert state.tolist() == [1, 2]
    assert state.add_(1).tolist() == [2, 3]


def test_running_out_of_memory_names_the_largest_tensor():
    state = on_device(1.0, 2.0)
    state.add_(1)
    huge, line = torch.ones(1 << 24, 1 << 24, device=DEV), sys._getframe().f_lineno
    state.zero_()
    with pytest.raises(torch.OutOfMemoryError, match=rf"float32\[16777216, 16777216\] at \S*test_errors.py:{line}"):
        huge.cpu()
    assert state.tolist() == [2, 3]


def test_an_error_stays_in_its_own_thread():
    turn = threading.Barrier(3, timeout=300)

    def work(index):
        state = on_device(1.0, 2.0)
        state[on_device(index)].sum()
        state.add_(1)
        turn.wait()
        try:
            return state.tolist()
        except IndexError:
            return "failed", state.tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [0, 5, 1])) == [[2, 3], ("failed", [1, 2]), [2, 3]]


def test_work_that_a_finished_thread_left_pending_is_not_lost():
    state = on_device(1.0, 2.0)
    state.mul_(2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        kept = pool.submit(lambda: state.add_(1)[state > 3]).result()
    assert (kept + 1).tolist() == [6] and state.tolist() == [3, 5]


def test_a_forked_child_is_told_and_its_parent_goes_on():
    printed = in_new_process("""
        import os, warnings
        warnings.simplefilter("ignore")
        x = torch.ones(2, device=DEV)
        x.tolist()
        y = x + 1
        if os.fork() == 0:
            for use in (y.tolist, x.sum, lambda: torch.ones(1).to(DEV)):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            torch.manual_seed(0)
            os._exit(0)
        print(os.wait()[1], y.tolist())
    """)
    assert printed.split("\n") == ["True", "True", "True", "0 [2.0, 2.0]", ""]


def test_an_unknown_debugging_mode_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("LIMBER_DEBUG", "posion")
    with pytest.raises(ValueError, match="LIMBER_DEBUG='posion'"):
        runpy.run_path(debug.__file__)


def test_in_eager_mode_a_mistake_is_raised_at_once(debugging):
    debugging("eager")
    with pytest.raises(IndexError):
        on_device(1.0)[on_device(1)]


def test_a_very_long_chain_takes_few_programs():
    x = torch.zeros((), dtype=torch.int32).to(DEV)
    with counting() as counts:
        for _ in range(100_000):
            x = x + 1
        assert x.item() == 100_000
    assert counts["compiles"] <= 4


def test_ctrl_c_while_an_operator_is_recorded_loses_only_that_operator(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    x = torch.ones(2).to(DEV) * 3
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("torch_limber._src.record.recorder.Storage", interrupt)
        x + 1
    assert x.tolist() == [3, 3]


@pytest.mark.parametrize("has_grad", [True, False])
def test_a_stale_view_does_not_upset_a_roll_back(has_grad):
    base = noise(3).to(DEV).requires_grad_() * 1
    with torch.set_grad_enabled(has_grad):
        view = base[1:]
    base.mul_(2)
    with pytest.raises(IndexError, match="arrived late"):
        base[torch.tensor([3]).to(DEV)].cpu()
    torch.testing.assert_close(base.detach().cpu()[1:], 2 * noise(3)[1:])
    assert view.shape == (2,)


@pytest.mark.parametrize(
    "change", [lambda y: y.mul_(2), lambda y: y[1].zero_(), lambda y: y.t_(), lambda y: torch._foreach_mul_([y], 2.0)]
)
@pytest.mark.parametrize("is_view", [False, True])
def test_a_change_that_was_taken_back_is_not_differentiated(change, is_view):
    x = noise(2, 2).to(DEV).requires_grad_()
    y, untouched = (x * 3)[:] if is_view else x * 3, x + 1
    x[on_device(2)]
    change(y)
    with pytest.raises(IndexError):
        torch_limber.sync()
    torch.testing.assert_close(y.detach().cpu(), noise(2, 2) * 3)
    with pytest.raises(RuntimeError, match="cannot take back autograd's record"):
        y.sum().backward()
    (untouched * y.detach()).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), noise(2, 2) * 3)


def test_a_write_that_fails_is_not_differentiated():
    x = on_device(1.0, -2.0, 3.0).requires_grad_()
    kept = x[x > 0]
    kept.index_fill_(0, on_device(0, 2), 0.0)
    with pytest.raises(IndexError):
        torch_limber.sync()
    assert kept.tolist() == [1, 3]
    with pytest.raises(RuntimeError, match="cannot take back autograd's record"):
        kept.sum().backward()


def test_work_from_before_a_mistake_survives_ctrl_c_and_later_writes(monkeypatch):
    x = noise(3).to(DEV) + 1
    x[torch.tensor([3]).to(DEV)]
    launch = run.Run.launch

    def interrupted(self):
        if self.tape.failure is not None:
            raise KeyboardInterrupt
        launch(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.Run, "launch", interrupted)
        torch_limber.sync()
    x.mul_(2)
    with pytest.raises(IndexError, match="arrived late"):
        torch_limber.sync()
    torch.testing.assert_close(x.cpu(), 2 * (noise(3) + 1))
