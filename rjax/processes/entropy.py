"""The entropy of distributions with zeros in them."""

import jax.numpy as jnp
from jax import Array

from rjax.inputs.arguments import namespace
from rjax.numerics import linalg
from rjax.processes.operators import Values


def entropy(probabilities: Values) -> Values:
    """Return the entropy in nats along the last axis."""
    xp = namespace(probabilities)
    return 0 - (probabilities * xp.log(xp.where(probabilities == 0, 1, probabilities))).sum(-1)


def conditional_entropies(table: Array) -> Array:
    """The entropy of each axis of a table of probabilities, given the axes before it."""
    entropies, flat = [], table.ravel()
    for symbols in table.shape:
        rows = flat.reshape(-1, symbols)
        flat = rows.sum(1)
        entropies.append((flat * entropy(rows / linalg.nonzero(flat)[:, None])).sum())
    return jnp.stack(entropies[::-1])
