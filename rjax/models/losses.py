"""Losses for `train`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def cross_entropy(logits: Array, labels: Array) -> Array:
    """−log softmax(logits)[label] for each row, in nats.

    It is computed from the wrong logits less the right one. The usual form rounds a loss below
    1e-7 to 0 in float32, and a network that is grokking spends most of its time there.
    """
    if jnp.shape(labels) != logits.shape[:-1]:
        raise ValueError(f"labels has shape {jnp.shape(labels)}, but logits has {logits.shape}")
    right = jnp.asarray(labels)[..., None] == jnp.arange(logits.shape[-1])
    wrong = jax.nn.logsumexp(jnp.where(right, -jnp.inf, logits), -1)
    loss = jax.nn.softplus(wrong - jnp.where(right, logits, 0).sum(-1))
    return jnp.where(right.any(-1), loss, jnp.nan)


def next_token_loss(model: Callable[[Array], Array], tokens: Array) -> Array:
    """The mean cross-entropy of each token given those before it; with BOS, of the first too."""
    logits = model(tokens[..., :-1])
    return cross_entropy(logits, tokens[..., -logits.shape[-2] :]).mean()
