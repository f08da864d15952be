"""What each view operator does to a layout. The functions take the arguments of the operators they are named for."""

from collections.abc import Sequence

from ..sizes import Expr, Size, Undecided, equal, exact_quotient, maximum, minimum, provably, require, require_equal
from ..sizes.expr import lone_atom
from .layout import Layout, is_empty, simplified
from .shapes import inferred, wrap_dim

_NO_END = 2**62


def _pick(x: Layout, dims: Sequence[int], offset: Size = 0) -> Layout:
    return Layout([x.sizes[d] for d in dims], [x.strides[d] for d in dims], x.offset + offset)


def _with(x: Layout, dim: int, size: Size, stride: Size, offset: Size = 0) -> Layout:
    sizes, strides = list(x.sizes), list(x.strides)
    sizes[dim], strides[dim] = size, stride
    return Layout(sizes, strides, x.offset + offset)


def alias(x: Layout) -> Layout:
    return x


def permute(x: Layout, dims: Sequence[int]) -> Layout:
    rank = len(x.sizes)
    if len(dims) != rank:
        raise RuntimeError(f"permute(): the input has {rank} dimensions, but {len(dims)} were given")
    wrapped = [wrap_dim(dim, rank) for dim in dims]
    if len(set(wrapped)) < rank:
        raise RuntimeError("permute(): duplicate dims are not allowed.")
    return _pick(x, wrapped)


def transpose(x: Layout, dim0: int, dim1: int) -> Layout:
    a, b = wrap_dim(dim0, len(x.sizes)), wrap_dim(dim1, len(x.sizes))
    return _pick(x, [b if d == a else a if d == b else d for d in range(len(x.sizes))])


def t(x: Layout) -> Layout:
    if len(x.sizes) > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {len(x.sizes)}D")
    return transpose(x, 0, -1)


def unsqueeze(x: Layout, dim: int) -> Layout:
    dim = wrap_dim(dim, len(x.sizes) + 1)
    stride = x.sizes[dim] * x.strides[dim] if dim < len(x.sizes) else 1
    return Layout((*x.sizes[:dim], 1, *x.sizes[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]), x.offset)


def squeeze(x: Layout, dim: int | Sequence[int] | None = None) -> Layout:
    rank = len(x.sizes)
    dims = range(rank) if dim is None else [wrap_dim(d, rank) for d in ([dim] if isinstance(dim, int) else dim)]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dim}")
    return _pick(x, [d for d in range(rank) if not (d in dims and equal(x.sizes[d], 1))])


def expand(x: Layout, size: Sequence[Size], implicit: bool = False) -> Layout:
    added = len(size) - len(x.sizes)
    if added < 0:
        raise RuntimeError(f"expand(): {len(size)} sizes were given for a tensor with {len(x.sizes)} dimensions")
    sizes, strides = [1] * added + list(x.sizes), [0] * added + list(x.strides)
    for dim in reversed(range(len(size))):
        target = size[dim]
        if dim < added and x.sizes:
            strides[dim] = sizes[dim + 1] * strides[dim + 1]
        if target == sizes[dim] or (target == -1 and dim >= added):
            continue
        require(target >= 0, f"The expanded size of the tensor ({target}) isn't allowed at dimension {dim}")
        if sizes[dim] != 1:
            if isinstance(sizes[dim], Expr) or isinstance(target, Expr):
                raise Undecided(target - sizes[dim])
            raise RuntimeError(
                f"The expanded size of the tensor ({target}) must match the existing size ({sizes[dim]}) at "
                f"non-singleton dimension {dim}.  Target sizes: {list(size)}.  Tensor sizes: {list(x.sizes)}"
            )
        sizes[dim], strides[dim] = target, 0
    return Layout(sizes, strides, x.offset)


