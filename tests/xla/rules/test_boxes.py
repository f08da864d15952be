"""The rules behind torchvision's operators, where plain PyTorch can tell the answer. These need no torchvision."""

import torch
import torch.nn.functional as F
from support import DEV, noise, to_host

from torch_limber._src.integrations import vision


def test_a_row_of_overlapping_boxes_keeps_every_third(poison):
    left = torch.arange(300.0)
    boxes = torch.stack([left, 0 * left, left + 10, 0 * left + 1], 1)
    assert vision.nms(boxes.to(DEV), left.to(DEV), 0.6).tolist() == list(range(299, -1, -3))


def test_a_box_around_the_whole_image_pools_as_a_window_does(poison):
    x, grad = noise(2, 3, 6, 8), noise(1, 3, 3, 2, seed=1)
    around, inside = torch.tensor([[1, 0, 0, 8, 6.0]]).to(DEV), torch.tensor([[1, 0, 0, 7, 5.0]]).to(DEV)
    means = vision.roi_align(x.to(DEV), around, 1.0, 3, 2, 0, True)
    spread = vision.roi_align_backward(grad.to(DEV), around, 1.0, 3, 2, *x.shape, 0, True)
    maxima, _ = vision.roi_pool(x.to(DEV), inside, 1.0, 3, 2)
    want = F.avg_pool2d(x.requires_grad_()[1:], (2, 4))
    torch.testing.assert_close(
        to_host((means, spread, maxima)), (want, *torch.autograd.grad(want, x, grad), F.max_pool2d(x[1:], (2, 4)))
    )


def test_offsets_of_a_whole_pixel_shift_a_convolution(poison):
    x, weight, bias, offset = noise(2, 4, 6, 7), noise(6, 2, 3, 3, seed=1), noise(6, seed=2), torch.ones(2, 18, 4, 5)
    tensors = (tensor.to(DEV) for tensor in (x, weight, offset, torch.zeros(2, 1), bias))
    got = vision.deform_conv2d(*tensors, 1, 1, 0, 0, 1, 1, 2, 1, False)
    torch.testing.assert_close(got.cpu(), F.conv2d(F.pad(x, (-1, 1, -1, 1)), weight, bias, groups=2))
