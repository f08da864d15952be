"""Each operator that writes, where what it writes to shares memory with what it reads, or with itself.

What the CPU refuses is refused. Where the CPU gives the result that separate tensors would, so does the device. In the
other cases the CPU reads what it has already overwritten, which PyTorch leaves open: the device refuses, or gives the
result for separate tensors.
"""

import itertools

import torch
from opinfo import comparing
from opinfo.cases import SEED, conclude, for_each
from opinfo.gaps import OVERLAP_GAPS
from support import DEV, to_host
from torch.utils._pytree import tree_flatten, tree_map_only

import torch_limber

#: How many samples are searched for ones that allow another kind of overlap.
SAMPLES = 30
QUICK = {"add", "mm", "sum", "gather", "index_put", "masked_fill", "index_add", "fill"}


def _in_place(op, sample):
    """A call is a function, its arguments, and the tensors among these that it writes to."""
    return op.inplace_variant, sample, [sample[0]]


def _out(op, sample):
    first, args, kwargs = sample
    result = comparing.plain(op, comparing.moved(op, sample, "cpu"))
    outs = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in comparing.tensors(result)]
    return op, (first, args, kwargs | {"out": outs[0] if torch.is_tensor(result) else tuple(outs)}), outs


def _overlaps(leaves, targets):
    """Each way to overlap that the sizes and dtypes allow, with the positions of the target and of the other tensor."""
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.numel()]
    written = [place for place in places if any(leaves[place] is target for target in targets)]
    for target in written:
        if leaves[target].numel() > 1:
            yield "expanded", target, target
        for other in places:
            if other not in written and leaves[other].dtype == leaves[target].dtype:
                if leaves[other].shape == leaves[target].shape:
                    yield "same", target, other
                if leaves[target].numel() > 1:
                    yield "partly", target, other


def _overlapped(way, target, other):
    """Two tensors that share memory. The second has the values of `other`, so that an index stays within range."""
    if way == "expanded":  # over a whole storage, since some of the CPU's kernels ignore the strides
        return [target.flatten().clone()[0].expand(target.shape)] * 2
    if way == "same":
        return [other.clone(memory_format=torch.contiguous_format)] * 2
    start = int(other.numel() == 1)
    memory = torch.cat([target.flatten()[:1], target.flatten(), other.flatten()])
    read = memory[start : start + other.numel()].view(other.shape).copy_(other)
    return memory[1 : 1 + target.numel()].view(target.shape), read


def _write(op, function, arguments, overlap, device, is_separate=False):
    way, target, other = overlap
    leaves, structure = tree_flatten(comparing.moved(op, arguments, device))
    written, read = _overlapped(way, leaves[target], leaves[other])
    leaves[other], leaves[target] = read, written.clone() if is_separate else written
    first, args, kwargs = structure.unflatten(leaves)
    function(first, *args, **kwargs)
    return leaves[target]


def _cases(op, make_call, seed):
    """One for each way to overlap each pair of arguments. Indices and masks can overlap a target of their own dtype."""
    seen, dtypes = set(), [comparing.main_dtype(op)]
    for dtype in dtypes:
        for sample in itertools.islice(comparing.samples_of(op, dtype, seed), SAMPLES):
            sample = tree_map_only(torch.Tensor, torch.clone, sample)
            others = {tensor.dtype for tensor in comparing.tensors(sample)} & op.supported_dtypes("cpu")
            dtypes += [other for other in (torch.int64, torch.bool) if other in others and other not in dtypes]
            try:
                function, arguments, targets = make_call(op, sample)
            except Exception:  # the database lists some calls that the CPU itself refuses
                continue
            leaves = tree_flatten(arguments)[0]
            ranks = list(itertools.accumulate(int(torch.is_tensor(leaf)) for leaf in leaves))
            for overlap in _overlaps(leaves, targets):
                way, target, other = overlap
                kind = way, ranks[target], ranks[other], leaves[other].dim() == 0
                call = op, function, arguments, overlap
                if kind not in seen and torch.is_tensor(separate := comparing.outcome(_write, *call, "cpu", True)):
                    seen.add(kind)
                    yield kind, call, separate


def _is_same(op, got, want):
    return comparing.outcome(comparing.assert_same, op, got, want, 1e-3, False) is None


def _compare(op, notes, seed, make_call):
    wrong, pending = [], []
    for kind, call, separate in _cases(op, make_call, seed):
        notes.calls += 1
        theirs = comparing.outcome(_write, *call, "cpu")
        way, tensors_up_to_target, *_ = kind
        is_lucky = way == "expanded" and tensors_up_to_target > 1  # other inputs would give unequal elements
        is_open = torch.is_tensor(theirs) and (is_lucky or not _is_same(op, theirs, separate))
        try:
            ours = _write(*call, DEV)
        except Exception as error:
            if not (isinstance(error, RuntimeError) if is_open else type(error) is theirs):
                wrong.append(f"{kind} is refused: {error!r:.60}")
            continue
        if not torch.is_tensor(theirs):
            wrong.append(f"{kind} is not refused")
        elif not (is_open and way == "expanded"):  # one of the writes to each element stays
            pending.append((kind, ours, separate))
    torch_limber.sync()
    wrong += [f"{kind} has other values" for kind, ours, want in pending if not _is_same(op, to_host(ours), want)]
    if wrong:
        raise AssertionError("; ".join(wrong))


def _aspects(op):
    return ["in_place"] * bool(op.inplace_variant) + ["out"] * bool(op.supports_out)


@for_each({name: _aspects(op) for name, op in comparing.OPERATORS.items()}, QUICK, OVERLAP_GAPS)
def test_an_overlapping_write_is_done_or_refused_as_on_the_cpu(name, aspect):
    def compare(op, notes, seed):
        _compare(op, notes, seed, _in_place if aspect == "in_place" else _out)

    conclude(*comparing.observe(comparing.OPERATORS[name], compare, SEED))
