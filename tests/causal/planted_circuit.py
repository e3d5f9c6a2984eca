"""A Flax transformer whose weights are set by hand, so that its circuit is known."""

import jax
import numpy as np
from flax import nnx

import rjax

COUNT, HEAD = 1000, "blocks.{}.attention.heads.{}"
A_PATH = [
    ("input", f"{HEAD.format(0, 1)}.v"),
    (HEAD.format(0, 1), "blocks.1.mlp"),
    ("blocks.1.mlp", "output"),
]
B_PATH = [("input", f"{HEAD.format(1, 0)}.v"), (HEAD.format(1, 0), "output")]


def model():
    """The first token is a sign, a, and the second one of five numbers, of which b² is held.

    Head 0.1 and then MLP 1 take a to the logit, and head 1.0 takes b². All else is faint noise.
    """
    model = rjax.models.Transformer(
        8, 3, heads=2, width=8, layer_norm=False, bos=False, rngs=nnx.Rngs(0)
    )
    nnx.update(model, jax.tree.map(lambda weights: 0.002 * weights, nnx.state(model)))
    table = np.zeros((8, 8), np.float32)
    table[:2, 0], table[2:7, 1] = [-1, 1], (np.arange(5) - 2) ** 2 / 2
    model.embed.table[...] += table
    first, second = model.blocks
    for layer, row, column, weight in [
        (first.attention.value, 0, 4, 3),
        (first.attention.out, 4, 2, 1),
        (second.mlp.hidden.linear, 2, 0, 2),
        (second.mlp.out, 0, 3, 1),
        (second.attention.value, 1, 0, 3),
        (second.attention.out, 0, 3, 1),
        (model.logits, 3, 0, 1),
    ]:
        layer.kernel[...] = layer.kernel[...].at[row, column].set(weight)
    return model


def sample(seed, count=COUNT):
    rng = np.random.default_rng(seed)
    a, b, label = (
        rng.integers(2, size=count),
        rng.integers(5, size=count),
        rng.integers(3, size=count),
    )
    return np.stack([a, 2 + b, 0 * a + 7], 1), {
        "a": a,
        "b": b - 2.0,
        "square": (b - 2.0) ** 2,
        "random": label,
    }


def y(logits):
    return logits[:, -1, 0]
