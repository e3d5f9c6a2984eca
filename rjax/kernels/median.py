"""The median of the non-zero distances between rows."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels import distances, subsample
from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.control import first_order_only

_MEDIAN_ROWS = 1024


def median_distance(sample: Sample) -> Array:
    """The median Euclidean distance of a centred sample, or 1 if all its rows are equal."""
    index, weights = subsample.by_radius(sample, _MEDIAN_ROWS)
    middle = _middle_squares(sample.take(index), _pair_weights(index, weights))
    return linalg.nonzero(linalg.safe_sqrt(middle).mean())


def median_mismatches(sample: Sample) -> Array:
    """The median Hamming distance, or 1 if all rows are equal."""
    index, weights = subsample.by_radius(sample, _MEDIAN_ROWS)
    rows = sample.take(index)
    counts = distances.mismatches(rows, rows).astype(sample.dtype)
    return linalg.nonzero(_middle_values(counts, _pair_weights(index, weights)).mean())


def _pair_weights(index: Array, weights: Array) -> Array:
    # In units of the lightest row, equal weights are whole numbers and their sums are exact.
    lightest = jnp.min(jnp.where(weights > 0, weights, jnp.inf))
    weights = weights / jnp.maximum(lightest, weights.max() / 4096)
    return jnp.where(index[:, None] != index, weights[:, None] * weights, 0)


@jax.custom_jvp
def _middle_squares(rows: Array, weights: Array) -> Array:
    return _search(rows, weights)[0]


@_middle_squares.defjvp
def _middle_squares_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    rows, weights = first_order_only(primals)
    middle, squared = _search(rows, weights)
    at_middle = (squared.ravel() == middle[:, None]) & (weights.ravel() > 0)
    first, second = jnp.divmod(jnp.argmax(at_middle, 1), len(rows))
    moved = tangents[0][first] - tangents[0][second]
    return middle, 2 * jnp.sum((rows[first] - rows[second]) * moved, 1)


def _search(rows: Array, weights: Array) -> tuple[Array, Array]:
    """The lower and upper median of the squared distances, and the matrix of those."""
    largest = distances.squared_norms(rows).max()

    def look(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, carefully, _ = state
        squared = distances.squared_distances(rows, rows, jnp.where(carefully, 0, jnp.inf))
        middle = _middle_values(squared, weights)
        # Tight clusters far from the mean: look once more, with distances by differences.
        blurred = largest > distances.FAR * middle[0]
        return middle, squared, blurred, blurred & ~carefully

    start = (jnp.zeros(2, rows.dtype), jnp.zeros_like(weights), jnp.array(False), jnp.array(True))
    middle, squared, *_ = lax.while_loop(lambda state: state[3], look, start)
    return middle, squared


def _middle_values(values: Array, weights: Array) -> Array:
    """The lower and upper weighted median of non-negative values; zeros if nothing has weight.

    Such floats are ordered like their bits, and bisecting on those is far quicker than a sort.
    """
    width = 8 * values.dtype.itemsize
    integer = jnp.dtype(f"int{width}")
    half, slack = weights.sum() / 2, 16 * linalg.epsilon(values.dtype)

    def as_float(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, values.dtype)

    def set_bit(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, mass_through = state
        trial = found | (jnp.ones((), integer) << (width - 2 - step).astype(integer))
        mass = jnp.sum(jnp.where(values < as_float(trial), weights, 0))
        short = mass < half * (1 - slack)
        return jnp.where(short, trial, found), jnp.where(short, mass_through, mass)

    found, mass_through = lax.fori_loop(0, width - 1, set_bit, (jnp.zeros((), integer), 2 * half))
    lower = as_float(found)
    above = jnp.min(jnp.where((values > lower) & (weights > 0), values, jnp.inf))
    return jnp.stack([lower, jnp.where(mass_through >= half * (1 + slack), lower, above)])
