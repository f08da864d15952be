"""Functions whose C++ would read a dynamic size, or trip over one."""

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, noise, strides, through_mask

X = noise(5, 4, dtype=torch.float64)


def weight(x, *sizes):
    return noise(*sizes, seed=1, dtype=x.dtype).to(x.device)


LAZY = {
    "matmul": lambda x: (x.view(-1, 2, 2) @ weight(x, 2, 3), x[:, None] @ weight(x, 2, 1, 4, 3), x[None] @ x[0]),
    "einsum": lambda x: (torch.einsum("ni,ij,nj->n", x, weight(x, 4, 4), x), torch.einsum("...i,mi", x, x)),
    "einsum_diagonal": lambda x: (torch.einsum("nii->n", x.view(-1, 2, 2)), torch.einsum("ni,nj->ji", x, x)),
    "tensordot": lambda x: (torch.tensordot(x, x, ([0], [0])), torch.linalg.multi_dot([x.t(), x, weight(x, 4, 2)])),
    "kron": lambda x: (torch.kron(x, x[0]), torch.block_diag(x, x[0], x.t())),
    "pieces": lambda x: (x.repeat(2, 1).chunk(2), x.chunk(3, 1), x.tensor_split(3)),
    "picks": lambda x: (x.take_along_dim(x.argmax(1, keepdim=True) - 4, 1), x.masked_select(x[:, :1] > 0)),
    "parts": lambda x: (x.vsplit(5)[1:3], x.hsplit(2), (x + 1).split([2, 3])),
    "channels": lambda x: (F.local_response_norm(x[..., None], 3, 0.5), F.channel_shuffle(x[..., None], 2)),
    "bilinear": lambda x: F.bilinear(x, x[:, :2], weight(x, 3, 4, 2), weight(x, 3)),
    "scaled": lambda x: F.interpolate(x.t()[None], scale_factor=1.7, recompute_scale_factor=True),
}


@pytest.mark.parametrize("name", LAZY)
def test_no_size_is_read(name, poison):
    assert_like_cpu(LAZY[name], X, dynamic=0, grad=True)


@pytest.mark.parametrize("equation", ["bij,bjk->bik", "bij,bjk->kib", "bij,bjk->ki", "bij,cjk->ckbi", "bij,bjk->bijk"])
def test_einsum_gives_the_cpus_strides(equation):
    a, b, masks = noise(5, 2, 3), noise(5, 3, 4), {}
    got = torch.einsum(equation, *(through_mask(x, 0, DEV, masks) for x in (a, b)))
    want = torch.einsum(equation, a, b)
    torch.testing.assert_close(got.cpu(), want)
    assert strides(got) == strides(want)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.einsum("ij,jk->iz", x, x.t()),
        lambda x: torch.einsum("ij,ik->jk", x, x.t()),
        lambda x: torch.tensordot(x, x, ([0], [1])),
        lambda x: x[None] @ x[None],
    ],
)
def test_a_product_that_does_not_fit_is_refused(call):
    with pytest.raises(RuntimeError):
        call(through_mask(X, 0, DEV, {})).cpu()


def test_a_short_dimension_gives_fewer_chunks():
    assert_like_cpu(lambda x: x.chunk(4), X, dynamic=0, reads=1)


def test_a_dynamic_size_of_one_broadcasts():
    def broadcast(x):
        return torch.broadcast_tensors(x, weight(x, 3, 4))

    assert_like_cpu(broadcast, X[:1], dynamic=0, grad=True, reads=1)


def test_cpp_that_asks_for_plain_strides_gets_them():
    def spectrogram(x):
        return torch.stft(x, 4, window=weight(x, 4), return_complex=True).abs()

    assert_like_cpu(spectrogram, noise(3, 12, dtype=torch.float64), dynamic=0, grad=True, reads=1)


def test_an_int_index_past_a_dynamic_size_is_an_index_error():
    x = through_mask(X, 0, DEV, {})
    with pytest.raises(IndexError):
        x[5].cpu()
