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
    """A multilayer perceptron. For `capture`, its layers are `hidden.0`, … and `logits`.

    Args:
        inputs: The number of values in a row or, with `symbols`, of tokens.
        outputs: The number of logits.
        widths: The size of each hidden layer.
        symbols: The size of the vocabulary. Each token then becomes a vector, from one table, and
            the vectors are joined. None takes rows of numbers.
        embedding: The size of a token's vector.
        bias: Whether the linear maps have biases.
        activation: The nonlinearity of the hidden layers.
        rngs: Draws the initial weights.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 2, widths=[6], rngs=nnx.Rngs(0))
        >>> model(np.ones(3)).shape, model.hidden_layers
        ((2,), ['hidden.0'])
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
        """The names of the hidden layers for `capture`, in order."""
        return [f"hidden.{number}" for number in range(len(self.hidden))]

    def __call__(self, rows: ArrayLike) -> Float[Array, "... outputs"]:
        """Compute the logits of each row.

        Args:
            rows: (..., inputs), of numbers or, with `symbols`, of tokens.

        Returns:
            The outputs of the last linear map.
        """
        if (shape := jnp.asarray(rows).shape)[-1:] != (self.inputs,):
            raise ValueError(f"rows must end in an axis of {self.inputs}, not have shape {shape}")
        values = jnp.asarray(rows) if self.embed is None else self.embed(rows)
        values = jax.lax.collapse(values, len(shape) - 1)
        for layer in self.hidden:
            values = layer(values)
        return self.logits(values)
