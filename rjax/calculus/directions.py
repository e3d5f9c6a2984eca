"""Modes as directions in H, and beside the principal components of H."""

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
    """Unit vectors in H, a column for each mode, and zeros above the rank.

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
    """[j, c] is the correlation of mode j with principal component c of H.

    `encoder_r2` and `decoder_r2` are the shares that all of them explain. Near 1, PCA alone finds
    the same features.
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
    """Each mode as a direction in H, measured on the rows `h`."""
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
    """The modes beside the top `k` principal components of `h`. None is the larger of the ranks."""
    scores, checked = any_scores(routing, weights, covariates, h=h)
    shares, covariates = checked.all_shares(), checked.covariates
    count = max(routing.R.shape) if k is None else require_count("k", k)
    rows = regress_out(numeric_rows(routing, checked), covariates, shares)
    return _pca_baseline(rows, scores, shares, count)


def numeric_rows(routing: Routing, rows: Rows) -> Array:
    """H as floats, measured from the fitted kernel's origin."""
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
