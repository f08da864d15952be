import pytest
import torch
from support import DEV, assert_like_cpu, counting, noise
from torch import linalg

ROWS = noise(5, 7, dtype=torch.float64)


def gram(x):
    return x @ x.mH


SQUARE = {
    "cholesky": lambda x: linalg.cholesky(gram(x), upper=True),
    "solve": lambda x: (linalg.solve(gram(x).tril(1), x), linalg.inv(gram(x))),
    "slogdet": lambda x: linalg.slogdet(gram(x).flip(0)),
    "triangular": lambda x: linalg.solve_triangular(gram(x), x.mT, upper=False, left=False),
    "exponential": lambda x: linalg.matrix_exp(gram(x).triu() / 4),
}


@pytest.mark.parametrize("name", SQUARE)
def test_a_matrix_whose_side_depends_on_data_is_not_read(name, poison):
    assert_like_cpu(SQUARE[name], ROWS, dynamic=0, grad=True)


@pytest.mark.parametrize("dynamic", [0, 1])
def test_rectangular_factors_take_padding(dynamic, poison):
    x = noise(5, 7, dtype=torch.complex128)
    assert_like_cpu(lambda x: (linalg.lu(x), linalg.qr(x), linalg.qr(x.mT)), x, dynamic=dynamic)


def test_spectral_factors_rebuild_each_matrix_of_a_dynamic_batch(poison):
    def rebuilt(x):
        u, s, vh = linalg.svd(x, full_matrices=False)
        values, vectors = linalg.eigh(gram(x))
        roots, basis = linalg.eig(x[..., :3])
        general = (basis * roots[:, None]) @ linalg.inv(basis)
        return (u * s[:, None]) @ vh, (vectors * values[:, None]) @ vectors.mT, values, general

    assert_like_cpu(rebuilt, noise(4, 3, 5, dtype=torch.float64), dynamic=0)


def test_cholesky_names_the_minor_that_is_not_positive(plain_and_poison):
    diagonals = torch.tensor([[1.0, 2, 3], [1, -2, 3], [1, 2, 0], [-1, -1, -1]])
    assert linalg.cholesky_ex(diagonals.diag_embed().to(DEV)).info.tolist() == [0, 2, 3, 1]


def test_a_failed_cholesky_keeps_the_columns_that_it_finished():
    a = torch.tensor([[4.0, 2, 2], [2, 5, 3], [2, 3, -7]])
    assert_like_cpu(lambda a: (linalg.cholesky_ex(a), linalg.cholesky_ex(a, upper=True)), torch.stack([a, a.abs()]))


@pytest.mark.parametrize("sizes", [(6, 3), (3, 6)])
def test_least_squares_by_qr_is_not_disturbed_by_scales(sizes):
    scales = torch.tensor([1, 1e-8, 1e8])
    a = noise(*sizes) * (scales if sizes[1] == 3 else scales[:, None])
    both = torch.stack([a, torch.zeros_like(a)])
    assert_like_cpu(lambda a, b: linalg.lstsq(a, b, driver="gels")[0], both, noise(2, sizes[0], 2), rtol=1e-3, atol=0)


def test_a_new_side_compiles_nothing():
    def solved(side, device):
        x = noise(side, 20, dtype=torch.float64).to(device)
        return torch.cholesky_solve(x, linalg.cholesky(gram(x))).cpu()

    for side in (14, 13):
        solved(side, DEV)
    with counting() as counts:
        torch.testing.assert_close(solved(11, DEV), solved(11, "cpu"))
    assert counts["compiles"] == 0


@pytest.mark.parametrize("dynamic", [0, -1])
def test_least_squares_has_a_gradient_whichever_size_depends_on_data(dynamic):
    a, b = noise(2, 5, 3, dtype=torch.float64), noise(2, 5, 2, seed=1, dtype=torch.float64)
    assert_like_cpu(lambda a, b: linalg.lstsq(a, b, driver="gels")[:2], a, b, dynamic=dynamic, grad=True, reads=1)
