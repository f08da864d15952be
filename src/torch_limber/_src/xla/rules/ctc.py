"""The loss of connectionist temporal classification, and its gradient."""

import jax
import jax.numpy as jnp
import torch
from jax import lax

from ...graph import Form, dense_form
from ...layout.shapes import require_same
from ...sizes import require, require_equal
from ..checks import ensure
from ..dtypes import cast
from ..padded import Extent, Padded, refit, take
from ..rule import Array, Length, aten, rule

#: Stands for the logarithm of zero, whose own derivative would be NaN.
_NEVER = -1e30


def _check(log_probs: Form, targets: Form, input_lengths: Form, target_lengths: Form, blank: int) -> None:
    require(log_probs.ndim == 3 and targets.ndim in (1, 2), f"ctc_loss cannot align {log_probs} with {targets}")
    if log_probs.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss is not implemented for {log_probs.dtype}")
    require(log_probs.numel > 0, "log_probs tensor must not be empty")
    require(blank >= 0 and blank < log_probs.sizes[2], "blank must be in label range")
    for given in (targets, input_lengths, target_lengths):
        require(not given.dtype.is_floating_point, f"targets and lengths must be integral, but got {given}")
    for lengths in (input_lengths, target_lengths):
        require_equal(lengths.numel, log_probs.sizes[1], "input_lengths and target_lengths must be of size batch_size")
    if targets.ndim == 2:
        require_same(targets.sizes[:1], log_probs.sizes[1:2], f"the targets {targets} differ in their batch size")


def _labels(x: Extent, targets: Padded, steps: Array, counts: Array, blank: Length) -> Array:
    """Each sample's labels, with a blank before, between and after them. No more than one for each step can be used."""
    ensure((steps >= 0) & (steps <= x.sizes[0]), RuntimeError, "input_lengths must lie within the input's length")
    fits = counts.sum() == targets.sizes[0] if targets.ndim == 1 else counts <= targets.sizes[1]
    ensure((counts >= 0) & fits, RuntimeError, "target_lengths do not match the targets")
    places = jnp.arange(min(targets.capacities[-1], x.capacities[0]))
    if targets.ndim == 1:
        labels = take(targets.array, (jnp.cumsum(counts) - counts)[:, None] + places, 0)
    else:
        labels = targets.array[:, : len(places)]
    labels = cast(jnp.where(places < counts[:, None], labels, blank), jnp.int64)
    ensure((labels >= 0) & (labels < x.sizes[2]), RuntimeError, "a target is out of the label range")
    return lax.pad(labels, cast(blank, labels.dtype), [(0, 0, 0), (1, 1, 1)])


def _losses(log_probs: Array, labels: Array, steps: Array, counts: Array) -> Array:
    """Sums over all alignments, a step at a time. `reached` is how likely the steps so far end at each label."""

    def earlier(array: Array, by: int, outside: float) -> Array:
        return lax.pad(array, cast(outside, array.dtype), [(0, 0, 0), (by, -by, 0)])

    def step(reached: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        skipping = jnp.where(labels != earlier(labels, 2, -1), earlier(reached, 2, _NEVER), _NEVER)
        arriving = jax.nn.logsumexp(jnp.stack([reached, earlier(reached, 1, _NEVER), skipping]), 0)
        emitted = jnp.maximum(jnp.take_along_axis(now[1], labels, 1, mode="clip"), _NEVER)
        return jnp.where(now[0] < steps[:, None], arriving + emitted, reached), None

    first = jnp.full(labels.shape, _NEVER, log_probs.dtype).at[:, 0].set(0)
    last = lax.scan(step, first, (jnp.arange(len(log_probs)), log_probs))[0]
    short = 2 * counts[:, None] - jnp.arange(labels.shape[1])
    return -jax.nn.logsumexp(jnp.where(((short == 0) | (short == 1)) & (counts <= steps)[:, None], last, _NEVER), 1)


def _prepared(x: Padded, targets: Padded, lengths: tuple[Padded, Padded], blank: Length) -> tuple[Array, ...]:
    steps, counts = (refit(given.flattened().filled(0), x.capacities[1:2]) for given in lengths)
    is_used = x.positions(0) < steps[:, None]
    return is_used, jnp.where(is_used, x.array, 0), _labels(x, targets, steps, counts, blank), steps, counts


def _loss_forms(log_probs: Form) -> list[Form]:
    """The second result would be kept for the gradient, which does without."""
    return [dense_form(log_probs.dtype, log_probs.sizes[1:2]), dense_form(log_probs.dtype, [0])]


@rule(aten._ctc_loss.Tensor, check=_check, forms=_loss_forms, unused=["zero_infinity"], weight=16)
def ctc_loss(
    log_probs: Padded, targets: Padded, input_lengths: Padded, target_lengths: Padded, blank: Length
) -> tuple[Array, int]:
    losses = _losses(*_prepared(log_probs, targets, (input_lengths, target_lengths), blank)[1:])
    return jnp.where(losses > -_NEVER / 2, jnp.inf, losses), 0


@rule(
    aten._ctc_loss_backward.Tensor,
    check=_check,
    forms=lambda log_probs: dense_form(log_probs.dtype, log_probs.sizes),
    unused=["log_alpha"],
    weight=32,
)
def ctc_loss_backward(
    grad: Array,
    log_probs: Padded,
    targets: Padded,
    input_lengths: Padded,
    target_lengths: Padded,
    neg_log_likelihood: Array,
    blank: Length,
    zero_infinity: bool,
) -> Array:
    """PyTorch's gradient is that for the logits of a softmax, which has the probabilities added."""
    is_used, x, *alignment = _prepared(log_probs, targets, (input_lengths, target_lengths), blank)
    slopes = jax.grad(lambda x: _losses(x, *alignment).sum())(x) + jnp.exp(x)
    is_impossible = jnp.isposinf(neg_log_likelihood)[:, None]
    return jnp.where(is_used, jnp.where(is_impossible, 0 if zero_infinity else jnp.nan, slopes * grad[:, None]), 0)
