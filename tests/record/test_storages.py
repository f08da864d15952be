"""`untyped_storage()`, and tensors that are laid over one."""

import gc
import weakref

import pytest
import torch
from support import DEV, noise, nothing_runs, through_mask, to_host


def ramp(device, dtype=torch.float32):
    return torch.arange(12).to(dtype).view(3, 4).to(device)


def grown(device):
    x = ramp(device)
    row = x[1]
    x.resize_(5, 4)[3:] = 7
    row += 1
    return x, x.untyped_storage().nbytes(), row.untyped_storage().size(), len(x.untyped_storage())


def freed_and_refilled(device):
    x = ramp(device) * 2
    column, storage = x[:, 1], x.untyped_storage()
    storage.resize_(0)
    empty = storage.nbytes(), x.shape
    storage.resize_(48)
    x.copy_(ramp(device) + 1)
    return empty, x, column


def cut_short_between_elements(device):
    x = ramp(device, torch.int32) + 256
    start = x[0, :2]
    return x.untyped_storage().resize_(9).tolist(), start


def set_over_a_storage(device):
    x, y, z, whole = ramp(device), *(torch.empty(0, device=device) for _ in range(3))
    y.set_(x.untyped_storage(), 1, (2, 2), (1, 4)).mul_(-1)
    z.set_(x[1], 2, (2, 2)).add_(100)
    return x, y, y.stride(), z, z.storage_offset(), whole.set_(x.untyped_storage()), y.is_set_to(x), x.is_set_to(x[:])


def set_past_the_end(device):
    x = ramp(device)
    y = torch.empty(0, device=device).set_(x.untyped_storage(), 10, (4,), (2,)).fill_(5)
    return x, y, x.untyped_storage().nbytes()


def set_as_another_dtype(device):
    x = ramp(device).t().clone() + 1
    bits = torch.empty(0, dtype=torch.int16, device=device).set_(x.untyped_storage())
    bits[1] += 1
    return x, bits


def copied_filled_and_indexed(device):
    x, y, z = ramp(device), ramp(device, torch.int32) + 1, ramp(device).t().clone()
    separate = x.untyped_storage().clone()
    y.untyped_storage().copy_(x.untyped_storage())
    z.untyped_storage().copy_((ramp("cpu") + 3).untyped_storage())
    x.untyped_storage().fill_(1)[2] = 9
    return x, y, z, separate.tolist(), x.untyped_storage()[2], y.untyped_storage().to(device="cpu").tolist()


def allocated(device):
    storage = torch.UntypedStorage(8, device=device).fill_(0)
    moved = torch.arange(3).untyped_storage().to(device=device)
    listed = torch.UntypedStorage([1, 2], device=device)
    tensors = [torch.empty(0, dtype=torch.int64, device=device).set_(s) for s in (storage, moved)]
    return tensors, listed.tolist(), storage.device == tensors[0].device


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "program",
    [
        *(grown, freed_and_refilled, cut_short_between_elements, set_over_a_storage, set_past_the_end),
        *(set_as_another_dtype, copied_filled_and_indexed, allocated),
    ],
)
def test_storages_behave_as_the_cpus(program, plain_and_poison):
    torch.testing.assert_close(to_host(program(DEV)), program("cpu"), rtol=0, atol=0)


def test_addresses_tell_what_is_shared_and_run_nothing():
    x, y = ramp(DEV) + 1, ramp(DEV) + 1
    with nothing_runs():
        assert x[1:].untyped_storage() is x.untyped_storage()
        assert x[1, 2].data_ptr() - x.data_ptr() == 24
        assert x.untyped_storage().data_ptr() == x.data_ptr() == x.detach().data_ptr()
        assert abs(x.data_ptr() - y.data_ptr()) >= 48
        assert x[:0].data_ptr() == 0


def test_the_storage_of_a_dynamic_tensor_has_its_true_size(poison):
    x = through_mask(ramp("cpu"), 0, DEV, {})
    assert x.untyped_storage().nbytes() == 48
    assert x.untyped_storage().tolist() == ramp("cpu").untyped_storage().tolist()


def test_a_freed_storage_cannot_be_read():
    x = ramp(DEV)
    x.untyped_storage().resize_(0)
    for read in (x.cpu, x.sum):
        with pytest.raises(RuntimeError, match="out of bounds"):
            read()


def test_a_storage_cannot_cross_devices():
    for one, other in ((DEV, "cpu"), ("cpu", DEV)):
        with pytest.raises(RuntimeError, match="storage"):
            ramp(one).set_(ramp(other).untyped_storage())


def test_a_storage_is_freed_with_its_last_tensor():
    x = ramp(DEV)
    torch.empty(0, device=DEV).set_(x.untyped_storage())
    alive = weakref.ref(x._storage)
    del x
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
def test_an_upload_is_a_copy_and_leaves_its_source_resizable(dtype):
    source = noise(200, 300).relu().to(dtype)
    want, placed = source.t().clone(), source.t().to(DEV)
    source.resize_(100_000).zero_()
    assert torch.equal(placed.cpu(), want)
