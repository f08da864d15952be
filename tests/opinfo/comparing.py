"""Runs one entry of PyTorch's databases on the device and on the CPU, in each of several aspects."""

import copy
import dataclasses
import random
import warnings
import zlib

import hypothesis
import torch
from support import DEV, replaying, strides, to_host
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map

import torch_limber
from torch_limber._src.operators.counting import kept

# PyTorch's test utilities freeze the backends' flags and load a Hypothesis profile of their own.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db
    from torch.testing._internal.opinfo.definitions.nested import njt_op_db
hypothesis.settings.load_profile("seeded")

OTHER_DTYPES = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
#: These are for the sweep of sparse tensors, or exist only for CUDA.
_FOREIGN = ("sparse.", "to_sparse", "jiterator", "torch._scaled_mm")
#: Their values are unwritten, unless deterministic mode is on.
UNWRITTEN = ("empty", "new_empty", "resize_")
#: Their values are random, or fixed only up to a sign or an order. Sizes, dtypes and strides still count.
_OPEN_VALUES = (
    *("rand", "normal", "bernoulli", "multinomial", "uniform", "cauchy"),
    *("exponential", "geometric", "log_normal", "svd", "pca_lowrank", "linalg.svd", "linalg.eig"),
    *("nn.functional.rrelu", "nn.functional.fractional_max_pool", "nn.functional.max_unpool"),
    *("nn.functional.multi_head_attention", "nn.functional.dropout", "nn.functional.alpha_dropout"),
    "nn.functional.feature_alpha_dropout",
)
#: Each returns the index of one of several equal elements.
_OPEN_INDICES = ("topk", "kthvalue", "mode", "median", "nanmedian")


def name_of(op):
    return ".".join(filter(None, (op.name, op.variant_test_name)))


OPERATORS = {name_of(op): op for op in op_db if op.supported_dtypes("cpu") and not op.name.startswith(_FOREIGN)}
WITH_SPARSE = {name_of(op): op for op in op_db if op.supports_sparse or op.supports_sparse_csr}
WITH_JAGGED = {name_of(op): op for op in njt_op_db if op.supports_njt and op.supported_dtypes("cpu")}
MODULES = {entry.name: entry for entry in module_db}
OPTIMIZERS = {entry.name: entry for entry in optim_db}


@dataclasses.dataclass
class Notes:
    """What a comparison cost the device, whether or not it held."""

    calls: int = 0
    fallbacks: set = dataclasses.field(default_factory=set)
    #: Pairs such as ("first", "backward"): which dimension was dynamic, and in which pass a size was read.
    reads: set = dataclasses.field(default_factory=set)


def tensors(tree):
    """With the parameters of any module."""
    held = [leaf.parameters() if isinstance(leaf, torch.nn.Module) else [leaf] for leaf in tree_leaves(tree)]
    return [item for items in held for item in items if isinstance(item, torch.Tensor)]


def main_dtype(op):
    supported = op.supported_dtypes("cpu")
    return next(dtype for dtype in (torch.float32, *OTHER_DTYPES[::-1], *supported) if dtype in supported)


def samples_of(op, dtype, seed, grad=False):
    """In a seeded order, each with its tensors strided and its dropout off."""
    torch.manual_seed(seed)
    found = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", dtype, requires_grad=grad, set_seed=False)]
    random.Random(seed).shuffle(found)
    for sample in found:
        # A copy of the input does not bring along the rest of its storage.
        is_partial = op.name.startswith("as_strided") and sample[0].storage_offset()
        if not (is_partial or sample[2].get("dropout_p")) and all(t.layout == torch.strided for t in tensors(sample)):
            yield sample


def with_dynamic_size(data, dim, counts):
    """A prefix of a longer tensor, as long as a mask's count. That compiles much faster than indexing with the mask."""
    size = data.size(dim)
    if size not in counts:
        counts[size] = kept((torch.arange(size + 1) < size).to(DEV), "the test")
    spare = data.new_zeros([1 if d == dim % data.dim() else n for d, n in enumerate(data.shape)])
    return torch.ops.aten.slice(torch.cat([data, spare], dim).to(DEV), dim, 0, counts[size]).clone()


def moved(op, sample, device, dynamic=None):
    counts = {}

    def move(leaf):
        if isinstance(leaf, torch.nn.Module):
            return copy.deepcopy(leaf).to(device)
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=move(leaf.data)).to(device)
        if not isinstance(leaf, torch.Tensor):
            return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf
        if op.name == "tensor_split" and leaf is not sample[0]:  # PyTorch wants these indices on the host
            return leaf
        data = leaf.detach().clone()
        is_static = dynamic is None or device == "cpu" or not data.dim()
        data = data.to(device) if is_static else with_dynamic_size(data, dynamic, counts)
        return data.requires_grad_(leaf.requires_grad)

    return tree_map(move, sample, is_leaf=lambda node: isinstance(node, PackedSequence))


def plain(op, sample):
    first, args, kwargs = sample
    return op(first, *args, **kwargs)


def in_place(op, sample):
    first, args, kwargs = sample
    op.inplace_variant(first, *args, **kwargs)
    return first


def _into_out(op, sample):
    first, args, kwargs = sample
    result = op(first, *args, **kwargs)
    outs = [tensor.new_empty(0) for tensor in tensors(result)]
    op(first, *args, **kwargs, out=outs[0] if isinstance(result, torch.Tensor) else tuple(outs))
    return outs


