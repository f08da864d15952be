"""`torch.compile` makes traces and replays them, and changes no answer."""

import copy

import pytest
import torch
from support import DEV, counting, noise, to_host
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_limber
from torch_limber._src.runtime import report


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch_limber.reset_metrics()


def events(what):
    return report.log.totals[what]


def on_both(run, **options):
    """`run` takes a device, and what stands for `torch.compile` there."""
    got = run(DEV, lambda function: torch.compile(function, **options))
    torch.testing.assert_close(to_host(got), to_host(run("cpu", lambda function: function)))


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.unit("program")
@pytest.mark.parametrize("options", [{}, {"fullgraph": True}, {"mode": "reduce-overhead", "dynamic": True}])
def test_a_compiled_model_trains_in_one_program(options):
    reference, x = model(), noise(6, 3)
    moved = torch.compile(copy.deepcopy(reference).to(DEV), **options)
    for _ in range(2):
        moved.zero_grad()
        with counting() as counts:
            rows = x.to(DEV)
            moved(rows[rows[:, 0] > 0]).square().sum().backward()
            got = next(moved.parameters()).grad.cpu()
        assert (counts["executions"], counts["size_reads"]) == (1, 0)
    reference(x[x[:, 0] > 0]).square().sum().backward()
    torch.testing.assert_close(got, reference[0].weight.grad)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_device_may_first_appear_inside(fullgraph):
    hidden = type("Box", (), {"value": noise(3).to(DEV)})()
    functions = [
        lambda x: x.to(DEV) + 1,
        lambda x: x + torch.ones(3, device=DEV).cpu(),
        lambda x: (hidden.value * 0).cpu() + x + 1,
    ]
    for function in functions:
        compiled = torch.compile(function, fullgraph=fullgraph)
        for seed in range(2):
            torch.testing.assert_close(compiled(noise(3, seed=seed)).cpu(), noise(3, seed=seed) + 1)


def test_calls_on_the_cpu_are_still_compiled():
    graphs = []
    compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    for device, count in [(DEV, 0), ("cpu", 1), (DEV, 1), ("cpu", 1)]:
        torch.testing.assert_close(compiled(noise(3).to(device)).cpu(), noise(3).sin() + 1)
        assert len(graphs) == count


@pytest.mark.parametrize("device", ["cpu", DEV])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_unread_size_that_is_held_elsewhere_hinders_nothing(device, fullgraph):
    rows, graphs = torch.arange(5.0).to(DEV), []
    held = rows[rows > 1].shape[0]
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": fullgraph}
    got = torch.compile(lambda x: x[x > 0].sin().sum() if x.device.type == DEV else x.relu().sin().sum(), **options)
    torch.testing.assert_close(got(noise(4).to(device)).cpu(), noise(4).relu().sin().sum())
    assert (len(graphs), events("trace"), held) == (device == "cpu", device == DEV, 3)


@pytest.mark.parametrize("device", ["cpu", DEV])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_function_may_use_an_unread_size(device, fullgraph):
    rows = torch.arange(5.0).to(DEV)
    shape = rows[rows > 1].shape
    count, x = shape[0], noise(4).to(device)
    for function, args in [
        (lambda x, n: x[:n] + n, [count]),
        (lambda x: x[:3] + torch.ones(count, device=device).sum(), []),
        (lambda x: x[:3] + torch.full(shape, 3.0, device=device), []),
    ]:
        got = torch.compile(function, backend="eager", fullgraph=fullgraph)(x, *args)
        torch.testing.assert_close(got.cpu(), noise(4)[:3] + 3)


def test_a_whole_step_with_its_optimizer():
    def run(device):
        net = model().to(device)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

        def step():
            net(noise(5, 3).to(device)).sum().backward()
            optimizer.step()

        (torch.compile(step) if device == DEV else step)()
        return net[0].weight.detach().cpu()

    torch.testing.assert_close(run(DEV), run("cpu"))


def test_new_lengths_are_replayed_with_no_new_trace():
    def run(device, prepare):
        net, totals = model().to(device), []
        call = prepare(lambda x: net(x + torch.tensor([1.0, 2.0, 3.0], device=x.device)).sum(0) / x.shape[0])
        for i, n in enumerate((3, 4, 5, 9, 2, 7)):
            if i == 3:
                torch_limber.reset_metrics()
            totals.append(call(noise(n, 3).to(device)))
            totals[-1].square().sum().backward()
        assert events("trace") == events("untraced") == 0
        return totals, net[0].weight.grad

    on_both(run)


