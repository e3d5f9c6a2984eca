"""Random processes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import checked_key, require_count, require_scalar
from rjax.processes.checks import as_scalars
from rjax.processes.ehmm import EHMM
from rjax.processes.hmm import HMM


def random_hmm(key: Array, dimension: int, symbols: int, *, concentration: ArrayLike = 0.3) -> HMM:
    """Draw a random HMM, with a Dirichlet distribution over (symbol, next state) from each state.

    Args:
        key: A JAX random key.
        dimension: The number of states.
        symbols: The size of the vocabulary.
        concentration: Small gives a few likely moves, and large nearly independent symbols.

    Returns:
        A stationary `HMM`.

    Example:
        >>> import jax, rjax
        >>> hmm = rjax.processes.random_hmm(jax.random.key(0), 3, 2)
        >>> print(hmm.transitions.shape, hmm.transitions.sum((0, 2)).round(3))
        (2, 3, 3) [1. 1. 1.]
    """
    shape = (require_count("symbols", symbols), require_count("dimension", dimension), dimension)
    require_scalar("concentration", concentration)
    return HMM(_dirichlet_moves(checked_key(key), concentration, shape))


def random_ehmm(
    key: Array, dimension: int, symbols: int, *, memory: ArrayLike = 0.7, scale: ArrayLike = 1.5
) -> EHMM:
    """Draw a random EHMM whose vectors stay bounded at any length.

    Coordinate 0 is always 1. Each symbol rotates the others at random, shrinks them, and adds a
    random vector.

    Args:
        key: A JAX random key.
        dimension: The size of a predictive vector, at least 2.
        symbols: The size of the vocabulary.
        memory: The factor by which each symbol shrinks the vector, from 0 to 0.999.
        scale: About the standard deviation of the logits.

    Returns:
        An `EHMM`.

    Example:
        >>> import jax, numpy as np, rjax
        >>> ehmm = rjax.processes.random_ehmm(jax.random.key(0), 3, 2, memory=0.5)
        >>> print(np.linalg.svdvals(ehmm.matrices[0, 1:, 1:]).round(2))
        [0.5 0.5]
    """
    count, size = require_count("symbols", symbols), require_count("dimension", dimension, 2) - 1
    memory, scale = as_scalars({"memory": (0, 0.999), "scale": (0, np.inf)}, memory, scale)
    matrices, final = _contractions(checked_key(key), memory, scale, count, size)
    return EHMM(matrices, np.eye(size + 1)[0], final=final)


@jax.jit(static_argnums=2)
def _dirichlet_moves(key: Array, concentration: ArrayLike, shape: tuple[int, int, int]) -> Array:
    return jax.nn.softmax(jax.random.loggamma(key, concentration, shape), (0, 2))


@jax.jit(static_argnums=(3, 4))
def _contractions(
    key: Array, memory: Array, scale: Array, count: int, size: int
) -> tuple[Array, Array]:
    turn_key, shift_key, final_key = jax.random.split(key, 3)
    left, _, right = jnp.linalg.svd(jax.random.normal(turn_key, (count, size, size)))
    turns = memory * jnp.matmul(left, right, precision="highest")
    shifts = jnp.sqrt(1 - memory**2) * jax.random.normal(shift_key, (count, 1, size))
    matrices = jnp.pad(jnp.hstack([shifts, turns]), ((0, 0), (0, 0), (1, 0))).at[:, 0, 0].set(1)
    final = jax.random.normal(final_key, (size,))
    return matrices, jnp.pad(scale * final / jnp.linalg.norm(final), (1, 0))
