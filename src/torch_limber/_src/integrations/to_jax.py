"""`to_jax`: PyTorch code as a pure JAX function, whose gradient is autograd's.

Each call records the function on stand-ins. Its gradient is another function of tensors, which calls the first and
then autograd, and is converted in the same way. So there are gradients of any order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import PyTreeDef

from .. import sites
from ..graph import Form, dense_form
from ..graph.key import Graph
from ..record.naming import device
from ..record.tensor import LimberTensor
from ..replay import standalone
from ..replay.standalone import Function, Recording, Standalone
from ..sizes import Expr, Real, node_of
from ..xla.dtypes import JAX_DTYPE, is_inexact
from ..xla.standalone import Outcome, run

#: Arrays or tensors, and constants, in nested containers.
Tree: TypeAlias = Any
Arrays: TypeAlias = Sequence[Array]
#: Gives an outcome from random bits, the arguments, and the outcome of a forward pass if it is a backward pass.
Runner: TypeAlias = Callable[[Array, Arrays, Outcome | None], Outcome]

_TORCH_DTYPE = {jax_dtype: dtype for dtype, jax_dtype in JAX_DTYPE.items()}


def to_jax(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Turns a function or a module into a pure JAX function, for `jit`, `grad`, `vmap`, `scan` and `jax.export`.

    Arrays, also inside pytrees, arrive as limber tensors, and all else as it is. Tensors that the function closes over
    are constants. Random numbers come from the argument `key=`. A write to an argument has to be returned.

    A size may depend on data inside the function, but no result's may, and no size or value can be read. After a bad
    index every result is NaN, or the least integer; `checkify`, or a call outside `jit`, gives the error itself.
    """
    if not callable(function):
        raise TypeError(f"to_jax takes a function or a module, and not a {type(function).__name__}")

    @functools.wraps(function, updated=())
    def converted(*args: Tree, **kwargs: Tree) -> Tree:
        key = kwargs.pop("key", None) if _is_key(kwargs.get("key")) else None
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [jnp.asarray(leaf) for leaf in leaves if _is_array(leaf)]
        flat = _Flat(_on_device(function), structure, [None if _is_array(leaf) else leaf for leaf in leaves])
        pure, recording = _recorded(flat, arrays)
        if recording.listing.draws and key is None:
            raise TypeError(
                f"the function draws random numbers, at {_first_draw(recording)}: pass key=jax.random.key(seed), "
                "or call eval() on the model to turn dropout off"
            )
        bits = jnp.zeros(2, np.uint32) if key is None else jax.random.bits(key, (2,), np.uint32)
        bits, *arrays = _varying_alike([bits, *arrays])
        return _filled(*flat.results, pure.apply(pure.runner(recording), bits, arrays, None).results)

    return converted


def _is_array(leaf: Tree) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic)


def _filled(structure: PyTreeDef, leaves: Sequence[Tree], items: Sequence[Tree]) -> Tree:
    """The tree that has an item for each leaf that is None."""
    remaining = iter(items)
    return structure.unflatten([next(remaining) if leaf is None else leaf for leaf in leaves])


def _is_key(leaf: Tree) -> bool:
    """Anything else of that name is the function's own argument, as it is attention's."""
    if not isinstance(leaf, Array | np.ndarray):
        return leaf is None
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) or (leaf.dtype == np.uint32 and leaf.ndim == 1)


def _first_draw(recording: Recording) -> str:
    listing = recording.listing
    return sites.describe(listing.sources[Graph(listing.key).position_of(listing.draws[0])][1])