def test_masks_break_no_graph_and_read_no_size():
    def run(device, prepare):
        net, totals = model().to(device), []
        call = prepare(lambda x, y: (hidden := net(x + y))[hidden[:, 0] > 0].sum() / (x.shape[0] + 1))
        for least in (0, -1, 9, 0.5):
            rows = noise(20, 3).to(device).requires_grad_()
            kept = rows[:, 1] > least
            total = call(rows[kept], rows[kept].sin())
            total.backward()
            totals += [total.item(), rows.grad]
        return totals, net[0].weight.grad

    on_both(run)
    assert (events("trace"), events("untraced"), events("size read")) == (2, 0, 0)


def test_a_selection_of_one_is_still_broadcast():
    on_both(lambda device, prepare: prepare(lambda x: x[x > 0] - x[x == x.max()])(noise(9).to(device)))
    assert "would assume" in torch_limber.explain().details()


def test_a_float_that_changes_and_an_upload_are_traced():
    def run(device, prepare):
        call = prepare(lambda x, gain: x.to(device).sin() * gain)
        return [call(noise(3, seed=i), 1.5 + i) for i in range(12)]

    on_both(run)
    assert events("trace") <= 3 and events("untraced") == 0


def test_an_error_names_the_line_in_the_compiled_function():
    def look_up(ids, table):
        return functional.embedding(ids, table) + 1

    call, table = torch.compile(look_up), noise(5, 2).to(DEV)
    call(torch.tensor([1]).to(DEV), table)
    with pytest.raises(IndexError, match=f"test_compiling.py:{look_up.__code__.co_firstlineno + 1}"):
        call(torch.tensor([7]).to(DEV), table).cpu()
    with pytest.raises(RuntimeError, match="Long, Int"):
        call(noise(1).to(DEV), table)
    assert events("trace") == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_read_may_decide_a_branch(fullgraph):
    def function(x):
        kept = x[x > 0]
        return kept.cumsum(0) if len(kept) > 4 else x * kept.sum().item()

    on_both(
        lambda device, prepare: [prepare(function)(noise(9, seed=i).to(device)) for i in range(3)], fullgraph=fullgraph
    )


def test_a_custom_operator_runs_on_every_call():
    calls = []

    @torch.library.custom_op("test_compiling::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x * len(calls)

    counted.register_fake(torch.empty_like)
    call = torch.compile(lambda x: counted(x) + 1)
    assert [call(torch.ones(()).to(DEV)).item() for _ in range(3)] == [2, 3, 4]
    assert "has to run each time" in torch_limber.explain().details()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_inside_or_around(is_inside, is_reentrant):
    def run(device, prepare):
        net, x = model().to(device), noise(4, 3).to(device).requires_grad_()
        inner = net if is_inside else prepare(net)
        outer = lambda x: checkpoint(inner, x, use_reentrant=is_reentrant)  # noqa: E731
        for _ in range(2):
            (prepare(outer) if is_inside else outer)(x).square().sum().backward()
        return x.grad, net[0].weight.grad

    on_both(run)


def test_a_hook_on_an_activation_sees_its_gradient():
    def run(device, prepare):
        net, kept, seen = model().to(device), [], []
        net[1].register_forward_hook(lambda module, args, out: kept.append(out))
        call = prepare(net)
        for _ in range(2):
            out = call(noise(4, 3).to(device))
            kept[-1].register_hook(seen.append)
            out.sum().backward()
        return seen

    on_both(run)


def test_autocast_is_part_of_what_a_trace_assumes():
    def run(device, prepare):
        call, results = prepare(model().to(device)), []
        for is_on in (False, True, False):
            with torch.autocast(device, torch.bfloat16, enabled=is_on):
                results.append(call(noise(4, 3).to(device)))
        return results

    on_both(run)


def test_a_function_that_met_the_device_out_of_sight_is_still_compiled_for_the_cpu():
    graphs, box = [], type("Box", (), {"value": noise(3).to(DEV)})()
    call = torch.compile(lambda x: box.value + x.to(box.value.device), backend=lambda g, _: graphs.append(g) or g)
    first = call(noise(3))
    box.value = noise(3)
    torch.testing.assert_close(call(noise(3)), first.cpu())
    assert len(graphs) == 1


def test_an_image_may_change_size_without_a_new_graph():
    def run(device, prepare):
        call = prepare(lambda x: functional.interpolate(x, scale_factor=2).sum())
        return [call(noise(1, 1, n, n + 1).to(device)) for n in (3, 4, 5, 6, 7)]

    on_both(run)
    assert events("trace") == 3


def _modes():
    with torch.autograd.forward_ad.dual_level():  # which cannot be nested
        is_transforming = torch._C._are_functorch_transforms_active()
    settings = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(DEV)
    return is_transforming, settings, torch.backends.cuda.flash_sdp_enabled()


class _Cubed(torch.autograd.Function):
    """Its gradient is twice the true one, to show that it is used."""

    forward = staticmethod(lambda x: x**3)
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, gradient: gradient * 6 * ctx.saved_tensors[0] ** 2)


