"""PyTorch code as a JAX function."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from documented import follow
from jax.experimental import checkify
from support import DEV, in_new_process, noise, nothing_runs
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_limber import from_jax, to_jax

HERE = r"test_to_jax\.py:\d+"


def arrays(tree):
    return jax.tree.map(lambda tensor: jnp.asarray(tensor.detach().numpy()), tree)


def assert_close(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, arrays(want))


def assert_same_gradients(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    got = jax.jit(jax.value_and_grad(to_jax(function), range(len(inputs))))(*arrays(inputs))
    loss = function(*[x.clone() for x in inputs])
    assert_close(got, (loss, torch.autograd.grad(loss, inputs, materialize_grads=True)))


def best_of_the_positive_rows(x, weight):
    """It has a size that depends on data, and autograd saves indices in int64."""
    return (x[x[:, 0] > 0] @ weight).max(1).values.tanh().mean()


def test_pytrees_numbers_views_and_writes():
    def function(batch, scale, *, name):
        x = batch["x"].t().clone()
        x[1:].mul_(scale)
        return {name: x.sum(0) + torch.arange(3), "rest": (x.sort(0), x[:0], None, 2.5)}

    x = noise(3, 4)
    want = function({"x": x}, 2.0, name="sum")
    for converted in (to_jax(function), jax.jit(to_jax(function), static_argnames="name")):
        got = converted({"x": x.numpy()}, 2.0, name="sum")
        assert_close((got["sum"], *got["rest"][:2]), (want["sum"], tuple(want["rest"][0]), want["rest"][1]))
        assert got["rest"][2:] == (None, 2.5)
    assert to_jax(lambda: 3)() == 3


def test_a_size_from_data_under_grad_vmap_and_scan():
    converted, xs, weight = to_jax(best_of_the_positive_rows), noise(3, 9, 4), noise(4, 2, seed=1).requires_grad_()
    losses = torch.stack([best_of_the_positive_rows(x, weight) for x in xs])
    each = torch.stack([torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in losses])

    def scanned(weight, xs):
        return jax.lax.scan(lambda total, x: (total + converted(x, weight), None), 0.0, xs)[0]

    assert_close(jax.jit(jax.vmap(jax.value_and_grad(converted, 1), (0, None)))(*arrays((xs, weight))), (losses, each))
    assert_close(jax.jit(jax.value_and_grad(scanned))(*arrays((weight, xs))), (losses.sum(), each.sum(0)))
    mapped = jax.grad(lambda weight, xs: jax.vmap(jax.checkpoint(converted), (0, None))(xs, weight).sum())
    assert_close(jax.jit(mapped)(*arrays((weight, xs))), each.sum(0))


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: -grad)


def _hooked(x, y):
    z = x * y
    if z.requires_grad:
        z.register_hook(lambda grad: grad.clamp(max=0.1))
    return z.exp().sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (_Reversed.apply(3 * x) * y.detach()).sum(),
        _hooked,
        lambda x, y: checkpoint(lambda x: (x * y).sin(), x, use_reentrant=False).sum(),
        lambda x, y: torch.func.grad(lambda x: (x * y).sin().sum())(x).sum(),
        lambda x, y: torch.stack(torch._foreach_sin(torch._foreach_mul([x, y], [y, y]))).exp().sum(),
        lambda x, y: (x.double() * y).exp().sum(),
    ],
    ids=["custom", "hook", "checkpoint", "torch.func", "foreach", "float64"],
)
def test_gradients_are_autograds(function):
    assert_same_gradients(function, noise(5), noise(5, seed=1))


def test_a_complex_gradient_follows_jaxs_convention():
    z = arrays(noise(3, dtype=torch.complex64))
    got, want = (jax.grad(lambda z, f=f: abs(f(z) + 1j).sum())(z) for f in (to_jax(lambda z: z * z), jnp.square))
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_an_unused_result_plays_no_part_in_a_gradient():
    gradient, _ = jax.grad(to_jax(lambda x: (x.sum(), x.sqrt())), has_aux=True)(jnp.zeros(2))
    assert gradient.tolist() == [1, 1]


def test_gradients_of_gradients():
    third = jax.grad(jax.grad(jax.grad(to_jax(lambda x: x.exp() * x.sin()))))
    assert jax.jit(third)(0.5) == pytest.approx(2 * np.exp(0.5) * (np.cos(0.5) - np.sin(0.5)), rel=1e-5)


def test_closed_over_tensors_are_constants_of_each_call():
    scale, order = torch.ones(3, device=DEV) + 1, torch.tensor([2, 1, 0], device=DEV)
    converted = to_jax(lambda x: (x * scale)[order])
    result, pullback = jax.vjp(converted, jnp.arange(3.0))
    scale += 1
    order.copy_(torch.arange(3))
    assert result.tolist() == [4, 2, 0] and pullback(jnp.arange(3.0))[0].tolist() == [4, 2, 0]
    assert converted(jnp.arange(3.0)).tolist() == [0, 3, 6]


def test_a_recording_leaves_no_mark_on_a_constant():
    mask, nothing = torch.tensor([True, False, True]).to(DEV), torch.empty(0, device=DEV)
    converted = jax.jit(to_jax(lambda x: torch.cat([nothing, torch.arange(3.0)[mask].dot(x)[None]])))
    assert np.isnan(converted(jnp.ones(3))).all()
    assert converted(jnp.ones(2)).tolist() == [2] and nothing.tolist() == []


@pytest.mark.parametrize("device", ["cpu", DEV])
def test_a_module_on_either_device(device):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval(), noise(2, 4)
    converted = jax.jit(to_jax(copy.deepcopy(model).to(device)))
    assert_close(converted(arrays(x)), model(x))
    with pytest.raises(RuntimeError, match=f"writes to a tensor that it is not given, at .*{HERE}"):
        to_jax(model.train().to(device))(arrays(x))
    assert model[1].num_batches_tracked == 0


def test_a_function_may_close_over_cpu_tensors():
    model, shift = (
        nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Linear(3, 8), nn.LayerNorm(8)).eval(),
        noise(8),
    )
    assert_same_gradients(lambda x: (model(x) + shift).sin().sum(), noise(2, 2, 4))
    with pytest.raises(RuntimeError, match="the one written to is on cpu"):
        to_jax(lambda x: shift.add_(x))(jnp.ones(8))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Adam keeps its step on the default device, and reads it")
def test_an_optimizers_step_inside():
    def step(weight, x):
        optimizer = torch.optim.Adam([weight.requires_grad_()], 0.1)
        (weight * x).sin().sum().backward()
        optimizer.step()
        return weight

    assert_close(jax.jit(to_jax(step))(*arrays((noise(3), noise(3, seed=1)))), step(noise(3), noise(3, seed=1)))


class _Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return x * 2


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(2), _Counter], ids=["in place", "assigned"])
def test_a_write_to_a_buffer_is_returned_or_refused(make):
    model, moved, x = make(), make().to(DEV), noise(5, 2)
    given = arrays(dict(make().named_buffers()))

    def step(buffers, x):
        return torch.func.functional_call(moved, buffers, x), buffers

    assert_close(jax.jit(to_jax(step))(given, arrays(x)), (model(x), dict(model.named_buffers())))
    with pytest.raises(RuntimeError, match="writes to an argument that it does not return"):
        to_jax(lambda *args: step(*args)[0])(given, arrays(x))
    with pytest.raises(RuntimeError, match="it is not given"):
        to_jax(moved)(arrays(x))
    assert_close(given, {name: buffer.cpu() for name, buffer in moved.named_buffers()})


_GENERATOR = torch.Generator()


def _swallowing(x):
    try:
        return x * float(x.sum())
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0], "the size of a result depends on data"),
        (lambda x: x[x > 0].shape[0], "it returns a size"),
        (lambda x: x * len(x[x > 0]), "it reads a size"),
        (lambda x: x if x.sum() > 0 else -x, "a value was read"),
        (_swallowing, "a value was read"),
        (lambda x: x.repeat_interleave(x.long()).sum(), "has no bound"),
        (lambda x: torch.linalg.ldl_factor(x.view(2, 2))[0], "would fall back"),
        (lambda x: x.add_(1)[1:], "writes to an argument"),
        (lambda x: x + torch.rand((), device="cpu"), "draws random numbers on the CPU"),
        (lambda x: x.clone().normal_(generator=_GENERATOR), "draws from a generator"),
        (lambda x: slice(x), "returns a slice"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_pending_work_alone(function, reason):
    pending, state = torch.ones(2, device=DEV) + 1, torch.limber.get_rng_state()
    with nothing_runs(), pytest.raises(RuntimeError, match=f"{reason}.*{HERE}.*\n."):
        jax.jit(to_jax(function))(jnp.ones(4))
    assert pending.tolist() == [2, 2] and torch.equal(torch.limber.get_rng_state(), state)


def test_data_cannot_be_given_to_a_closed_over_tensor():
    kept = torch.ones(2).to(DEV)
    with pytest.raises(RuntimeError, match="not given"):
        to_jax(lambda x: setattr(kept, "data", x))(jnp.zeros(2))
    assert kept.tolist() == [1, 1]


def test_a_bad_index_poisons_every_result_and_checkify_names_it():
    converted = to_jax(lambda x, index: (x[index].sum(), (x * 2, x.argmax())))
    x, good, bad = jnp.arange(3.0), jnp.array([1]), jnp.array([3])
    step = jax.jit(jax.vmap(jax.value_and_grad(converted, has_aux=True), (None, 0)))
    (sums, (doubled, largest)), gradients = step(x, jnp.stack([good, bad]))
    assert (sums[0], largest[0], gradients[0].tolist()) == (1, 2, [0, 1, 0])
    assert np.isnan([sums[1], *doubled[1], *gradients[1]]).all() and largest[1] == -(2**31)
    with pytest.raises(IndexError, match=HERE):
        converted(x, bad)
    checked = jax.jit(checkify.checkify(converted))
    assert checked(x, good)[0].get() is None
    with pytest.raises(checkify.JaxRuntimeError, match=f"(?s)IndexError.*{HERE}"):
        checked(x, bad)[0].throw()


def test_64_bits_inside_whatever_the_users_setting():
    converted = to_jax(lambda x, shift: (x.long() << 40) >> shift)
    assert jax.jit(converted)(jnp.array([3]), 39).tolist() == [6] and not jax.config.jax_enable_x64
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        converted(jnp.array([3]), 0)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.jit(converted)(jnp.array([3]), 0).tolist() == [3 << 40]


def test_int32_stays_unless_pytorch_wants_int64():
    assert to_jax(lambda x: x * x >> 16)(jnp.array(1 << 16)) == 0
    scores, labels = noise(3, 4), torch.tensor([1, 0, 3])
    assert_close(jax.jit(to_jax(F.cross_entropy))(*arrays((scores, labels))), F.cross_entropy(scores, labels))
    of_some = to_jax(lambda scores, labels: F.cross_entropy(scores[labels > 0], labels[labels > 0]))
    assert_close(of_some(*arrays((scores, labels))), F.cross_entropy(scores[::2], labels[::2]))


def test_random_numbers_follow_the_key_in_both_passes():
    def function(x):
        first, second = F.dropout(x), checkpoint(F.dropout, x, use_reentrant=False)
        return (first + 2 * second).sum(), (first, second)

    x, keys = jnp.ones(500), jax.vmap(jax.random.key)(jnp.array([0, 0, 1]))
    step = jax.vmap(lambda key: jax.grad(to_jax(function), has_aux=True)(x, key=key))
    gradient, (first, second) = jax.tree.map(np.asarray, jax.jit(step)(keys))
    assert (gradient == first + 2 * second).all() and 0.8 < first.mean() < 1.2
    assert (first[0] == first[1]).all() and (first[0] != first[2]).any() and (first != second).any()
    with pytest.raises(TypeError, match=f"{HERE}: pass key="):
        to_jax(function)(x)
    assert to_jax(lambda query, key: query + key)(1.0, key=jnp.ones(())) == 2


def test_long_attentions_dropout_needs_the_key_too():
    attend = to_jax(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    with pytest.raises(TypeError, match="pass key="):
        jax.eval_shape(attend, jnp.ones((1, 1, 4096, 2)))


def test_a_function_that_seeds_its_own_generator_needs_no_key():
    def function(x):
        return x.clone().normal_(generator=torch.Generator().manual_seed(3))

    assert_close(to_jax(function)(jnp.ones(4)), function(torch.ones(4, device=DEV)).cpu())


def test_jax_inside_pytorch_inside_jax():
    inner = from_jax(lambda x: jnp.sin(x))
    assert jax.grad(to_jax(lambda x: inner(x * 2)))(0.5) == pytest.approx(2 * np.cos(1.0))


def test_a_write_that_reads_its_own_storage_is_guarded():
    """With only the barrier that limber's own programs have, XLA's default options give a wrong answer."""

    def function(x):
        history = x.view(8, 6).clone()
        history[1:] = history[:-1].clone()
        return history

    assert_close(jax.jit(to_jax(function))(jnp.arange(48.0)), function(torch.arange(48.0)))


def test_a_large_maximum_keeps_a_nan():
    x = jnp.ones((128, 128)).at[3, 5].set(jnp.nan)
    assert np.isnan(jax.jit(to_jax(lambda x: (x.amax(), x.relu().sum())))(x)).all()


def test_a_gradient_is_exported_for_every_platform():
    def step(x, weight):
        return jax.grad(to_jax(best_of_the_positive_rows))(x, weight).cumsum(0)

    given = arrays((noise(9, 4), noise(4, 2)))
    exported = jax.export.export(jax.jit(step), platforms=("cpu", "cuda", "tpu"))(*given)
    np.testing.assert_allclose(jax.export.deserialize(exported.serialize()).call(*given), jax.jit(step)(*given))
    with pytest.raises(TypeError, match="fixed sizes"):
        jax.export.export(jax.jit(to_jax(torch.sin)))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))


@pytest.mark.long
def test_explicit_meshes_and_shard_map():
    program = """
        import jax, numpy as np
        from jax.sharding import PartitionSpec as P

        def loss(weight, x):
            return (x[x[:, 0] > 0] @ weight).tanh().sum()

        weight, x = torch.randn(4, 2, requires_grad=True), torch.randn(8, 4)
        (want,) = torch.autograd.grad(loss(weight, x), weight)
        gradient = jax.grad(torch_limber.to_jax(loss))
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
            weight, x = weight.detach().numpy(), jax.device_put(x.numpy(), P("data"))
            whole = jax.jit(gradient)(jax.device_put(weight, P("data")), x)
            by_hand = jax.jit(jax.shard_map(gradient, out_specs=P()))(jax.device_put(weight, P()), x)
        np.testing.assert_allclose([whole, by_hand], [want.numpy()] * 2, atol=1e-5)
        print(whole.addressable_shards[0].data.shape)
    """
    assert in_new_process(program, JAX_NUM_CPU_DEVICES="2").strip() == "(2, 2)"


def test_the_documented_step():
    step = follow("PyTorch code as a JAX function", "scaling.md", x=jnp.ones((3, 8)), y=jnp.array([1, jnp.nan, 2]))
    assert step.value > 0 and all(np.isfinite(gradient).all() for gradient in step.gradients.values())


def test_no_tracer_is_kept():
    with jax.checking_leaks():
        assert jax.jit(jax.grad(to_jax(lambda x: x * x)))(3.0) == 6


def test_bad_arguments():
    with pytest.raises(TypeError, match="function or a module"):
        to_jax(3)
    with pytest.raises(TypeError, match="passed as key="):
        to_jax(torch.sin)(jax.random.key(0))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        to_jax(torch.mm)(jnp.ones((2, 3)), jnp.ones((2, 3)))
