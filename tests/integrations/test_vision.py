"""torchvision's operators against its CPU kernels."""

import subprocess
import sys

import pytest
import torch
from accelerators import crossing
from documented import follow
from support import DEV, assert_like_cpu, counting, noise, nothing_runs, through_mask, to_host

import torch_limber
from torch_limber._src.runtime import report

ops = pytest.importorskip("torchvision.ops")


def boxes_in(side, count, seed=0, longest=0.5):
    generator = torch.Generator().manual_seed(seed)
    corner, extent = torch.rand(2, count, 2, generator=generator) * side
    return torch.cat([corner * 0.7, corner * 0.7 + extent * longest], 1)


# Suppression


@pytest.mark.parametrize(("count", "dynamic"), [(0, None), (1, None), (40, None), (40, 0), (0, 0), (700, 0)])
def test_nms(plain_and_poison, count, dynamic):
    def suppress(boxes, scores):
        return [ops.nms(boxes, scores, threshold) for threshold in (0.1, 0.6)]

    assert_like_cpu(suppress, boxes_in(50, count), noise(count), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_settles_ties_as_the_cpu_does(dtype):
    """On a coarse grid many scores are equal, boxes are equal or empty, and an overlap is just the threshold."""
    boxes, scores = boxes_in(8, 300, longest=0.8).round().to(dtype), noise(300).round().to(dtype)
    scores[[5, 9]], scores[11], boxes[7, 2], boxes[20, :2] = torch.nan, torch.inf, torch.nan, 30
    for threshold in (0.0, 0.2, 0.3, 1 / 3, 0.5, 0.6, 1.0, -1.0):
        assert_like_cpu(lambda *pair, at=threshold: ops.nms(*pair, at), boxes, scores)


def test_nms_follows_a_chain_in_which_each_box_frees_the_next_but_one():
    left = torch.arange(600.0)
    boxes = torch.stack([left, 0 * left, left + 4, 0 * left + 1], 1)
    assert_like_cpu(lambda *pair: ops.nms(*pair, 0.5), boxes, -left)


def test_nms_gives_a_bounded_size_and_runs_nothing():
    boxes, scores = boxes_in(50, 30).to(DEV), noise(30).to(DEV)
    with nothing_runs():
        kept = ops.nms(boxes, scores, 0.3)
        assert torch_limber.bounds(kept.shape[0]) == (0, 30)
        assert torch_limber.bounds(boxes[kept[:5]].shape[0]) == (0, 5)


def test_the_recipe_in_the_docs():
    given = {"boxes": boxes_in(20, 30), "scores": noise(30), "features": noise(1, 2, 20, 20)}
    with nothing_runs():
        got = follow("torchvision", **{name: tensor.to(DEV) for name, tensor in given.items()}).pooled
    torch.testing.assert_close(got.cpu(), follow("torchvision", **given).pooled)


def test_batched_nms():
    classes = torch.arange(60) % 3
    assert_like_cpu(lambda *given: ops.batched_nms(*given, 0.2), boxes_in(50, 60), noise(60), classes)


# Pooling

POOLS = {
    "align": lambda x, boxes: ops.roi_align(x, boxes, (2, 3), 0.5, sampling_ratio=2),
    "align adaptively": lambda x, boxes: ops.roi_align(x, boxes, (3, 2), 0.5, aligned=True),
    "pool": lambda x, boxes: ops.roi_pool(x, boxes, (2, 3), 0.5),
    "ps align": lambda x, boxes: ops.ps_roi_align(x, boxes, (3, 2), 0.5, sampling_ratio=3),
    "ps align adaptively": lambda x, boxes: ops.ps_roi_align(x, boxes, (2, 3), 0.5),
    "ps pool": lambda x, boxes: ops.ps_roi_pool(x, boxes, (2, 3), 0.5),
}
each_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
#: Across each edge, wholly outside, far larger than the image, smaller than a pixel, and on the edges of pixels.
AWKWARD = [
    *([-9, -7, 8, 9], [15, 11, 40, 33], [50, 50, 60, 70], [-30, -30, -10, -12], [-300, -200, 420, 510]),
    *([4.2, 4.3, 4.4, 4.5], [0, 0, 22, 18], [1, 3, 13, 15], [-2, -2, 4, 4], [5, 7, 47, 49]),
]


def regions(count, images=2, side=24):
    boxes = torch.cat([torch.tensor(AWKWARD), boxes_in(side, count)])[:count]
    return torch.cat([(torch.arange(count) % images)[:, None], boxes], 1)


def pooling(pool):
    return lambda x, boxes: pool(x, boxes.detach())


@each_pool
def test_pooling(pool):
    assert_like_cpu(pooling(pool), noise(2, 12, 9, 11), regions(16), grad=True)


@each_pool
def test_pooling_with_slack_on_every_axis_and_sizes_that_depend_on_data(poison, pool):
    assert_like_cpu(pooling(pool), noise(2, 12, 9, 11), regions(16), grad=True, dynamic=0)


@each_pool
@pytest.mark.parametrize("dynamic", [None, 0])
def test_pooling_no_boxes(pool, dynamic):
    assert_like_cpu(pooling(pool), noise(2, 6, 5, 4), regions(0), grad=True, dynamic=dynamic)


@each_pool
def test_pooling_more_boxes_than_a_batch_holds(poison, pool):
    x, boxes = noise(2, 1536, 9, 11).double(), regions(200).double()
    assert_like_cpu(pooling(pool), x, boxes, grad=True, dynamic=0)


def test_pooling_boxes_that_are_empty_or_upside_down():
    boxes = torch.tensor([[0, 4, 4, 4, 4], [0, 4, 2, 4, 12], [0, 14, 12, 2, 2.0]])
    assert_like_cpu(lambda *given: [pooling(pool)(*given) for pool in POOLS.values()], noise(1, 6, 9, 11), boxes)


def test_the_first_maximum_gets_the_gradient_and_a_nan_is_passed_over():
    x = noise(2, 3, 9, 11).round()
    x[0, 0, 2:4], x[1, 1] = torch.nan, -torch.inf
    assert_like_cpu(lambda x, boxes: POOLS["pool"](x, boxes.detach()).clamp(min=-9), x, regions(16), grad=True)


def test_a_box_that_is_a_whole_number_of_bins_gets_no_extra_point():
    sides = torch.arange(1.0, 40)[:, None] * 7
    boxes = torch.cat([torch.zeros(39, 3), sides, sides], 1)
    assert_like_cpu(lambda x, boxes: ops.roi_align(x, boxes, 7), noise(1, 1, 280, 280), boxes)


def test_the_work_for_a_huge_box_is_bounded_by_the_image():
    boxes = torch.tensor([[0, -1e9, -1e9, 1e9, 1e9], [0, 0, 0, torch.inf, torch.inf], [0, 0, 0, torch.nan, 3]])
    pooled = ops.roi_align(torch.ones(1, 1, 8, 8, device=DEV), boxes.to(DEV), 2)
    assert pooled[:2].abs().max().item() < 1e-9


def test_the_second_results_are_torchvisions():
    def both(x, boxes):
        library, options = torch.ops.torchvision, (0.5, 2, 3)
        pairs = library.roi_pool(x, boxes, *options), library.ps_roi_pool(x, boxes, *options)
        return [second for _, second in (*pairs, library.ps_roi_align(x, boxes, *options, 2))]

    assert_like_cpu(both, noise(2, 12, 9, 11), regions(16))


def test_changing_numbers_of_boxes_and_sizes_of_images_stop_compiling():
    def step(device, count):
        x = noise(1, 4, 20 + count % 7, 30 - count % 5).to(device).requires_grad_()
        boxes = boxes_in(20, count, seed=count).to(device)
        kept = boxes[ops.nms(boxes, noise(count).to(device), 0.3 + count / 500)]
        ops.roi_align(x, [kept], 3).square().sum().backward()
        return x.grad.cpu()

    for counts in (range(60, 48, -1), range(48, 34, -1)):
        with counting() as seen:
            for count in counts:
                torch.testing.assert_close(step(DEV, count), step("cpu", count), atol=1e-4, rtol=1e-4)
    assert seen["compiles"] == seen["size_reads"] == 0


# Deformable convolution


def deformable_inputs(images, kernel, pixels, groups, offset_groups, reach):
    points = offset_groups * kernel[0] * kernel[1]
    x, weight, bias = noise(images, 6, 7, 8), noise(4, 6 // groups, *kernel, seed=1) / 4, noise(4, seed=2)
    return x, noise(images, 2 * points, *pixels, seed=3) * reach, weight, bias, noise(images, points, *pixels, seed=4)


@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize("reach", [0, 3], ids=["on the pixels", "between them and outside"])
def test_deform_conv2d(plain_and_poison, reach, has_mask):
    def convolve(x, offset, weight, bias, mask):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask if has_mask else None)

    inputs = deformable_inputs(2, (3, 2), (4, 10), 2, 3, reach)
    assert_like_cpu(convolve, *(x.double() for x in inputs), grad=True)


@pytest.mark.parametrize("images", [0, 3])
def test_deform_conv2d_of_a_selection(poison, images):
    x, offset, weight, _, mask = deformable_inputs(images, (3, 3), (5, 6), 1, 1, 1)

    def convolve(x, offset, mask):
        return ops.deform_conv2d(x, offset, weight.to(x.device), mask=mask)

    assert_like_cpu(convolve, x, offset, mask, dynamic=0, grad=True, atol=1e-4, rtol=1e-4)


# All of them


def everything(x, boxes, scores, offset, weight):
    pooled = [pool(x, boxes) for pool in POOLS.values()]
    return ops.nms(boxes[:, 1:], scores, 0.3), *pooled, ops.deform_conv2d(x, offset, weight)


def test_autocast_computes_in_float32_and_gives_the_inputs_dtype():
    x, offset, weight, *_ = deformable_inputs(2, (3, 3), (5, 6), 1, 1, 1)
    x, boxes, scores = x.bfloat16(), regions(16), noise(16).bfloat16()

    kept, *want = everything(x.float(), boxes, scores.float(), offset, weight)
    with torch.autocast(DEV, torch.bfloat16):
        got = everything(*(tensor.to(DEV) for tensor in (x, boxes, scores, offset, weight)))
    torch.testing.assert_close([result.cpu() for result in got], [kept, *(result.bfloat16() for result in want)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_are_computed_in_float32(dtype):
    x, offset, weight, *_ = deformable_inputs(2, (3, 3), (5, 6), 1, 1, 1)
    inputs = [tensor.to(dtype) for tensor in (x, regions(16), noise(16), offset, weight)]
    kept, *want = everything(*(tensor.float() for tensor in inputs))
    got = everything(*(tensor.to(DEV) for tensor in inputs))
    torch.testing.assert_close(to_host(got), (kept, *(result.to(dtype) for result in want)))


def detect(x, boxes, scores):
    return ops.roi_align(x, [boxes[ops.nms(boxes, scores, 0.3)[:6]]], 2).square().sum()


def test_torch_compile_traces_them():
    def step(function, device, count):
        x = noise(1, 2, 20, 20).to(device).requires_grad_()
        total = function(x, boxes_in(20, count, seed=count).to(device), noise(count).to(device))
        return to_host((total, torch.autograd.grad(total, x)))

    compiled = torch.compile(detect)
    torch_limber.reset_metrics()
    for count in (9, 12, 15):
        torch.testing.assert_close(step(compiled, DEV, count), step(detect, "cpu", count))
    assert report.log.totals["trace"] and not report.log.totals["untraced"] and not torch_limber.metrics().size_reads


def test_they_lower_for_accelerators():
    def work():
        x, offset, weight, *_ = deformable_inputs(2, (3, 3), (5, 6), 1, 1, 1)
        x, boxes, scores, offset, weight = (t.to(DEV) for t in (x, regions(3000), noise(3000), offset, weight))
        kept, *results = everything(x.requires_grad_(), boxes, scores, offset, weight)
        return kept, results, torch.autograd.grad(sum(result.sum() for result in results), x)

    assert not crossing.remarks(crossing.plans_of(work)).keys() & crossing.PLATFORMS.keys()


def on_device(*sizes, dtype=torch.float32):
    return torch.zeros(sizes, dtype=dtype).to(DEV)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.nms(on_device(4), on_device(4), 0.5), "2d tensor"),
        (lambda: ops.nms(on_device(3, 5), on_device(3), 0.5), "4 elements"),
        (lambda: ops.nms(on_device(3, 4), on_device(2), 0.5), "one score for each box"),
        (lambda: ops.nms(on_device(3, 4, dtype=torch.int64), on_device(3), 0.5), "not implemented"),
        (lambda: ops.nms(on_device(3, 4), torch.zeros(3), 0.5), "same device"),
        (lambda: ops.roi_align(on_device(2, 4, 4), on_device(1, 5), 2), "N, C, H, W"),
        (lambda: ops.roi_align(on_device(1, 2, 4, 4), on_device(1, 5, dtype=torch.float64), 2), "same type"),
        (lambda: ops.roi_pool(on_device(1, 2, 4, 4), on_device(1, 5), 0), "must be positive"),
        (lambda: ops.ps_roi_pool(on_device(1, 6, 4, 4), on_device(1, 5), 2), "must be a multiple"),
        (lambda: ops.deform_conv2d(on_device(1, 2, 4, 4), on_device(1, 8, 4, 4), on_device(2, 2, 2, 2)), "offset"),
        (lambda: ops.deform_conv2d(on_device(1, 3, 4, 4), on_device(1, 8, 3, 3), on_device(2, 2, 2, 2)), "not fit"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake()


def test_a_box_on_an_image_that_is_not_there_is_an_error():
    with pytest.raises(IndexError, match="batch index"):
        ops.roi_align(on_device(2, 1, 4, 4), regions(3, images=3).to(DEV), 2).cpu()


def test_boxes_and_scores_from_different_selections_are_checked_on_the_device():
    with nothing_runs():
        kept = ops.nms(through_mask(boxes_in(9, 3), 0, DEV, {}), through_mask(noise(4), 0, DEV, {}), 0.5)
    with pytest.raises(RuntimeError, match="one score for each box"):
        kept.cpu()


@pytest.mark.long
@pytest.mark.parametrize(
    "imports", ["import torchvision, torch_limber", "import torch_limber; assert 'torchvision' not in sys.modules"]
)
def test_torchvision_may_be_imported_before_or_after(imports):
    program = f"""import sys, torch; {imports}; import torchvision
with torch_limber.strict():
    print(torchvision.ops.nms(torch.ones(2, 4).cumsum(1).to("limber"), torch.ones(2).to("limber"), 0.5).tolist())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[0]\n"