TRANSFORMED = {
    "jacfwd": torch.func.jacfwd(lambda x: x.sin() * x[0]),
    "hessian": torch.func.hessian(lambda x: x.sin().prod()),
    "a custom gradient": torch.func.grad(lambda x: _Cubed.apply(x).sum()),
    "a read under vmap": lambda x: torch.func.vmap(lambda row: row * x.cpu().sum().to(x.device))(x.outer(x)),
}


@pytest.mark.parametrize("function", TRANSFORMED.values(), ids=TRANSFORMED)
def test_a_transform_inside_runs_and_leaves_no_mode_on(function):
    before = _modes()
    on_both(lambda device, prepare: [prepare(function)(noise(3, seed=i).to(device)) for i in range(2)])
    assert _modes() == before


def test_an_error_inside_with_blocks_leaves_no_mode_on():
    @torch.compile
    def pick(x, index):
        with torch.no_grad(), torch.autocast(DEV), sdpa_kernel(SDPBackend.MATH), torch.inference_mode():
            return torch.func.vmap(lambda row: row + x[index].cpu().to(DEV))(x)

    before = _modes()
    with pytest.raises(IndexError):
        pick(noise(3).to(DEV), torch.tensor([7]).to(DEV))
    assert _modes() == before


def test_a_custom_function_has_its_second_derivative():
    def run(device, prepare):
        x = noise(3).to(device).requires_grad_()
        [slope] = torch.autograd.grad(prepare(lambda x: _Cubed.apply(x).sum() + x.sin().sum())(x), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    on_both(run)


def test_a_function_mode_acts_once():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {}) * 2 if function is torch.sin else function(*args, **kwargs or {})

    def run(device, prepare):
        call, x = prepare(lambda x: torch.sin(x) + 1), noise(3).to(device)
        with Doubling():
            return call(x)

    on_both(run)


def test_an_upload_waits_for_a_write_through_an_alias():
    def run(device, prepare):
        def function(x, table, rows):
            rows += 1
            return x * table.to(x.device)

        table = noise(2, 3)
        return [prepare(function)(noise(3).to(device), table, table[1:]) for _ in range(2)]

    on_both(run)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_weight_may_be_swapped_for_the_forward_pass(is_inside):
    def run(device, prepare):
        weight, x = nn.Parameter(noise(3, 3).to(device)), noise(3, 3, seed=1).to(device).requires_grad_()
        layer = lambda x: functional.linear(x, weight) * weight  # noqa: E731

        def swapped(layer, x):
            kept = weight.data
            weight.data = kept.sign()
            y = layer(x)
            weight.data = kept
            return y

        for _ in range(2):
            (prepare(swapped)(layer, x) if is_inside else swapped(prepare(layer), x)).sum().backward()
        return weight.grad, x.grad

    on_both(run)


def test_results_that_owe_each_other_nothing_have_separate_backward_passes():
    def run(device, prepare):
        call, x, y = prepare(lambda a, b: (a.sin(), b.cos())), *(noise(3).to(device).requires_grad_() for _ in "xy")
        for result in call(x.exp(), y.tanh()):
            result.sum().backward()
        y.register_hook(lambda gradient: gradient * 2)
        call(x, y)[0].sum().backward()
        return x.grad, y.grad

    on_both(run)


def test_explain_names_a_function_that_dynamo_gives_up_on():
    def function(x):
        for _ in range(2):
            torch_limber.sync()
        return x + 1

    assert torch.compile(function)(torch.ones(()).to(DEV)).item() == 2
    assert "Dynamo captures none of it" in torch_limber.explain().details()


def test_a_check_on_a_selections_size_is_traced_and_reads_nothing():
    def function(x):
        rows = x[x[:, 0] > -9]
        torch._check(rows.shape[0] >= 2)
        return rows.sum()

    torch_limber.reset_metrics()
    torch.testing.assert_close(torch.compile(function)(noise(5, 3).to(DEV)).cpu(), function(noise(5, 3)))
    assert report.log.totals["trace"] and not report.log.totals["untraced"] and not torch_limber.metrics().size_reads
