"""Convolution, pooling, padding, normalisation, attention and resampling against the CPU, forward and backward."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import DEV, assert_like_cpu, counting, noise
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_limber

attend = F.scaled_dot_product_attention


def floats(*sizes, seed=0):
    return noise(*sizes, seed=seed + sum(sizes), dtype=torch.float64)


def normalised_with_statistics(x, training=True):
    mean, variance = x.new_zeros(3), x.new_ones(3)
    return F.batch_norm(x, mean, variance, on(x, 3), on(x, 3, seed=1), training), mean, variance


def on(x, *sizes, seed=0):
    return floats(*sizes, seed=seed).to(x.device)


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:])


def fractionally_pooled(x):
    samples = on(x, 4, 3, 2).sigmoid()
    return F.fractional_max_pool2d(x, (2, 3), (3, 4), return_indices=True, _random_samples=samples)


#: Functions of an image of sizes [4, 3, 7, 8].
OF_AN_IMAGE = {
    "convolution": lambda x: F.conv2d(x, on(x, 6, 1, 3, 2), on(x, 6), 2, (1, 3), (2, 1), groups=3),
    "transposed_convolution": lambda x: F.conv_transpose2d(x, on(x, 3, 2, 3, 2), on(x, 2), 2, 1, 1),
    "max_pool": lambda x: F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True, return_indices=True),
    "max_pool_1d": lambda x: (F.max_pool1d(x[:, 0], 2, padding=1), F.adaptive_max_pool1d(x[:, 0], 3)),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive_pools": lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (1, 5))),
    "global_pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "constant_pad": lambda x: F.pad(x, (1, 2, -1, 3), value=0.5),
    "reflect": lambda x: F.pad(x, (1, 2, 0, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (1, -2, 4, 3), "replicate"),
    "circular": lambda x: F.pad(x, (1, 2, 0, 3), "circular"),
    "batch_norm": normalised_with_statistics,
    "batch_norm_in_evaluation": functools.partial(normalised_with_statistics, training=False),
    "group_norm": lambda x: F.group_norm(x, 3, on(x, 3), on(x, 3, seed=1)),
    "instance_norm": lambda x: F.instance_norm(x, weight=on(x, 3)),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[2:]),
    "nearest": lambda x: F.interpolate(x, scale_factor=(1.7, 0.6)),
    "bilinear": lambda x: F.interpolate(x, (5, 11), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "antialias": lambda x: F.interpolate(x, (3, 5), mode="bicubic", antialias=True),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), "bilinear", "reflection", False),
    "causal_attention": lambda x: attend(x, x.sin(), x.cos(), is_causal=True),
    "shared_keys": lambda x: attend(x, x[:, :1], x[:, 1:2], x[:, :1, :, :1] > 0, enable_gqa=True),
    "distances": lambda x: torch.cdist(x, x.cos(), 1.5),
}


@pytest.mark.parametrize("name", OF_AN_IMAGE)
def test_channels_last_is_carried(name):
    image = floats(4, 3, 7, 8).contiguous(memory_format=torch.channels_last)
    assert_like_cpu(OF_AN_IMAGE[name], image)


@pytest.mark.parametrize("name", OF_AN_IMAGE)
def test_a_batch_that_depends_on_data_is_never_read(name, poison):
    assert_like_cpu(OF_AN_IMAGE[name], floats(4, 3, 7, 8), dynamic=0, grad=True)


@pytest.mark.parametrize("name", OF_AN_IMAGE)
def test_a_height_that_depends_on_data_is_never_read(name):
    assert_like_cpu(OF_AN_IMAGE[name], floats(4, 3, 7, 8), dynamic=2)


@pytest.mark.parametrize("function", [unpooled, fractionally_pooled])
def test_pooling_by_indices(function, poison):
    assert_like_cpu(function, floats(4, 3, 7, 8), grad=True)


def test_the_gradients_of_parameters(plain_and_poison):
    def layers(x, kernel, scale, shift, widths):
        x = F.batch_norm(F.conv1d(x, kernel, shift, 2, 1, groups=2), None, None, scale, shift, training=True)
        return F.layer_norm(F.group_norm(x.tanh(), 2, scale, shift), [5], widths, widths.sin())

    assert_like_cpu(layers, floats(3, 4, 9), floats(6, 2, 3), floats(6), floats(6, seed=1), floats(5), grad=True)


@pytest.mark.parametrize("kernel", [3, 14])
def test_max_pooling_finds_nan_and_windows_of_minus_infinity(kernel, poison):
    x = floats(2, 2, 30)
    x[0, 0, 4:6], x[1] = torch.nan, -torch.inf
    assert_like_cpu(lambda x: F.max_pool1d(x, kernel, 2, 1, return_indices=True), x)


def test_a_window_as_long_as_a_changing_sequence_needs_no_compile():
    def pool(length):
        x = noise(2, 3, length)
        torch.testing.assert_close(F.max_pool1d(x.to(DEV), length).cpu(), F.max_pool1d(x, length))

    for length in (20, 30, 21):
        pool(length)
    with counting() as counts:
        for length in range(22, 30):
            pool(length)
    assert counts["compiles"] == 0


def test_an_empty_batch_leaves_the_running_statistics_alone():
    x, norm = noise(4, 3).to(DEV), torch.nn.BatchNorm1d(3).to(DEV)
    norm(x[x[:, 0] > 100]).sum().backward()
    assert norm.running_var.tolist() == [1, 1, 1]
    assert norm.weight.grad.tolist() == [0, 0, 0]


def test_a_batch_of_one_is_refused_once_it_is_known():
    x, norm = torch.arange(12.0).view(4, 3).to(DEV), torch.nn.BatchNorm1d(3).to(DEV)
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(x[x[:, 0] > 8]).cpu()
    assert norm.running_mean.tolist() == [0, 0, 0]


def test_attention_has_a_second_derivative_by_its_formula():
    def slope(x):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(attend(x, x, x).square().sum(), x, create_graph=True)[0]

    assert_like_cpu(slope, floats(1, 2, 3, 4), grad=True)


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: F.conv2d(x, on(x, 2, 4, 3, 3)),
        lambda x: F.conv2d(x, on(x, 2, 3, 9, 3)),
        lambda x: F.conv2d(x.float(), on(x, 2, 3, 3, 3)),
        lambda x: F.max_pool2d(x, 2, padding=2),
        lambda x: F.pad(x, (8, 0, 0, 0), "reflect"),
        lambda x: F.pad(x, (9, 0, 0, 0), "circular"),
        lambda x: F.batch_norm(x, None, None),
        lambda x: F.group_norm(x, 2),
        lambda x: F.interpolate(x, scale_factor=0.1),
    ],
)
def test_bad_arguments_are_refused(bad):
    for device in ("cpu", DEV):
        with pytest.raises(RuntimeError):
            bad(floats(4, 3, 7, 8).to(device))
    torch_limber.sync()


def test_volumes_and_shuffles_have_the_cpus_formats():
    def layers(x):
        pools = [pool(x, 2) for pool in (F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d)]
        return pools, F.pixel_shuffle(x[:, :, 0], 2), F.pixel_unshuffle(x[:, :, 0], 2), F.channel_shuffle(x, 2)

    assert_like_cpu(layers, floats(2, 4, 4, 4, 6).contiguous(memory_format=torch.channels_last_3d))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_factor_that_leaves_the_size_as_it_was(mode):
    assert_like_cpu(lambda x: F.interpolate(x, scale_factor=1.15, mode=mode), floats(1, 2, 5, 5), grad=True)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("sizes", "kernel", "options"),
    [
        ((2, 6, 24, 5), (3, 6, 3, 2), {"padding": (1, 0)}),
        ((3, 6, 26, 5), (2, 6, 2, 3), {"dilation": (2, 1)}),
        ((2, 6, 24, 5), (3, 6, 1, 1), {"padding": 2}),
        ((4, 2, 49, 4), (3, 2, 3, 3), {"stride": 2}),
        ((1, 2, 96), (3, 2, 3), {"stride": 3, "padding": 1}),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_kernels_gradient_for_few_images(sizes, kernel, options, transposed):
    name = f"conv{'_transpose' * transposed}{len(sizes) - 2}d"

    def convolve(x, weight):
        return getattr(F, name)(x, weight.transpose(0, 1).contiguous() if transposed else weight, **options)

    x, weight = noise(*sizes, dtype=torch.float64), noise(*kernel, seed=1, dtype=torch.float64)
    assert_like_cpu(convolve, x, weight, grad=True)
