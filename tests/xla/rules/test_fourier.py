import pytest
import torch
from support import DEV, assert_like_cpu, noise
from torch import fft

import torch_limber


def spectra(x):
    half = fft.rfft(x, norm="ortho")
    return half.abs(), fft.irfft(half, 7), fft.ifft2(x).real


@pytest.mark.parametrize("dynamic", [None, 0])
def test_a_batch_of_transforms_takes_padding(dynamic, poison):
    assert_like_cpu(spectra, noise(3, 4, 6, dtype=torch.float64), dynamic=dynamic, grad=True)


def test_a_transformed_length_is_read(poison):
    assert_like_cpu(fft.fft, noise(3, 6), dynamic=1, reads=1)
    x = noise(6).to(DEV)
    with pytest.raises(torch_limber.DynamicShapeError), torch_limber.strict():
        fft.fft(x[x > 0])


def test_more_than_three_dimensions_and_frequencies():
    assert_like_cpu(lambda x: (fft.fftn(x), fft.rfftfreq(7, 0.5, device=x.device)), noise(2, 3, 2, 4))
