"""JAX: one layer of attention on packed rows, with one compilation, and resume.

python examples/with_jax.py STORE CHECKPOINT
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import lm_dataloader as lmdl

SEQ_LENGTH, WIDTH, LEARNING_RATE = 64, 32, 1.0

parser = argparse.ArgumentParser()
parser.add_argument("store", help="a store that `lm-dataloader encode` made")
parser.add_argument("checkpoint", type=Path, help="a folder to save in, and to resume from if it has a checkpoint")
parser.add_argument("--steps", type=int, default=20, help="stop when the run has taken this many steps")
args = parser.parse_args()

# On several hosts, call jax.distributed.initialize() here. The Loader then gives each process its own rows.
dataset = lmdl.LMDataset(args.store, SEQ_LENGTH, mode="fit")
loader = lmdl.Loader(dataset, batch_size=8 * jax.local_device_count(), format="segments")
by_row = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.sharding.PartitionSpec("data"))


def new_weights() -> dict:
    vocab_size, random = dataset.tokenizer.vocab_size, np.random.default_rng(0)
    shapes = {
        "tokens": (vocab_size, WIDTH),
        "positions": (SEQ_LENGTH, WIDTH),
        "attention": (3, WIDTH, WIDTH),
        "head": (WIDTH, vocab_size),
    }
    return {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def summed_loss(weights: dict, batch: dict) -> jax.Array:
    hidden = weights["tokens"][batch["inputs"]] + weights["positions"][batch["inputs_position"]]
    query, key, value = (hidden @ matrix for matrix in weights["attention"])
    segments = batch["inputs_segmentation"]
    visible = jnp.tril(segments[:, :, None] == segments[:, None, :])  # Earlier tokens of the same document.
    hidden += jax.nn.softmax(query @ key.mT / WIDTH**0.5, where=visible) @ value
    log_probabilities = jax.nn.log_softmax(hidden @ weights["head"])
    of_targets = jnp.take_along_axis(log_probabilities, batch["targets"][..., None], axis=-1)[..., 0]
    return -of_targets.sum(where=batch["targets_segmentation"] != 0)


@jax.jit
def train_step(weights: dict, batch: dict, num_targets: int) -> tuple[dict, jax.Array]:
    loss, gradients = jax.value_and_grad(lambda weights: summed_loss(weights, batch) / num_targets)(weights)
    return jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients), loss


weights, file = new_weights(), args.checkpoint / "state.npz"
if file.exists():
    with np.load(file) as saved:
        weights = {name: saved[name] for name in weights}
        loader.load_state_dict(json.loads(saved["loader"].item()))
weights = jax.device_put(weights, jax.NamedSharding(by_row.mesh, jax.sharding.PartitionSpec()))  # On every device.

while loader.step < args.steps:
    for batch in loader:
        batch = jax.tree.map(lambda rows: jax.make_array_from_process_local_data(by_row, rows), batch)
        weights, loss = train_step(weights, batch, loader.num_targets())
        print(f"step {loader.step}: loss {loss:.5f}")
        if loader.step == args.steps:
            break

if jax.process_index() == 0:  # The Loader's state is the same in every process.
    args.checkpoint.mkdir(parents=True, exist_ok=True)
    np.savez(file, loader=json.dumps(loader.state_dict()), **weights)
