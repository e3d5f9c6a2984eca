"""A recurrent network of gated units."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_count
from rjax.models.layers import Tap, TokenEmbedding


class GRU(nnx.Module):
    """A stack of gated recurrent layers that gives next-token logits.

    For `capture`, `hidden.0`, `hidden.1`, … are the states as the next layer reads them, and the
    output is `logits`. `hidden.0.state` is the state inside the recurrence, with positions on the
    first axis: patching `hidden.0.state[t]` changes every later position too.

    Args:
        symbols: The size of the vocabulary, BOS aside.
        depth: The number of layers.
        width: The size of the embedding and of each state.
        bos: Whether the model puts its own token in front, so n tokens give n + 1 positions.
        rngs: Draws the initial weights.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model = rjax.models.GRU(2, width=4, rngs=nnx.Rngs(0))
        >>> model([0, 1, 1]).shape, model.hidden_layers
        ((4, 2), ['hidden.0'])
    """

    def __init__(
        self, symbols: int, *, depth: int = 1, width: int = 32, bos: bool = True, rngs: nnx.Rngs
    ) -> None:
        require_count("width", width)
        self.embed = TokenEmbedding(symbols, width, bos=bos, std=1, rngs=rngs)
        self.hidden = nnx.List(_Layer(width, rngs) for _ in range(require_count("depth", depth)))
        self.logits = nnx.Linear(width, symbols, rngs=rngs)

    @property
    def hidden_layers(self) -> list[str]:
        """The names of the states for `capture`, in order."""
        return [f"hidden.{number}" for number in range(len(self.hidden))]

    def __call__(self, tokens: ArrayLike) -> Float[Array, "... positions symbols"]:
        """Compute next-token logits.

        Args:
            tokens: (..., length).

        Returns:
            Logits at each position, with one more position in front if `bos`.
        """
        states = self.embed(tokens)
        for layer in self.hidden:
            states = layer(states)
        return self.logits(states)


class _Layer(nnx.Module):
    """The equations of `nnx.GRUCell`, with the inputs of all steps multiplied at once."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.from_input = nnx.Linear(width, 3 * width, rngs=rngs)
        self.from_state = nnx.Param(width**-0.5 * rngs.params.normal((width, 3 * width)))
        self.state = Tap()

    def __call__(self, inputs: Array) -> Array:
        weights = self.from_state[...]

        def step(state: Array, driven: Array) -> tuple[Array, Array]:
            reset, keep, fresh = jnp.split(driven, 3, -1)
            own_reset, own_keep, own_fresh = jnp.split(state @ weights, 3, -1)
            fresh = jnp.tanh(fresh + jax.nn.sigmoid(reset + own_reset) * own_fresh)
            state = self.state(fresh + jax.nn.sigmoid(keep + own_keep) * (state - fresh))
            return state, state

        driven = jnp.moveaxis(self.from_input(inputs), -2, 0)
        first = jnp.zeros((*driven.shape[1:-1], len(weights)), driven.dtype)
        return jnp.moveaxis(lax.scan(step, first, driven)[1], 0, -2)
