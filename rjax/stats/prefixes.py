"""Cross-validation folds for token sequences, which keep rows with equal prefixes together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.inputs.arguments import Valid, as_array, checked_key, compute_dtype, require_all
from rjax.numerics.backend import nan_unless
from rjax.numerics.random import scrambled

FOLDS = 5


class Folds(NamedTuple):
    """Each row's fold and weight. The rows of one prefix share a weight of 1 / `prefixes`."""

    numbers: Array
    weights: Array
    prefixes: Array


def checked_sequences(tokens: Any) -> Array | np.ndarray:
    array = as_array("tokens", tokens)
    if array.ndim != 2 or not array.size or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            "tokens must be integers of shape (sequences, length), "
            f"not {array.dtype} of shape {array.shape}"
        )
    return array


def shared_positions(arrays: Mapping[str, Any], tokens: Array | np.ndarray) -> int:
    """Check the arrays' shapes, and return the fewest positions that any of them has."""
    sequences, length = tokens.shape
    counts = []
    for name, array in arrays.items():
        shape = np.shape(array)
        counts.append(shape[1] if len(shape) == 3 else 1)
        if not 1 <= len(shape) <= 3 or shape[0] != sequences or not 0 < counts[-1] <= length + 1:
            raise ValueError(
                f"{name} must have shape ({sequences}, at most {length + 1} positions, width), or "
                f"({sequences}, width) for the last position, not {shape}"
            )
    return min(counts)


def last_rows(name: str, data: Any, positions: int) -> Array:
    """The last positions of every sequence, as rows; all NaN if a traced value is bad."""
    array = as_array(name, data)
    place = name.replace("{", "{{").replace("}", "}}") + "{place}"
    valid = require_all(abs(array) < np.inf, array, place + " is {value}")
    if array.ndim == 3:
        array = array[:, -positions:]
    rows = jnp.asarray(array.reshape(len(array) * positions, -1), compute_dtype(array))
    return nan_unless(valid, rows)


def make_folds(tokens: Array | np.ndarray, positions: int, key: Any) -> tuple[Folds, Valid]:
    folds, owners = _folds(tokens.astype(np.uint32), positions, checked_key(key))
    message = f"tokens has {{value}} different sequences, and a probe needs at least {2 * FOLDS}"
    return folds, require_all(owners >= 2 * FOLDS, owners, message)


@jax.jit(static_argnums=1)
def _folds(tokens: Array, positions: int, key: Array) -> tuple[Folds, Array]:
    """Return the folds, and the number of sequences that are the first to have some prefix."""
    # A prefix's signature is the sum of three random words for each (position, token) in it.
    length = tokens.shape[1]
    codes = tokens * np.uint32(length) + np.arange(length, dtype=np.uint32)
    words = scrambled(codes.ravel(), 3, jnp.float32)
    words = (words * 2**23).astype(jnp.int32).reshape(*tokens.shape, 3)
    signatures = jnp.pad(words.cumsum(1), ((0, 0), (1, 0), (0, 0)))[:, -positions:].reshape(-1, 3)

    *ranked, order = lax.sort((*signatures.T, jnp.arange(len(signatures))), num_keys=3)
    is_new = jnp.diff(jnp.stack(ranked)).any(0)
    prefix = jnp.zeros_like(order).at[order].set(jnp.pad(is_new.cumsum(), (1, 0)))
    count, repeats = prefix.max() + 1, jnp.bincount(prefix, length=len(prefix))[prefix]

    # A prefix goes with the first sequence that has it, in a random order of the sequences. So
    # neither equal prefixes nor the rows that are one sequence's own are ever split.
    turns = jnp.repeat(jax.random.permutation(key, len(tokens)), positions)
    owner = jax.ops.segment_min(turns, prefix, len(prefix))[prefix]
    owners = jnp.zeros(len(tokens), int).at[owner].set(1).cumsum()
    return Folds(owners[owner] % FOLDS, 1 / repeats.astype(jnp.float32) / count, count), owners[-1]
