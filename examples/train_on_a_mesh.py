"""Trains a Hugging Face Llama with Optax, data- and tensor-parallel, and checks each loss against PyTorch's.

    JAX_NUM_CPU_DEVICES=4 python examples/train_on_a_mesh.py

Across processes, start each with its own rank:

    JAX_NUM_CPU_DEVICES=2 python examples/train_on_a_mesh.py --coordinator 127.0.0.1:8476 --processes 2 --rank 0
"""

import argparse
import copy

import jax
import numpy as np
import optax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from transformers import LlamaConfig, LlamaForCausalLM

import torch_limber

VOCABULARY, BATCH, LENGTH, RATE = 64, 8, 12, 0.01


def split_of(name: str) -> PartitionSpec:
    """Each block's first product is split by its outputs and its last by its inputs, so that one sum joins them."""
    if any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")):
        return PartitionSpec("model", None)
    return PartitionSpec(None, "model") if "o_proj" in name or "down_proj" in name else PartitionSpec()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--coordinator", help="the host and the port of rank 0")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.coordinator:
        address = options.coordinator
        jax.distributed.initialize(address, options.processes, options.rank, coordinator_bind_address=address)
    if jax.device_count() % 2:
        parser.error("the mesh needs an even number of devices: on a CPU, set JAX_NUM_CPU_DEVICES=4")
    mesh = Mesh(np.reshape(jax.devices(), (-1, 2)), ("data", "model"))

    def placed(tensor: torch.Tensor, split: PartitionSpec) -> jax.Array:
        whole = tensor.detach().numpy()
        return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, split), lambda part: whole[part].copy())

    torch.manual_seed(0)  # every process makes the same weights and batches, and keeps its own part
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": options.layers}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    model = copy.deepcopy(reference).to("limber")

    @torch_limber.to_jax
    def loss_of(weights: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
        return torch.func.functional_call(model, weights, (tokens,), {"labels": tokens.long()}).loss

    optimizer = optax.adamw(RATE, weight_decay=0.01)
    weights = {name: placed(weight, split_of(name)) for name, weight in reference.named_parameters()}
    state, shardings = optimizer.init(weights), {name: weight.sharding for name, weight in weights.items()}

    @jax.jit(donate_argnums=(0, 1))
    def step(weights: optax.Params, state: optax.OptState, tokens: jax.Array) -> tuple:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
        updates, state = optimizer.update(gradients, state, weights)
        return jax.lax.with_sharding_constraint(optax.apply_updates(weights, updates), shardings), state, loss

    reference_optimizer = torch.optim.AdamW(reference.parameters(), RATE, weight_decay=0.01)
    for number in range(options.steps):
        tokens = (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH)) % VOCABULARY
        weights, state, loss = step(weights, state, placed(tokens, PartitionSpec("data")))
        expected = reference(tokens, labels=tokens).loss
        expected.backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()
        print(f"step {number}: mesh {float(loss):.5f}  PyTorch {expected.item():.5f}")
    weight = weights["model.layers.0.mlp.up_proj.weight"]
    print(f"each of {mesh.size} devices holds {weight.addressable_shards[0].data.shape} of a weight of {weight.shape}")


if __name__ == "__main__":
    main()
