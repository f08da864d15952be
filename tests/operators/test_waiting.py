"""The functions of linear algebra that PyTorch documents as waiting for the device raise at the call."""

import jax
import numpy as np
import pytest
import torch
from support import DEV, assert_like_cpu, noise, nothing_runs, replaying, to_host
from torch import linalg

from torch_limber import to_jax

SINGULAR, REGULAR = torch.ones(4, 4), torch.eye(4) + 0.5
#: Each fails for `SINGULAR`, and not for `REGULAR`.
CALLS = {
    "cholesky": linalg.cholesky,
    "inv": linalg.inv,
    "inverse": lambda a: a.inverse(),
    "solve": lambda a: linalg.solve(a, a),
    "lu_factor": lambda a: linalg.lu_factor(a).LU,
    "tensorinv": lambda a: linalg.tensorinv(a, 1),
    "tensorsolve": lambda a: linalg.tensorsolve(a, a[0]),
    "matrix_power": lambda a: linalg.matrix_power(a, -2),
    "cholesky_inverse": lambda a: torch.cholesky_inverse(a - 1),
    "lstsq": lambda a: linalg.lstsq(a - 1 + a.triu(3), a, driver="gels")[0],
    "cholesky_ex": lambda a: linalg.cholesky_ex(a, check_errors=True).L,
    "inv_ex": lambda a: linalg.inv_ex(a, check_errors=True).inverse,
    "solve_ex": lambda a: linalg.solve_ex(a, a, check_errors=True).result,
    "svdvals": lambda a: linalg.svdvals(undefined(a)),
    "pinv": lambda a: linalg.pinv(undefined(a)),
    "matrix_rank": lambda a: linalg.matrix_rank(undefined(a)),
    "eigvalsh": lambda a: linalg.eigvalsh(undefined(a)),
    "eig": lambda a: linalg.eig(undefined(a)).eigenvalues.sum(),
}


def undefined(a):
    return a * (a - 1) / (a - 1)


def retrying(call):
    def function(a, total):
        total += 1
        try:
            return call(a), "at once", total
        except RuntimeError as error:
            total += 10
            return call(a + torch.eye(4, device=a.device) * 3 - 0.5), type(error), total

    return function


def assert_same_outcomes(function, reference):
    for a in (SINGULAR, REGULAR):
        got, want = to_host(function(a.to(DEV), torch.zeros((), device=DEV))), reference(a, torch.zeros(()))
        assert got[1] == want[1]
        assert (want[1] == "at once") == (a is REGULAR)
        torch.testing.assert_close(got[::2], want[::2])


@pytest.mark.parametrize("name", CALLS)
def test_an_error_is_caught_at_the_call_and_costs_nothing_else(name):
    assert_same_outcomes(retrying(CALLS[name]), retrying(CALLS[name]))


@pytest.mark.parametrize("name", ["cholesky", "inverse", "matrix_power", "inv_ex"])
def test_it_is_caught_inside_a_compiled_function(name):
    torch.compiler.reset()
    assert_same_outcomes(torch.compile(retrying(CALLS[name])), retrying(CALLS[name]))


def test_an_optimizer_that_catches_it_keeps_its_step():
    class Whitening(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                try:
                    p -= linalg.inv(p)
                except linalg.LinAlgError:
                    p *= 2

    def stepped(*matrices):
        Whitening(matrices, {}).step()
        return matrices

    assert_like_cpu(stepped, REGULAR, SINGULAR, REGULAR * 2)


def test_the_forms_that_return_their_status_do_not_wait():
    a = SINGULAR.to(DEV)
    with nothing_runs():
        found = linalg.cholesky_ex(a), linalg.inv_ex(a), linalg.solve_ex(a, a), linalg.lu_factor_ex(a), a.det()
    assert [int(result.info) for result in found[:-1]] == [2] * 4


@pytest.mark.parametrize("wrap", [lambda function: function, torch.compile], ids=["plain", "compiled"])
def test_a_backward_pass_may_wait_too(wrap):
    def gradients(function, device):
        a = (REGULAR + noise(4, 4) / 9).to(device).requires_grad_()
        return [torch.autograd.grad(function(a * scale), a) for scale in (1.0, 2.0)]

    def loss(a):
        return a.det() + linalg.matrix_norm(a, "nuc").sqrt()

    for function in (loss, lambda a: a.det()):
        with replaying():
            torch.testing.assert_close(to_host(gradients(wrap(function), DEV)), gradients(function, "cpu"))


def test_under_jax_a_failure_is_a_check_like_any_other():
    def function(a):
        return linalg.cholesky(a) + linalg.eigvalsh(a) + linalg.svdvals(a)

    np.testing.assert_allclose(jax.jit(to_jax(function))(REGULAR.numpy()), function(REGULAR), rtol=1e-5)
    with pytest.raises(linalg.LinAlgError):
        to_jax(function)(SINGULAR.numpy())
