"""Losses for `train`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def cross_entropy(logits: Array, labels: Array) -> Array:
    """Compute the cross-entropy of each row of logits with its label.

    It is computed from the wrong logits less the right one. The usual form rounds a loss below
    1e-7 to 0 in float32, and a network that is grokking spends most of its time there.

    Args:
        logits: (..., classes).
        labels: Integers, with the shape of `logits` less its last axis.

    Returns:
        −log softmax(logits)[label] for each row, in nats; NaN for a label out of range.

    Example:
        >>> import jax, numpy as np, rjax
        >>> logits, labels = np.array([[0.0, 0.0], [30.0, 0.0]]), np.array([0, 0])
        >>> losses = jax.jit(rjax.models.cross_entropy)(logits, labels)
        >>> print(*(f"{loss:.3g}" for loss in losses.tolist()))
        0.693 9.36e-14
    """
    if jnp.shape(labels) != logits.shape[:-1]:
        raise ValueError(f"labels has shape {jnp.shape(labels)}, but logits has {logits.shape}")
    right = jnp.asarray(labels)[..., None] == jnp.arange(logits.shape[-1])
    wrong = jax.nn.logsumexp(jnp.where(right, -jnp.inf, logits), -1)
    loss = jax.nn.softplus(wrong - jnp.where(right, logits, 0).sum(-1))
    return jnp.where(right.any(-1), loss, jnp.nan)


def next_token_loss(model: Callable[[Array], Array], tokens: Array) -> Array:
    """Compute a model's mean cross-entropy on each token given those before it.

    Args:
        model: From tokens to next-token logits. If it adds a BOS, the first token is scored too.
        tokens: (..., length). The model reads all but the last.

    Returns:
        The mean over sequences and positions, in nats.

    Example:
        >>> import jax, numpy as np, rjax
        >>> uniform = lambda tokens: np.zeros((*tokens.shape, 2))
        >>> loss = jax.jit(lambda tokens: rjax.models.next_token_loss(uniform, tokens))
        >>> print(f"{loss(np.array([0, 1, 1])):.3f}")  # log 2
        0.693
    """
    logits = model(tokens[..., :-1])
    return cross_entropy(logits, tokens[..., -logits.shape[-2] :]).mean()
