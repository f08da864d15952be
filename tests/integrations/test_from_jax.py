import jax
import jax.numpy as jnp
import pytest
import torch
from documented import follow
from jax.experimental import pallas
from support import DEV, assert_like_cpu, counting, noise, nothing_runs
from torch import func

from torch_limber import from_jax


def scores(x, weight, power=2):
    """A row of zeros would give NaN."""
    return (x / jnp.linalg.norm(x, axis=-1, keepdims=True) @ weight) ** power


def scores_in_torch(x, weight, power=2):
    return (x / x.square().sum(-1, keepdim=True).sqrt() @ weight) ** power


exact, padded = from_jax(scores), from_jax(padded={"x": 0})(scores)


def either(ours, theirs=scores_in_torch):
    return lambda *args, **kwargs: (ours if args[0].device.type == DEV else theirs)(*args, **kwargs)


def test_it_runs_inside_the_program_around_it():
    x, weight = noise(4, 3).to(DEV).requires_grad_(), noise(3, 2).to(DEV)
    with nothing_runs():
        exact(x + 1, weight).sum().backward()
    with counting() as counts:
        x.grad.cpu()
    assert counts["executions"] == 1


def test_values_and_gradients_with_views_and_constants(plain_and_poison):
    x, weight = noise(4, 6, dtype=torch.float64), noise(3, 2, seed=1, dtype=torch.float64)
    assert_like_cpu(lambda x, w: [either(exact)(x[:, ::2], w, power=p) for p in (2, 3)], x, weight, grad=True)


def test_complex_gradients_follow_pytorchs_convention():
    ours = from_jax(lambda z: z * z.conj() * z)

    def gradient(z):
        z = z.requires_grad_()
        return torch.autograd.grad(either(ours, lambda z: z * z.conj() * z)(z), z, z.detach() + 1j)

    assert_like_cpu(gradient, noise(3, dtype=torch.complex64))


def test_a_dynamic_size_is_read_so_that_the_function_sees_no_padding(poison):
    centred = from_jax(lambda x: x - x.mean(0))
    assert_like_cpu(either(centred, lambda x: x - x.mean(0)), noise(5, 3), dynamic=0, grad=True, reads=1)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("threshold", [0, 9], ids=["some", "none"])
def test_padded_axes_need_no_read_and_reach_no_gradient(threshold, plain_and_poison):
    assert_like_cpu(lambda x, w: either(padded)(x[x[:, 0] > threshold], w), noise(9, 3), noise(3, 2), grad=True)


def test_padded_axes_change_length_without_a_compile():
    both = from_jax(lambda x, gate: {"y": x * gate.T[..., None]}, padded={"x": (0, 1), "gate": (1, 0)})

    def run(lengths):
        for b, t in lengths:
            x, gate = noise(b, t, 2), noise(t, b)
            torch.testing.assert_close(both(x.to(DEV), gate.to(DEV))["y"].cpu(), x * gate.t()[..., None])

    run([(3, 4), (5, 9), (8, 16)])
    with counting() as counts:
        run([(4, 11), (7, 5), (6, 13)])
    assert counts["compiles"] == 0


@pytest.mark.parametrize("operator", [exact, padded], ids=["exact", "padded"])
def test_function_transforms_compose(operator, poison):
    def transformed(x, weight):
        function = either(operator)
        first = func.vmap(func.grad(lambda x, w: function(x, w).sum(), 1), (1, None))(x, weight)
        second = func.grad(lambda w: func.grad(lambda w: function(x[0], w).sum())(w).square().sum())(weight)
        return first.contiguous(), second.contiguous(), func.jvp(function, (x[0], weight), (x[1], weight))

    assert_like_cpu(transformed, noise(4, 2, 3), noise(3, 2))


def test_trees_integers_and_unused_results():
    best = from_jax(lambda xs, *, index: (jnp.maximum(*xs)[index], index + 1, xs[0] * 2))
    theirs = lambda xs, index: (torch.maximum(*xs)[index], index + 1, None)  # noqa: E731

    def run(a, b, index):
        return (best if a.device.type == DEV else theirs)([a, b], index=index)[:2]

    assert_like_cpu(run, noise(4), noise(4, seed=1), torch.tensor([3, 0]), grad=True)


def test_jaxs_default_dtype_stays_narrow_for_narrow_inputs():
    assert from_jax(lambda x: x + jnp.ones(2))(torch.ones(2, device=DEV)).dtype == torch.float32


def test_a_pallas_kernel_with_its_own_gradient(plain_and_poison):
    def multiply_blocks(a, b, out):
        out[...] = a[...] * b[...]

    def multiply(a, b):
        block = pallas.BlockSpec((2, a.shape[1]), lambda i: (i, 0))
        result = jax.ShapeDtypeStruct(a.shape, a.dtype)
        blocks = {"grid": (pallas.cdiv(len(a), 2),), "in_specs": [block, block], "out_specs": block}
        return pallas.pallas_call(multiply_blocks, result, **blocks, interpret=True)(a, b)

    @jax.custom_vjp
    def square(x):
        return multiply(x, x)

    square.defvjp(lambda x: (square(x), x), lambda x, grad: (multiply(2 * x, grad),))
    assert_like_cpu(either(from_jax(square, padded={"x": 0}), torch.square), noise(5, 3), dynamic=0, grad=True)


def test_mistakes_are_refused_at_the_call():
    x = noise(4, 3).to(DEV)
    with pytest.raises(ValueError, match="lacks the padded axes"):
        from_jax(lambda x: x.sum(0), padded={"x": 0})(x)
    with pytest.raises(ValueError, match="just once"):
        from_jax(lambda x: x @ x.T, padded={"x": 0})(x)
    with pytest.raises(ValueError, match="no parameter"):
        from_jax(lambda x: x, padded={"y": 0})
    with pytest.raises(RuntimeError, match="differ in size"):
        from_jax(lambda x, y: x + y, padded={"x": 0, "y": 0})(x, x[:3])
    with pytest.raises(RuntimeError, match="same device"):
        exact(x, noise(3, 2))
    with pytest.raises(TypeError, match="dot_general"):
        exact(x, x)


def test_the_recipe(poison):
    def run(x, weight):
        if x.device.type == DEV:
            return follow("Your own kernels", x=x, weight=weight).y
        return torch.nn.functional.rms_norm(x[x[:, 0] > 0], [3], weight, 1e-6)

    assert_like_cpu(run, noise(6, 3), noise(3, seed=1), grad=True)