def _on_device(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """A module that is on another device is called with copies of its tensors."""
    if not isinstance(function, torch.nn.Module):
        return function
    state = (*function.named_parameters(), *function.named_buffers())
    copies = {name: tensor.detach().to(device()) for name, tensor in state if not isinstance(tensor, LimberTensor)}
    return (lambda *args, **kwargs: torch.func.functional_call(function, copies, args, kwargs)) if copies else function


class _Flat:
    """A function with the arguments of one call, as a function from the tensors among those to a list of tensors."""

    def __init__(self, function: Callable[..., Tree], structure: PyTreeDef, leaves: list[Tree]) -> None:
        """None stands for each tensor among the leaves, here and in `results`."""
        self._function, self._arguments = function, (structure, leaves)
        self.results: tuple[PyTreeDef, list[Tree]]

    def __call__(self, *tensors: LimberTensor) -> list[torch.Tensor]:
        tape = standalone.current()
        assert tape is not None
        before = [tensor._storage.value for tensor in tensors]
        args, kwargs = _filled(*self._arguments, tensors)
        leaves, structure = jax.tree.flatten(_plain(tape, self._function(*args, **kwargs)))
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        writes = [(t, t._storage.value.site) for t, old in zip(tensors, before) if t._storage.value is not old]
        for tensor, site in (*writes, *tape.replacements(tensors)):
            if not any(_shows_all_of(result, tensor) for result in results):
                way_out = "Return that tensor too, or write to a clone of it."
                tape.refuse("it writes to an argument that it does not return", way_out, site)
        self.results = structure, [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return results


def _shows_all_of(result: torch.Tensor, tensor: LimberTensor) -> bool:
    if not isinstance(result, LimberTensor) or result._storage is not tensor._storage:
        return False
    return result is tensor or (result._form.is_dense and result._form.numel == tensor._form.numel)


def _plain(tape: Standalone, tree: Tree) -> Tree:
    """With a dict or a tuple for each container that JAX does not know, such as a Hugging Face model's output."""

    def plain(leaf: Tree) -> Tree:
        if isinstance(leaf, Mapping | tuple | list):
            return _plain(tape, dict(leaf.items()) if isinstance(leaf, Mapping) else tuple(leaf))
        if node := node_of(leaf):
            if isinstance(node.expr, Expr | Real):
                tape.refuse(
                    f"it returns a size that depends on data (from {tape.origin(node.expr)})", "Use mask.sum()."
                )
            return node.read()
        if not isinstance(leaf, torch.Tensor | complex | float | int | str | np.ndarray | np.generic):
            way_out = "Return tensors and numbers, in tuples, lists and dicts. A language model takes use_cache=False."
            tape.refuse(f"it returns a {type(leaf).__name__}", way_out)
        return leaf

    return jax.tree.map(plain, tree)


def _recorded(flat: _Flat, arrays: Arrays) -> tuple[_Pure, Recording]:
    """Without x64, JAX has only int32 for the labels and indices that PyTorch wants in int64."""
    pure = _Pure(flat, [_form(array) for array in arrays], torch.get_default_dtype())
    try:
        return pure, pure.record()
    except (RuntimeError, TypeError, IndexError, ValueError):
        wider = [dense_form(torch.int64, form.sizes) if form.dtype == torch.int32 else form for form in pure.forms]
        if wider == pure.forms or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
            raise
    pure = pure._replace(forms=wider)
    return pure, pure.record()


def _form(array: Array) -> Form:
    if array.dtype not in _TORCH_DTYPE:
        raise TypeError(f"to_jax cannot make a tensor of an array of {array.dtype}. A random key is passed as key=.")
    if not all(isinstance(size, int) for size in array.shape):
        raise TypeError(f"to_jax needs fixed sizes, and not {array.shape}: export a function for each shape")
    return dense_form(_TORCH_DTYPE[array.dtype], array.shape)


class _Pure(NamedTuple):
    """A function of tensors of these forms."""

    function: Function
    forms: list[Form]
    dtype: torch.dtype

    def record(self) -> Recording:
        return standalone.record(*self)

    def runner(self, recording: Recording, keeps: bool = False, checked: int = 0) -> Runner:
        def runner(bits: Array, arrays: Arrays, earlier: Outcome | None) -> Outcome:
            leaves = dict(zip(recording.arguments, arrays)) | recording.constants
            return run(recording.listing, bits, leaves, recording.residuals * keeps, earlier, checked)

        return runner

    def apply(
        self, runner: Runner, bits: Array, arrays: Arrays, earlier: Outcome | None, keeps: bool = False
    ) -> Outcome:
        """Calls a runner that computes this function, in such a way that JAX leaves its gradient to autograd."""

        @jax.custom_vjp
        def call(bits: Array, arrays: Arrays, earlier: Outcome | None) -> Outcome:
            outcome = runner(bits, arrays, earlier)
            return outcome if keeps else Outcome(outcome.results, {})

        def forward(*primals: Tree) -> tuple[Outcome, tuple[_Gradient, Array, Arrays, Outcome]]:
            bits, arrays, earlier = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
            gradient = _Gradient(
                self, [i for i, x in enumerate(primals[1]) if x.perturbed and is_inexact(x.value.dtype)]
            )
            outcome = self.apply(gradient.forward, bits, arrays, None, keeps=True)
            rest = runner(*jax.lax.stop_gradient((bits, arrays, earlier))) if keeps else Outcome([], {})
            return rest._replace(results=outcome.results), (gradient, bits, arrays, outcome._replace(results=[]))

        def backward(saved: tuple[_Gradient, Array, Arrays, Outcome], cotangents: Outcome) -> Tree:
            gradient, bits, arrays, outcome = saved
            return None, gradient.backward(bits, arrays, outcome, cotangents.results), None

        call.defvjp(forward, backward, symbolic_zeros=True)
        return call(bits, list(arrays), earlier)


@jax.tree_util.register_static
class _Gradient:
    """That of a function, with respect to the `moving` ones among its arguments."""

    def __init__(self, pure: _Pure, moving: Sequence[int]) -> None:
        self._pure, self._moving = pure, moving
        self._recording = pure._replace(function=self._watched).record()
        self.forward = pure.runner(self._recording, keeps=True)

    def _watched(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Autograd would forbid a write to a leaf, so the function gets a copy."""
        moving = set(self._moving)
        return self._pure.function(*[x.requires_grad_().clone() if i in moving else x for i, x in enumerate(tensors)])

    def backward(self, bits: Array, arrays: Arrays, outcome: Outcome, cotangents: Arrays) -> list[Array | None]:
        first, count = self._recording, len(arrays)
        present = [i for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero) and is_inexact(x.dtype)]

        def pullback(*tensors: torch.Tensor) -> list[torch.Tensor]:
            """Of a complex gradient, JAX has the conjugate of what PyTorch has."""
            is_watched, sources = any(x.requires_grad for x in tensors), [tensors[i] for i in self._moving]
            results = self._watched(*tensors[:count])
            pairs = [(results[i], x.conj()) for i, x in zip(present, tensors[count:]) if results[i].requires_grad]
            if not (pairs and sources):
                return [torch.zeros_like(x) for x in sources]
            outputs, tangents = zip(*pairs)
            found = torch.autograd.grad(outputs, sources, tangents, create_graph=is_watched, materialize_grads=True)
            return [x.conj() for x in found]

        pure = _Pure(pullback, [*self._pure.forms, *(first.listing.results[i][1] for i in present)], self._pure.dtype)
        again = pure.record()
        if not again.continues(first):
            raise RuntimeError("to_jax needs a pure function, but this one did something else when it was called again")
        # The tensors that it closes over may have changed since the forward pass.
        again.constants.update(zip(list(again.constants), first.constants.values()))
        operands = [*arrays, *(cotangents[i] for i in present)]
        found = pure.apply(pure.runner(again, checked=len(first.labels)), bits, operands, outcome).results
        gradients = {i: _sharded_like(gradient, arrays[i]) for i, gradient in zip(self._moving, found)}
        return [gradients.get(i) for i in range(count)]


def _varying_alike(arrays: Arrays) -> list[Array]:
    """Inside `shard_map`, JAX then adds up over the devices the gradient of an argument that they share."""
    each = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*each)
    return [
        x if axes == every else jax.lax.pcast(x, tuple(every - axes), to="varying") for x, axes in zip(arrays, each)
    ]


def _sharded_like(gradient: Array, argument: Array) -> Array:
    sharding = jax.typeof(argument).sharding
    return jax.sharding.reshard(gradient, sharding) if sharding.mesh.explicit_axes else gradient
