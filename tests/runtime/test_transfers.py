"""What crosses between the host and the device."""

import itertools
import random

import pytest
import torch
from support import DEV, counting, noise

import torch_limber
from torch_limber._src.graph.paths import box_around
from torch_limber._src.layout import Layout
from torch_limber._src.xla import backend


def on_device(host):
    x = host.to(DEV) * 1
    torch_limber.sync()
    torch_limber.reset_metrics()
    return x


@pytest.mark.parametrize("way", ["program", "pieces"])
def test_caches_that_grow_stay_on_the_device(unit, way):
    unit(way)
    caches = [on_device(torch.full((8, 5, 256), float(i))) for i in range(4)]
    for length in range(6, 40):
        caches = [torch.cat([cache, cache[:, :1]], 1) for cache in caches]
        assert sum(cache[0, :, 0].sum() for cache in caches).item() == 6 * length
    seen = torch_limber.metrics()
    assert seen.uploaded_bytes + seen.downloaded_bytes < 16_000
    assert seen.compiles <= (12 if way == "program" else 30)


@pytest.mark.parametrize(
    "corner",
    [
        lambda x: x[3, 5, :2],
        lambda x: x[:, -1, -1],
        lambda x: x[-3:, 7:20:3, 60:],
        lambda x: x.permute(2, 0, 1)[4, 1:3].expand(2, -1, -1),
        lambda x: x.as_strided((9,), (1,), 64 * 64 - 4),
        lambda x: x.view(torch.int32)[1, 2],
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_corner_is_downloaded_without_the_rest(corner, order):
    host = noise(64, 64, 64).permute(order)
    assert torch.equal(corner(on_device(host)).cpu(), corner(host))
    assert 0 < torch_limber.metrics().downloaded_bytes <= 64 * 1024


def test_corners_at_other_places_share_a_program():
    host = noise(300, 300)
    x = on_device(host)
    with counting() as counts:
        assert all(x[i, i : i + 2 + i % 3].tolist() == host[i, i : i + 2 + i % 3].tolist() for i in range(0, 299, 7))
    assert counts["compiles"] <= 1


def test_a_box_holds_every_element_of_its_view():
    draw, base = random.Random(0), Layout((4, 1, 5, 6), (1, 1, 24, 4), 0)
    for _ in range(300):
        view = Layout(
            [draw.randint(1, 3) for _ in range(2)], [draw.randrange(25) for _ in range(2)], draw.randrange(24)
        )
        places = itertools.product(*box_around(base, view))
        inside = {sum(map(int.__mul__, place, base.strides)) for place in places}
        assert set(torch.arange(120).as_strided(view.sizes, view.strides, view.offset).flatten().tolist()) <= inside


def test_transfers_are_counted_once_and_laid_to_their_lines(cold):
    x = torch.ones(1000).to(DEV) + 1
    assert x.cpu().sum() == 2000 and x[5].item() == 2 and x.sum() > 0
    seen = torch_limber.metrics()
    assert seen.value_reads == 3 and 4000 <= seen.uploaded_bytes < 4200 and 4000 < seen.downloaded_bytes < 4200
    rows = [row for row in torch_limber.explain().details().splitlines() if __file__ in row]
    assert {row.split()[0] for row in rows} >= {"upload", "download", "value"}


def test_a_buffer_is_copied_on_the_device():
    array = on_device(torch.arange(4))._storage.value.data
    copy = backend.copied(array)
    assert copy.unsafe_buffer_pointer() != array.unsafe_buffer_pointer() and copy.dtype == array.dtype
    assert torch_limber.metrics().uploaded_bytes == 0


def test_a_selection_that_is_kept_lets_go_of_its_padding():
    x = on_device(torch.arange(1 << 18))
    x[x < 200_000].sum().item()
    kept = []
    for limit in (200_000, 3, 4, 5, 6, 7, 8, 9):
        kept.append(x[x < limit])
        torch_limber.sync()
    assert kept[1]._storage.value.data.nbytes < 1000 and kept[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "source",
    [
        noise(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        noise(4, 6, 2, 2)[1:, ::2].transpose(0, 1),
        noise(1, 3, 1, 2).expand(2, 3, 4, 2),
        noise(2, 0, 3, 2).transpose(0, 2),
        noise(2, 1, 3, 1, dtype=torch.complex64).conj().imag,
        torch.nn.Parameter(noise(1, 2, 1, 2)),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"non_blocking": True}, {"memory_format": torch.contiguous_format}]
)
def test_an_upload_is_what_a_copy_on_the_cpu_is(source, options):
    got, want = source.to(DEV, **options), source.to(copy=True, **options)
    assert (got.stride(), got.storage_offset(), got.is_neg()) == (want.stride(), want.storage_offset(), want.is_neg())
    assert (got._version, got.requires_grad, got._base) == (0, want.requires_grad, None)
    torch.testing.assert_close(got.cpu(), want)
