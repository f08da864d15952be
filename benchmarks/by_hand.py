"""Three workloads written again in JAX, with capacities chosen by hand: the limit of what XLA can do for limber.

Each starts from the weights of the PyTorch model, so its losses can be checked. An overflow makes the loss NaN.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor

from .workloads import FilteredMLP, MixtureOfExperts, StaticGPT, Workload
from .workloads.language import HEADS

Weights = dict[str, Array]
ROWS_KEPT = 1920
TOKENS_PER_EXPERT = 544


def _linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _norm(weights: Weights, name: str, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return centred * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _surprise(scores: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[:, None], 1)[:, 0]


def _filtered_mlp(weights: Weights, features: Array, labels: Array, spoiled: Array) -> Array:
    (rows,), count = jnp.nonzero(~spoiled, size=ROWS_KEPT), (~spoiled).sum()
    x = jax.nn.relu(_linear(weights, "net.0", features[rows]))
    x = jax.nn.relu(_linear(weights, "net.2", x))
    loss = _surprise(_linear(weights, "net.4", x), labels[rows]).sum(where=jnp.arange(ROWS_KEPT) < count) / count
    return jnp.where(count <= ROWS_KEPT, loss, jnp.nan)


def _mixture_of_experts(weights: Weights, tokens: Array, target: Array) -> Array:
    scores, chosen = jax.lax.top_k(_linear(weights, "gate", tokens), 2)
    shares, mixed, fits = jax.nn.softmax(scores), jnp.zeros_like(tokens), jnp.array(True)
    for number in range(8):
        (rows, ranks), count = jnp.nonzero(chosen == number, size=TOKENS_PER_EXPERT), (chosen == number).sum()
        share = jnp.where(jnp.arange(TOKENS_PER_EXPERT) < count, shares[rows, ranks], 0)
        x = jax.nn.silu(_linear(weights, f"experts.{number}.0", tokens[rows]))
        mixed = mixed.at[rows].add(share[:, None] * _linear(weights, f"experts.{number}.2", x))
        fits &= count <= TOKENS_PER_EXPERT
    return jnp.where(fits, jnp.square(mixed - target).mean(), jnp.nan)


def _static_gpt(weights: Weights, tokens: Array) -> Array:
    batch, length = tokens[:, :-1].shape
    x = weights["decoder.words.weight"][tokens[:, :-1]] + weights["decoder.places.weight"][:length]
    x = x.reshape(batch * length, -1)
    for layer in (f"decoder.layers.{depth}" for depth in range(3)):
        heads = _linear(weights, f"{layer}.project", _norm(weights, f"{layer}.before_attention", x))
        queries, keys, values = jnp.split(heads.reshape(batch, length, 3 * HEADS, -1).swapaxes(1, 2), 3, 1)
        scores = jnp.where(jnp.tri(length, dtype=bool), queries @ keys.mT * queries.shape[-1] ** -0.5, -jnp.inf)
        x += _linear(weights, f"{layer}.merge", (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape))
        wide = _linear(weights, f"{layer}.mlp.0", _norm(weights, f"{layer}.before_mlp", x))
        x += _linear(weights, f"{layer}.mlp.2", jax.nn.gelu(wide, approximate=False))
    return _surprise(_linear(weights, "decoder.guess", _norm(weights, "decoder.norm", x)), tokens[:, 1:].ravel()).mean()


def _sgd(workload: Workload, weights: Weights, moments: list[Weights], gradients: Weights, _: Array) -> tuple:
    velocity = {name: workload.momentum * moments[0][name] + gradient for name, gradient in gradients.items()}
    return {name: weight - workload.learning_rate * velocity[name] for name, weight in weights.items()}, [velocity]


def _adamw(workload: Workload, weights: Weights, moments: list[Weights], gradients: Weights, step: Array) -> tuple:
    norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
    clip = jnp.minimum(workload.most_gradient_norm / (norm + 1e-6), 1)
    updated, means, squares = {}, {}, {}
    for name, weight in weights.items():
        means[name] = 0.9 * moments[0][name] + 0.1 * clip * gradients[name]
        squares[name] = 0.999 * moments[1][name] + 0.001 * jnp.square(clip * gradients[name])
        direction = means[name] / (1 - 0.9**step) / (jnp.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8)
        updated[name] = weight - workload.learning_rate * (direction + 0.01 * weight)
    return updated, [means, squares]


#: For each workload its loss, its optimizer, and how many moments that keeps.
_VERSIONS = {
    FilteredMLP: (_filtered_mlp, _sgd, 1),
    MixtureOfExperts: (_mixture_of_experts, _sgd, 1),
    StaticGPT: (_static_gpt, _adamw, 2),
}


def stepper(workload: Workload, other_loss: Callable[..., Array] | None = None) -> Callable[..., Array]:
    """A function from a batch of host tensors to the loss. It is one program, which donates its state."""
    own_loss, update, moment_count = _VERSIONS[type(workload)]
    weights = {name: jnp.array(weight.numpy()) for name, weight in workload.state_dict().items()}
    state = weights, [jax.tree.map(jnp.zeros_like, weights) for _ in range(moment_count)], jnp.ones((), jnp.float32)

    @functools.partial(jax.jit, donate_argnums=0)
    def program(state: tuple, *batch: Array) -> tuple[tuple, Array]:
        weights, moments, number = state
        loss, gradients = jax.value_and_grad(other_loss or own_loss)(weights, *batch)
        return (*update(workload, weights, moments, gradients, number), number + 1), loss

    def step(*batch: Tensor) -> Array:
        nonlocal state
        state, loss = program(state, *(tensor.numpy() for tensor in batch))
        jax.block_until_ready(state)
        return loss

    return step
