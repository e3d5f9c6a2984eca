"""Modes as directions in H, and their correlations with the principal components of H."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_count
from rjax.inputs.rows import Rows
from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.wrappers import Wrapper
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing, static
from rjax.routing.covariates import regress_out
from rjax.routing.fitted_rows import CenteredScores, any_scores
from rjax.routing.results import Routing
from rjax.stats.correlation import correlation_matrix, correlations
from rjax.stats.principal import PCA, pca
from rjax.stats.regression import center


@pytree
class Directions:
    """The modes as unit vectors in H: a column for each, and zeros above the rank.

    Attributes:
        encoder, decoder: If `exact`, the mode is a multiple of h · direction, plus a constant.
            Otherwise the direction is Cov(H, mode).
        encoder_r2, decoder_r2: The share of each mode that h · direction explains.
        encoder_patterns, decoder_patterns: Cov(H, mode), not scaled: the way H moves with the
            mode, and so the way to steer it. In an uneven H it differs from the way to read it.
        exact: The kernel on H is linear.
    """

    encoder: Float[Array, "d k1"]
    decoder: Float[Array, "d k2"]
    encoder_r2: Float[Array, " k1"]
    decoder_r2: Float[Array, " k2"]
    encoder_patterns: Float[Array, "d k1"]
    decoder_patterns: Float[Array, "d k2"]
    exact: bool = static()

    __repr__ = showing("encoder_r2", "decoder_r2", "exact")


@pytree
class PCABaseline:
    """The correlations between the modes and the top principal components of H.

    Attributes:
        encoder, decoder: [j, c] is the correlation of mode j with component c.
        encoder_r2, decoder_r2: The share of each mode that the components explain together. Near
            1, PCA alone finds the same features.
        pca: The principal components.
    """

    encoder: Float[Array, "k1 components"]
    decoder: Float[Array, "k2 components"]
    encoder_r2: Float[Array, " k1"]
    decoder_r2: Float[Array, " k2"]
    pca: PCA

    __repr__ = showing("encoder_r2", "decoder_r2")


def directions(
    routing: Routing, h: ArrayLike, *, weights: ArrayLike | None = None, covariates: Any = None
) -> Directions:
    """Express each mode as a direction in H.

    The direction is exact for a linear kernel on H. For any other it is that of Cov(H, mode).

    Args:
        routing: A result of `route`, whose kernel on H is not for labels.
        h: Any rows of H, on which to measure the covariances.
        weights, covariates: Those of these rows. The fitted rows keep their own by default.

    Returns:
        A `Directions`: a unit vector for each mode, the share of the mode that it explains, and
        the pattern along which to steer the mode.

    Example:
        Y reads only the second column of H.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> print(np.abs(rjax.calculus.directions(r, h).decoder[:, 0]).round(1))
        [0. 1.]
    """
    scores, checked = any_scores(routing, weights, covariates, h=h)
    shares, covariates = checked.all_shares(), checked.covariates
    return _directions(routing, numeric_rows(routing, checked), scores, shares, covariates)


def pca_baseline(
    routing: Routing,
    h: ArrayLike,
    *,
    k: int | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> PCABaseline:
    """Measure how much of each mode the top principal components of H explain.

    Args:
        routing: A result of `route`, whose kernel on H is not for labels.
        h: Any rows of H.
        k: The number of components. None is the larger of the routing's two numbers of modes.
        weights, covariates: Those of these rows. The fitted rows keep their own by default.

    Returns:
        A `PCABaseline`: each mode's correlation with each component, and the share explained.

    Example:
        The top component is the louder column of H, and misses the one that Y reads.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> print(f"{rjax.calculus.pca_baseline(r, h, k=1).decoder_r2[0]:.1f}")
        0.0
    """
    scores, checked = any_scores(routing, weights, covariates, h=h)
    shares, covariates = checked.all_shares(), checked.covariates
    count = max(routing.R.shape) if k is None else require_count("k", k)
    rows = regress_out(numeric_rows(routing, checked), covariates, shares)
    return _pca_baseline(rows, scores, shares, count)


def numeric_rows(routing: Routing, rows: Rows) -> Array:
    """Return H as floats, measured from the fitted kernel's origin, or raise if it holds labels."""
    if routing.kernels["h"].compares_labels:
        raise ValueError("routing has a kernel for labels on h, which have no directions")
    return rows.views["h"].astype(routing.R.dtype)


def _is_linear(kernel: BaseKernel) -> bool:
    return _is_linear(kernel.kernel) if isinstance(kernel, Wrapper) else isinstance(kernel, Linear)


@jax.jit
def _directions(
    routing: Routing, rows: Array, scores: CenteredScores, shares: Array, covariates: Array | None
) -> Directions:
    exact = _is_linear(routing.kernels["h"])
    centered = regress_out(center(rows, shares), covariates, shares)

    def describe(name: str) -> tuple[Array, Array, Array]:
        modes = getattr(scores, name)
        vectors = patterns = matmul(centered.T * shares, modes)
        if exact:
            vectors = jax.jacrev(lambda row: routing.readouts[name](row[None])[0])(rows[0]).T
        vectors = vectors * linalg.safe_reciprocal(linalg.safe_sqrt(jnp.sum(vectors**2, 0)))
        return vectors, correlations(matmul(centered, vectors), modes, shares)[0] ** 2, patterns

    pairs = zip(describe("w"), describe("w_tilde"), strict=True)
    return Directions(*(part for pair in pairs for part in pair), exact=exact)


@jax.jit(static_argnums=3)
def _pca_baseline(rows: Array, scores: CenteredScores, shares: Array, count: int) -> PCABaseline:
    found = pca(rows, k=count, weights=shares)
    components = found.scores(rows)
    encoder, decoder = (
        correlation_matrix(m, components, shares) for m in (scores.w, scores.w_tilde)
    )
    return PCABaseline(encoder, decoder, jnp.sum(encoder**2, 1), jnp.sum(decoder**2, 1), found)
