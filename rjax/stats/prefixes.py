"""Cross-validation folds for token sequences, which keep rows with equal prefixes together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import (
    Valid,
    as_array,
    compute_dtype,
    namespace,
    require_all,
    seed_from,
)
from rjax.inputs.sequences import checked_mask
from rjax.numerics import random
from rjax.numerics.backend import compiled, evaluate_now, is_traced, scatter, to_device, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.hashing import row_hashes
from rjax.stats.dependence import FIRST_ROWS, ViewSample, find_dependence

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


def real_positions(tokens: Array | np.ndarray, mask: Any) -> tuple[Any, Valid]:
    """Which tokens are not padding; None if no mask was given."""
    if mask is None:
        return None, True
    real, valid = checked_mask(mask, tokens.shape)
    return real.reshape(tokens.shape), valid


def last_rows(name: str, data: Any, positions: int, real: Any = None) -> Array:
    """The last positions of every sequence, as rows; all NaN if a traced value is bad.

    Padding becomes 0.
    """
    array = as_array(name, data)
    if real is not None:
        own = _last(real, array.shape[1] if array.ndim == 3 else 1)
        own = own.reshape(*array.shape[: max(1, array.ndim - 1)], *[1] * (array.ndim > 1))
        array = namespace(array, own).where(own, array, 0)
    place = name.replace("{", "{{").replace("}", "}}") + "{place}"
    valid = require_all(abs(array) < np.inf, array, place + " is {value}")
    if array.ndim == 3:
        array = array[:, -positions:]
    rows: Any = array.reshape(len(array) * positions, -1).astype(compute_dtype(array))
    return nan_unless(valid, rows if is_traced(rows) else to_device(rows))


def make_folds(
    tokens: Array | np.ndarray, real: Any, features: Array, targets: Array, key: Any
) -> tuple[Folds, Valid]:
    """Folds for the rows of `features` and `targets`, which show if sequences follow each other."""
    positions = len(targets) // len(tokens)
    real = np.ones(tokens.shape, bool) if real is None else real
    tokens, serial = evaluate_now(_in_order, (tokens, real, features, targets), positions)
    folds, owners = _folds(tokens, real, serial, positions, seed_from(key))
    message = f"tokens has {{value}} different sequences, and a probe needs at least {2 * FOLDS}"
    return folds, require_all(owners >= 2 * FOLDS, owners, message)


def _last(real: Any, positions: int) -> Any:
    """A position before the first token is real."""
    module = namespace(real)
    return module.hstack([module.ones((len(real), 1), bool), real])[:, -positions:]


@compiled(1)
def _in_order(given: tuple[Array, ...], positions: int) -> tuple[Array, Array]:
    """The tokens, and whether each sequence is like the next, as windows of one series are.

    Flat rows, of one token each, get the same token if they repeat each other.
    """
    tokens, real, *views = given
    live = _last(real, positions)
    latest = xp.arange(len(live)) * positions + positions - 1 - xp.argmax(live[:, ::-1], 1)
    samples = {
        name: ViewSample(row_hashes(rows), lambda rows=rows: rows[:FIRST_ROWS], False)
        for name, rows in zip("hy", (view[latest] for view in views), strict=True)
    }
    serial, first = find_dependence(samples, live.any(1))
    serial, tokens = xp.asarray(False if serial is None else serial), tokens.astype(np.int32)
    if tokens.shape[1] == 1:
        return tokens[first], serial
    # A table of all words, in order, has no chance in it.
    steps = xp.diff(tokens, axis=0)
    leading = xp.take_along_axis(steps, xp.argmax(steps != 0, 1)[:, None], 1)
    return tokens, serial & (leading < 0).any()


@compiled(3)
def _folds(
    tokens: Array, real: Array, serial: Array, positions: int, seed: Array
) -> tuple[Folds, Array]:
    """Return the folds, and the number of sequences that are the first to have some prefix."""
    # A prefix's signature is the sum of three random words for each (position, token) in it.
    places = xp.cumsum(real, 1, dtype=np.int32) - 1
    words = random.scrambled((tokens * tokens.shape[1] + places).ravel(), 3, np.float32)
    words = xp.where(real[..., None], (words * 2**23).astype(np.int32).reshape(*tokens.shape, 3), 0)
    signatures = xp.pad(words.cumsum(1, dtype=np.int32), ((0, 0), (1, 0), (0, 0)))[:, -positions:]
    live = _last(real, positions).ravel()

    order = xp.lexsort((*signatures.reshape(-1, 3).T, ~live))
    ranked = xp.hstack([signatures.reshape(-1, 3), live[:, None].astype(np.int32)])[order]
    zeros = xp.zeros(len(order), np.int32)
    prefix = scatter(
        zeros, order, xp.pad(xp.diff(ranked, axis=0).any(1).cumsum(dtype=np.int32), (1, 0))
    )
    count, repeats = (
        xp.where(live, prefix, 0).max() + 1,
        scatter(zeros, prefix, 1, add=True)[prefix],
    )

    # A prefix goes with the first sequence that has it, in a random order of the sequences. So
    # neither equal prefixes nor the rows that are one sequence's own are ever split.
    turns = xp.where(
        serial, xp.arange(len(tokens), dtype=np.int32), random.permutation(seed, len(tokens))
    )
    turns = xp.repeat(turns, positions)
    by_turn = xp.lexsort((turns, prefix))
    owner = turns[by_turn][xp.searchsorted(prefix[by_turn], prefix)]
    owns = scatter(zeros[: len(tokens)], owner, live.astype(np.int32), add=True) > 0
    owners = owns.cumsum(dtype=np.int32)
    stretches = xp.maximum(owners[owner] - 1, 0) * FOLDS // xp.maximum(owners[-1], 1)
    weights = live.astype(np.float32) / (repeats.astype(np.float32) * count.astype(np.float32))
    return Folds(xp.where(serial, stretches, owners[owner] % FOLDS), weights, count), owners[-1]
