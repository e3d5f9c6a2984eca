"""Layers that the networks share."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import checked_symbols, require_count

Activation = Callable[[Array], Array]


class Tap(nnx.Module):
    """An identity layer, which gives the value that it passes a name for `capture` and `patch`.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model = nnx.Sequential(abs, rjax.models.Tap(), lambda value: value + 1)
        >>> rjax.models.capture(model, -2.0, layers=["layers.1", "output"])
        {'layers.1': 2.0, 'output': 3.0}
    """

    def __call__(self, value: Array) -> Array:
        """Pass a value through.

        Args:
            value: The activation to name.

        Returns:
            `value`, unchanged.
        """
        return value


class TokenEmbedding(nnx.Module):
    """A vector for each token, after one for the beginning of the sequence if `bos`."""

    def __init__(self, symbols: int, width: int, *, bos: bool, std: float, rngs: nnx.Rngs) -> None:
        self.symbols, self.bos = require_count("symbols", symbols), bos
        self.table = nnx.Param(std * rngs.params.normal((symbols + bos, width)))

    def __call__(self, tokens: ArrayLike) -> Array:
        checked = jnp.asarray(checked_symbols(tokens, self.symbols)[0])
        if checked.ndim == 0:
            raise ValueError("tokens must have an axis of positions")
        known = (checked >= 0) & (checked < self.symbols)
        vectors = jnp.where(known[..., None], self.table[...][checked], jnp.nan)
        if not self.bos:
            return vectors
        first = jnp.broadcast_to(self.table[-1], (*checked.shape[:-1], 1, vectors.shape[-1]))
        return jnp.concatenate([first, vectors], -2)


class Hidden(nnx.Module):
    """A linear map and its nonlinearity: the output is the hidden units."""

    def __init__(self, linear: nnx.Linear, activation: Activation) -> None:
        self.linear, self.activation = linear, activation

    def __call__(self, inputs: Array) -> Array:
        return self.activation(self.linear(inputs))