def gradients(result, sample):
    outputs = [t for t in tensors(result) if t.requires_grad and t.is_floating_point()]
    inputs = [t for t in tensors(sample) if t.requires_grad]
    if not (outputs and inputs):
        return ()
    return torch.autograd.grad(outputs, inputs, [1.5 + t.detach().tanh() for t in outputs], allow_unused=True)


def _accumulated(result, sample):
    outputs = [t for t in tensors(result) if t.requires_grad and t.is_floating_point()]
    torch.autograd.backward(outputs, [1.5 + t.detach().tanh() for t in outputs])
    return [t.grad for t in tensors(sample) if t.requires_grad]


def has_open_values(op):
    is_open = op.name.startswith(_OPEN_VALUES) and not op.name.endswith(("svdvals", "eigvalsh"))
    return is_open or (op.name.startswith(UNWRITTEN) and not torch.are_deterministic_algorithms_enabled())


def assert_same(op, got, want, tolerance, with_strides):
    got, want = tree_leaves(got), tree_leaves(want)
    assert len(got) == len(want)
    for position, (ours, theirs) in enumerate(zip(got, want)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
            continue
        host = ours.detach().cpu()
        assert (host.shape, host.dtype) == (theirs.shape, theirs.dtype)
        assert not with_strides or strides(ours) == strides(theirs)
        if not (has_open_values(op) or (position and op.name in _OPEN_INDICES and want[0].dtype != torch.float32)):
            torch.testing.assert_close(host, theirs.detach(), rtol=tolerance, atol=tolerance, equal_nan=True)


def compare(op, notes, samples, call=plain, dims=(None, None), tolerance=1e-3, gradients=gradients):
    """One sample for each of `dims`. All are recorded before any is read, so that they share a program."""
    pairs = []
    for dim in dims:
        for sample in samples:
            try:
                theirs = moved(op, sample, "cpu", dim)
                want = call(op, theirs)
                want = want, gradients(want, theirs)
            except Exception:  # the database lists some calls that the CPU itself refuses
                continue
            ours = moved(op, sample, DEV, dim)
            before = torch_limber.metrics()
            got = call(op, ours)
            between = torch_limber.metrics()
            pairs.append(((got, gradients(got, ours)), want))
            after = torch_limber.metrics()
            notes.calls += 1
            notes.fallbacks |= {name for name, n in after.fallbacks.items() if n > before.fallbacks.get(name, 0)}
            for stage, start, end in (("forward", before, between), ("backward", between, after)):
                if end.size_reads > start.size_reads:
                    notes.reads.add(("first" if dim == 0 else "last", stage))
            break
    for (got, want), dim in zip(pairs, dims):
        assert_same(op, got, want, tolerance, with_strides=dim is None)


def static(op, notes, seed):
    compare(op, notes, samples_of(op, main_dtype(op), seed))


def dynamic(op, notes, seed):
    """Forward and backward, with the first and then the last dimension of every input out of a mask."""
    dtype = main_dtype(op)
    if not op.name.startswith("as_strided"):  # its strides are written for the layout that the sample had
        samples = samples_of(op, dtype, seed + 1, grad=op.supports_autograd and dtype.is_floating_point)
        compare(op, notes, samples, dims=(0, -1), tolerance=2e-3)


def replayed(op, notes, seed):
    """`backward()` as a trace. Later samples make parameters of its sizes, and the last has a size out of a mask."""
    dtype = main_dtype(op)
    if dtype.is_floating_point:
        samples, dims = (
            samples_of(op, dtype, seed + 2, grad=True),
            (None, None, None, None if "strided" in op.name else 0),
        )
        with replaying():
            compare(op, notes, samples, dims=dims, tolerance=2e-3, gradients=_accumulated)


def writing(op, notes, seed):
    """The in-place form or the `out=` form, by turns where there are both."""
    calls = [in_place] * bool(op.inplace_variant) + [_into_out] * bool(op.supports_out)
    if calls:
        compare(op, notes, samples_of(op, main_dtype(op), seed), _pick(op, calls, seed), dims=(None,))


def dtypes(op, notes, seed):
    """One other dtype, which the seed chooses."""
    others = [dtype for dtype in OTHER_DTYPES if dtype in op.supported_dtypes("cpu") and dtype != main_dtype(op)]
    if others:
        dtype = _pick(op, others, seed)
        compare(op, notes, samples_of(op, dtype, seed), dims=(None,), tolerance=3e-2 if dtype.itemsize == 2 else 1e-3)


def _pick(op, choices, seed):
    return choices[(zlib.crc32(name_of(op).encode()) + seed) % len(choices)]


def outcome(function, *args):
    """What a function returns, on the host, or the built-in class of what it raises."""
    try:
        return to_host(function(*args))
    except Exception as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")


def compare_refusals(op, notes, samples, call=plain):
    for position, sample in enumerate(samples):

        def run(device, sample=sample):
            return call(op, moved(op, sample, device))

        if isinstance(wanted := outcome(run, "cpu"), type):
            notes.calls += 1
            assert outcome(run, DEV) is wanted, f"bad input {position} raises {wanted.__name__} on the CPU"


def errors(op, notes, seed):
    samples = [error.sample_input for error in op.error_inputs("cpu")]
    compare_refusals(op, notes, [(sample.input, sample.args, sample.kwargs) for sample in samples])


def observe(op, aspect, seed):
    """The notes, and the exception if the comparison did not hold."""
    notes = Notes()
    with warnings.catch_warnings(action="ignore"):
        try:
            aspect(op, notes, seed)
            torch_limber.sync()
        except Exception as error:
            return notes, error
    return notes, None
