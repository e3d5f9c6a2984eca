"""The frequencies in a network that adds modulo p.

Tables cover every pair, as (p, p, width) indexed [a, b], or as (p², width) with row a·p + b.
Entry ω − 1 of a result is for the frequency ω, from 1 to ⌊p/2⌋.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import as_array
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.numerics.words import all_words
from rjax.routing.fitted_rows import any_scores, checked_routing
from rjax.routing.results import Routing
from rjax.stats.blocks import mass_in_blocks
from rjax.stats.prefixes import last_rows
from rjax.stats.regression import linear_probe


@pytree
class CosineFit:
    """The fit logit(c | a, b) ≈ Σ A cos(2π ω (a + b − c) / p), where entry ω − 1 is for ω.

    Attributes:
        amplitudes: The A of each frequency.
        shares: The share of the logits' variance that each explains.
    """

    amplitudes: Float[Array, " frequencies"]
    shares: Float[Array, " frequencies"]

    __repr__ = showing("amplitudes", "shares")

    def key_frequencies(self, *, least_share: float = 0.01) -> np.ndarray:
        """List the frequencies that explain most of the logits. The fit cannot be traced.

        Args:
            least_share: The least share of the variance that a frequency must explain.

        Returns:
            The frequencies ω, strongest first.
        """
        shares = np.asarray(self.shares)
        if shares.ndim != 1:
            raise ValueError("this result is a batch of results; pick one with jax.tree.map")
        return 1 + np.argsort(-shares)[: np.count_nonzero(shares >= least_share)]


@pytree
class Polygons:
    """Held-out R² for the polygon (cos, sin)(2π ω (a + b) / p) of each ω, and for one-hot a + b.

    The simplex is all the polygons together, so N perfect ones give it 2N / (p − 1).
    `predictions` has the probed vertex of each pair, in the order a·p + b.
    """

    polygons: Float[Array, " frequencies"]
    simplex: Float[Array, ""]
    predictions: Float[Array, "pairs frequencies 2"]

    __repr__ = showing("polygons", "simplex")


def cosine_fit(logits: ArrayLike) -> CosineFit:
    """Fit the logits of modular addition by a cosine of a + b − c at each frequency.

    The fit is by least squares, after each pair's mean over the answers c is removed.

    Args:
        logits: (p, p, p) indexed [a, b, c], or (p², p) with row a·p + b.

    Returns:
        A `CosineFit`: the `amplitudes`, their `shares` of the variance, and `key_frequencies`.

    Example:
        >>> import rjax
        >>> logits = rjax.processes.srrmod(11, (2, 5), amplitudes=[1, 3]).word_logits(3)
        >>> print(rjax.stats.cosine_fit(logits).key_frequencies())
        [5 2]
    """
    rows, p = _table("logits", logits)
    if rows.shape[1] != p:
        raise ValueError(f"logits must have {p} answers for each pair, not {rows.shape[1]}")
    return _cosine_fit(rows)


def polygon_probe(
    activations: ArrayLike, *, ridge: ArrayLike | None = None, key: Array | None = None
) -> Polygons:
    """Probe a layer for a + b mod p, as the polygon of each frequency and as a one-hot vector.

    Args:
        activations: (p, p, width) indexed [a, b], or (p², width) with row a·p + b.
        ridge, key: As for `probe`.

    Returns:
        `Polygons`: held-out R² for the `polygons`, at entry ω − 1, and for the one-hot `simplex`.

    Example:
        >>> import numpy as np, rjax
        >>> angles = 2 * np.pi * 2 * np.add.outer(range(7), range(7)) / 7  # the frequency 2
        >>> found = rjax.stats.polygon_probe(np.stack([np.cos(angles), np.sin(angles)], 2))
        >>> print(np.asarray(found.polygons) > 0.99)
        [False  True False]
    """
    rows, p = _table("activations", activations)
    pairs = all_words(p, 2)
    vertices = _waves(p)[pairs.sum(1) % p]
    # Scaled alike, the waves are one-hot vectors in a rotated basis, which leaves R² as it is.
    scales = np.where(2 * np.arange(1, p // 2 + 1) == p, 0.5**0.5, 1)
    scaled = (vertices * scales[:, None]).reshape(p * p, -1).astype(rows.dtype)
    fit = linear_probe(rows, scaled, pairs, ridge=ridge, key=key)
    predictions = fit.predictions.reshape(vertices.shape) / scales[:, None].astype(rows.dtype)
    errors = ((predictions - vertices.astype(rows.dtype)) ** 2).sum(2).mean(0)
    return Polygons(1 - errors, fit.r2, predictions)


def frequency_blocks(
    routing: Routing, x: ArrayLike, y: ArrayLike
) -> Float[Array, "frequencies frequencies"]:
    """Split a routing of modular addition by the frequencies that it connects.

    The modes are projected on the waves of a, b, a + b and a − b.

    Args:
        routing: A result of `route` on all pairs, in the order a·p + b.
        x, y: The tables that were routed, as (p, p, width) or (p², width).

    Returns:
        A matrix whose entry [ω − 1, ν − 1] is the share of (σRτ)² that goes from frequency ω of X
        to ν of Y. Its trace is the share that keeps its frequency, and what its sum lacks of 1 lies
        in products of different frequencies.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.cos(2 * np.pi * 2 * np.add.outer(range(5), range(5)) / 5).reshape(25, 1)
        >>> r = rjax.route(x, x, x, k=1, kernel=rjax.Linear(), ridge=0)
        >>> np.asarray(rjax.stats.frequency_blocks(r, x, x)).round(2).tolist()  # all from 2 to 2
        [[0.0, 0.0], [0.0, 1.0]]
    """
    checked_routing(routing)
    (inputs, p), (outputs, other) = _flat("x", x), _flat("y", y)
    if other != p:
        raise ValueError(f"y has {other}² pairs, but x has {p}²")
    weights = routing.provenance.weights
    scores, checked = any_scores(routing, {"x": inputs, "y": outputs}, None, weights, None)
    shares = checked.all_shares()
    basis = _pair_waves(p).astype(shares.dtype)
    paths = routing.sigma[:, None] * routing.R * routing.tau
    return mass_in_blocks(scores, paths, basis, basis, shares).shares


@jax.jit
def _cosine_fit(rows: Array) -> CosineFit:
    p = rows.shape[1]
    centered = rows - rows.mean(1, keepdims=True)
    answers = (all_words(p, 2).sum(1)[:, None] - jnp.arange(p)) % p
    by_distance = jnp.take_along_axis(centered, answers, 1).mean(0)
    cosines = _waves(p)[..., 0].astype(rows.dtype)
    power = (cosines**2).mean(0)
    amplitudes = matmul(by_distance, cosines) / p / power
    return CosineFit(amplitudes, amplitudes**2 * power / linalg.nonzero((centered**2).mean()))


def _pair_waves(p: int) -> np.ndarray:
    """For each pair and frequency, the eight waves of a, b, a + b and a − b, of variance 1."""
    a, b = all_words(p, 2).T
    waves = np.concatenate([_waves(p)[term % p] for term in (a, b, a + b, a - b)], 2)
    if p % 2 == 0:
        waves[:, -1, 6] = 0  # at ω = p/2, a − b is a + b again
    deviations = waves.std(0)
    return waves / np.where(deviations > 0, deviations, 1)


def _table(name: str, data: Any) -> tuple[Array, int]:
    rows, p = _flat(name, data)
    return last_rows(name, rows, 1), p


def _flat(name: str, data: Any) -> tuple[Array | np.ndarray, int]:
    array = as_array(name, data)
    is_square = array.ndim == 2 or (array.ndim == 3 and array.shape[1] in (1, len(array)))
    pairs = math.prod(array.shape[:-1])
    if not is_square or math.isqrt(pairs) ** 2 != pairs or pairs < 4:
        raise ValueError(
            f"{name} must cover every pair, as (p, p, width) or (p², width), not {array.shape}"
        )
    return array.reshape(pairs, -1), math.isqrt(pairs)


def _waves(p: int) -> np.ndarray:
    """Return (cos, sin)(2π ω n / p) at [n, ω − 1], with exact zeros."""
    angles = 2 * np.pi * (np.outer(np.arange(p), np.arange(1, p // 2 + 1)) % p) / p
    return np.stack([np.cos(angles), np.sin(angles)], 2).round(15)
