"""A multilayer perceptron."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_count
from rjax.models.layers import Activation, Hidden, TokenEmbedding


class MLP(nnx.Module):
    """Fully connected layers. For `capture`, they are `hidden.0`, `hidden.1`, … and `logits`.

    Args:
        inputs: The number of values in a row or, with `symbols`, of tokens.
        widths: The hidden layers.
        symbols: The size of the vocabulary. Each token then becomes a vector of `embedding`
            numbers, from one table, and the vectors are joined.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        widths: Sequence[int] = (128,),
        symbols: int | None = None,
        embedding: int = 32,
        bias: bool = True,
        activation: Activation = jax.nn.relu,
        rngs: nnx.Rngs,
    ) -> None:
        self.inputs = require_count("inputs", inputs)
        sizes = [inputs, *(require_count("widths", width) for width in widths)]
        if symbols is not None:
            sizes[0] *= require_count("embedding", embedding)
        self.embed = (
            None
            if symbols is None
            else TokenEmbedding(symbols, embedding, bos=False, std=embedding**-0.5, rngs=rngs)
        )
        self.hidden = nnx.List(
            Hidden(nnx.Linear(before, after, use_bias=bias, rngs=rngs), activation)
            for before, after in itertools.pairwise(sizes)
        )
        self.logits = nnx.Linear(
            sizes[-1], require_count("outputs", outputs), use_bias=bias, rngs=rngs
        )

    @property
    def hidden_layers(self) -> list[str]:
        return [f"hidden.{number}" for number in range(len(self.hidden))]

    def __call__(self, rows: ArrayLike) -> Float[Array, "... outputs"]:
        if (shape := jnp.asarray(rows).shape)[-1:] != (self.inputs,):
            raise ValueError(f"rows must end in an axis of {self.inputs}, not have shape {shape}")
        values = jnp.asarray(rows) if self.embed is None else self.embed(rows)
        values = jax.lax.collapse(values, len(shape) - 1)
        for layer in self.hidden:
            values = layer(values)
        return self.logits(values)
