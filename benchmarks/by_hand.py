"""Four workloads written again in JAX, with capacities chosen by hand: the limit of what XLA can do for limber.

Each starts from the weights of the PyTorch model, so its losses can be checked. An overflow makes the loss NaN.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from torch import Tensor

from .workloads import FilteredMLP, LlamaTraining, MixtureOfExperts, StaticGPT, Workload
from .workloads.language import HEADS

Weights = dict[str, Array]
ROWS_KEPT = 1920
TOKENS_PER_EXPERT = 544
LONGEST_TEXT = 1024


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


def _llama(weights: Weights, tokens: Array, present: Array) -> Array:
    """Its attention is cuDNN's, so it needs a GPU."""

    def norm(name: str, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        scaled = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
        return weights[f"{name}.weight"] * scaled.astype(x.dtype)

    def turned(x: Array) -> Array:
        angles = jnp.tile(jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(jnp.arange(32) / 32), 2)
        swapped = jnp.concatenate([-x[..., 32:], x[..., :32]], -1)
        return x * jnp.cos(angles).astype(x.dtype) + swapped * jnp.sin(angles).astype(x.dtype)

    x = weights["model.model.embed_tokens.weight"][tokens]
    for layer in (f"model.model.layers.{depth}" for depth in range(LlamaTraining.layers)):
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (_linear(weights, f"{layer}.self_attn.{n}_proj", y).reshape(*tokens.shape, -1, 64) for n in "qkv")
        heard = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True, implementation="cudnn")
        x += _linear(weights, f"{layer}.self_attn.o_proj", heard.reshape(x.shape))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (_linear(weights, f"{layer}.mlp.{name}_proj", y) for name in ("gate", "up"))
        x += _linear(weights, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
    scores = _linear(weights, "model.lm_head", norm("model.model.norm", x)).astype(jnp.float32)
    counts = jnp.pad(present[:, 1:], ((0, 0), (0, 1))).ravel()
    return _surprise(scores.reshape(tokens.size, -1), jnp.roll(tokens, -1, 1).ravel()).mean(where=counts)


def _sgd(workload: Workload, weights: Weights, moments: list[Weights], gradients: Weights, _: Array) -> tuple:
    velocity = {name: workload.momentum * moments[0][name] + gradient for name, gradient in gradients.items()}
    return {name: weight - workload.learning_rate * velocity[name] for name, weight in weights.items()}, [velocity]


def _adamw(workload: Workload, weights: Weights, moments: list[Weights], gradients: Weights, step: Array) -> tuple:
    clip = 1
    if workload.most_gradient_norm:
        norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
        clip = jnp.minimum(workload.most_gradient_norm / (norm + 1e-6), 1)
    updated, means, squares = {}, {}, {}
    for name, weight in weights.items():
        means[name] = 0.9 * moments[0][name] + 0.1 * clip * gradients[name]
        squares[name] = 0.999 * moments[1][name] + 0.001 * jnp.square(clip * gradients[name])
        direction = means[name] / (1 - 0.9**step) / (jnp.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8)
        updated[name] = (weight - workload.learning_rate * (direction + 0.01 * weight)).astype(weight.dtype)
    return updated, [means, squares]


#: For each workload its loss, its optimizer, and how many moments that keeps.
VERSIONS = {
    FilteredMLP: (_filtered_mlp, _sgd, 1),
    MixtureOfExperts: (_mixture_of_experts, _sgd, 1),
    StaticGPT: (_static_gpt, _adamw, 2),
    LlamaTraining: (_llama, _adamw, 2),
}


def program_for(workload: Workload, other_loss: Callable[..., Array] | None = None) -> tuple[Callable, Callable]:
    """A function that makes the first state, and one program from a state and a batch to the next and the loss."""
    own_loss, update, moment_count = VERSIONS[type(workload)]

    def first_state() -> tuple:
        named = workload.state_dict().items()
        weights = {name: jnp.array(x.float().numpy(), str(x.dtype).removeprefix("torch.")) for name, x in named}
        return weights, [jax.tree.map(jnp.zeros_like, weights) for _ in range(moment_count)], jnp.ones((), jnp.float32)

    @functools.partial(jax.jit, donate_argnums=0)
    def program(state: tuple, *batch: Array) -> tuple[tuple, Array]:
        weights, moments, number = state
        loss, gradients = jax.value_and_grad(other_loss or own_loss)(weights, *batch)
        return (*update(workload, weights, moments, gradients, number), number + 1), loss

    return first_state, program


def arrays_for(workload: Workload, batch: Sequence[Tensor]) -> list[np.ndarray]:
    if isinstance(workload, LlamaTraining):
        return [np.pad(tensor.numpy(), ((0, 0), (0, LONGEST_TEXT - tensor.shape[1]))) for tensor in batch]
    return [tensor.numpy() for tensor in batch]


def stepper(workload: Workload, other_loss: Callable[..., Array] | None = None) -> Callable[..., Array]:
    """A function from a batch of host tensors to the loss."""
    first_state, program = program_for(workload, other_loss)
    state = first_state()

    def step(*batch: Tensor) -> Array:
        nonlocal state
        state, loss = program(state, *arrays_for(workload, batch))
        jax.block_until_ready(state)
        return loss

    return step