def select(x: Layout, dim: int, index: Size) -> Layout:
    if not x.sizes:
        raise IndexError("select() cannot be applied to a 0-dim tensor.")
    dim = wrap_dim(dim, len(x.sizes))
    size = x.sizes[dim]
    message = f"select(): index {index} out of range for tensor of size {list(x.sizes)} at dimension {dim}"
    require(index < size, message, IndexError)
    require(index >= -size, message, IndexError)
    # `x[n - 1]` is in range only where it counts from the front, so its sign needs no answer.
    position = index + size if index != size - 1 and index < 0 else index
    return _pick(x, [d for d in range(len(x.sizes)) if d != dim], position * x.strides[dim])


def _from_front(index: Size, size: Size) -> Size:
    return maximum(index + size, 0) if index < 0 else index


def slice(x: Layout, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Layout:
    if not x.sizes:
        raise IndexError("slice() cannot be applied to a 0-dim tensor.")
    dim = wrap_dim(dim, len(x.sizes))
    if step <= 0:
        raise RuntimeError("slice step must be positive")
    size, stride = x.sizes[dim], x.strides[dim]
    first = 0 if start is None else _from_front(start, size)
    last = size if end is None or provably(end >= _NO_END) else minimum(_from_front(end, size), size)
    length = (maximum(last - first, 0) + step - 1) // step
    return _with(x, dim, length, stride * step, minimum(first, size) * stride)


def _pieces(x: Layout, dim: int, lengths: Sequence[Size]) -> list[Layout]:
    pieces, start = [], 0
    for length in lengths:
        pieces.append(_with(x, dim, length, x.strides[dim], start * x.strides[dim]))
        start += length  # type: ignore[assignment]
    return pieces


def split(x: Layout, split_size: Size, dim: int = 0) -> list[Layout]:
    if not x.sizes:
        raise RuntimeError("split expects at least a 1-dimensional tensor")
    dim = wrap_dim(dim, len(x.sizes))
    size = x.sizes[dim]
    if split_size < 0 or (not split_size and size):
        raise RuntimeError(f"split expects a positive split_size, but got {split_size} for a dimension of size {size}")
    count = max(int((size + split_size - 1) // split_size), 1) if split_size else 1
    return _pieces(x, dim, [split_size] * (count - 1) + [size - split_size * (count - 1)])


def split_with_sizes(x: Layout, split_sizes: Sequence[Size], dim: int = 0) -> list[Layout]:
    if not x.sizes:
        raise RuntimeError("split expects at least a 1-dimensional tensor")
    dim = wrap_dim(dim, len(x.sizes))
    for length in split_sizes:
        require(length >= 0, f"split_with_sizes expects only non-negative entries, but got {list(split_sizes)}")
    message = f"split_with_sizes expects split_sizes to sum exactly to {x.sizes[dim]}, but got {list(split_sizes)}"
    total, atom = sum(split_sizes), lone_atom(x.sizes[dim])
    if isinstance(total, int) and atom and atom.op == "symbol":  # autograd has to see that the parts make the whole
        require_equal(total, x.sizes[dim], message)
    require(equal(total, x.sizes[dim]), message)
    return _pieces(x, dim, split_sizes)


def unbind(x: Layout, dim: int = 0) -> list[Layout]:
    if not x.sizes:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    return [select(x, dim, i) for i in range(x.sizes[wrap_dim(dim, len(x.sizes))])]


def diagonal(x: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Layout:
    a, b = wrap_dim(dim1, len(x.sizes)), wrap_dim(dim2, len(x.sizes))
    if a == b:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    size = maximum(minimum(x.sizes[a] + min(offset, 0), x.sizes[b] - max(offset, 0)), 0)
    shift = 0 if size == 0 else offset * x.strides[b] if offset >= 0 else -offset * x.strides[a]
    rest = _pick(x, [d for d in range(len(x.sizes)) if d not in (a, b)], shift)
    return Layout((*rest.sizes, size), (*rest.strides, x.strides[a] + x.strides[b]), rest.offset)


def unfold(x: Layout, dimension: int, size: int, step: int) -> Layout:
    dim = wrap_dim(dimension, len(x.sizes))
    length = x.sizes[dim] if x.sizes else 1
    require(size >= 0, f"size is {size} but must be >= 0")
    require(size <= length, f"maximum size for tensor at dimension {dim} is {length} but size is {size}")
    require(step > 0, f"step is {step} but must be > 0")
    if not x.sizes:
        return Layout([size], [1], x.offset)
    windows = _with(x, dim, maximum((length - size) // step + 1, 0), x.strides[dim] * step)
    return Layout((*windows.sizes, size), (*windows.strides, x.strides[dim]), x.offset)


def as_strided(x: Layout, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None) -> Layout:
    if len(size) != len(stride):
        raise RuntimeError("mismatch in length of strides and shape")
    offset = x.offset if storage_offset is None else storage_offset
    for number in (*size, *stride, offset):
        require(number >= 0, f"as_strided: negative numbers are not supported, got {list(size)}, {list(stride)}")
    return simplified(Layout(size, stride, offset))


def view(x: Layout, size: Sequence[Size]) -> Layout:
    sizes = inferred(size, x.numel)
    if is_empty(x) or not x.sizes:
        return x if sizes == x.sizes else Layout(sizes, Layout.dense(sizes).strides, x.offset)
    # A run is a stretch of dimensions that could be one: (elements, stride of the innermost).
    runs: list[tuple[Size, Size]] = [(1, x.strides[-1])]
    for length, stride in zip(reversed(x.sizes), reversed(x.strides)):
        count, inner = runs[-1]
        if length == 1 or stride == count * inner:
            runs[-1] = (count * length, inner)
        else:
            runs.append((length, stride))
    strides: list[Size] = []
    for count, inner in runs:
        taken: Size = 1
        while len(strides) < len(sizes) and ((length := sizes[-1 - len(strides)]) == 1 or taken != count):
            strides.append(taken * inner)
            taken *= length
        if taken != count:
            if any(isinstance(number, Expr) for number in (*x.sizes, *x.strides, *sizes)):
                raise Undecided
            raise RuntimeError(
                "view size is not compatible with input tensor's size and stride (at least one dimension spans "
                "across two contiguous subspaces). Use .reshape(...) instead."
            )
    return Layout(sizes, strides[::-1], x.offset)


def reshape_alias(x: Layout, size: Sequence[Size], stride: Sequence[Size]) -> Layout:
    return simplified(Layout(size, stride, x.offset))


def reinterpret(x: Layout, old_bytes: int, new_bytes: int) -> Layout:
    """The same bytes as elements of another width, which the last dimension absorbs."""
    if old_bytes == new_bytes:
        return x
    if not x.sizes or x.strides[-1] != 1:
        raise RuntimeError("to view a tensor as a dtype of another size, its last dimension must have stride 1")

    def scaled(number: Size) -> Size:
        result = exact_quotient(number * old_bytes, new_bytes)
        if result is None:
            message = f"the last size, the strides and the offset must be divisible by {new_bytes // old_bytes}"
            raise Undecided if isinstance(number, Expr) else RuntimeError(message)
        return result

    return Layout((*x.sizes[:-1], scaled(x.sizes[-1])), (*map(scaled, x.strides[:-1]), 1), scaled(x.offset))


def view_as_real(x: Layout) -> Layout:
    return Layout((*x.sizes, 2), (*(2 * stride for stride in x.strides), 1), 2 * x.offset)


def view_as_complex(x: Layout) -> Layout:
    if not x.sizes or not equal(x.sizes[-1], 2):
        raise RuntimeError("Tensor must have a last dimension of size 2")
    even = [stride - stride % 2 if size == 1 else stride for size, stride in zip(x.sizes[:-1], x.strides)]
    halved = reinterpret(Layout(x.sizes, (*even, x.strides[-1]), x.offset), 1, 2)
    return _pick(halved, range(len(x.sizes) - 1))
