"""Modes as directions in H, and their correlations with the principal components of H."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_count
from rjax.inputs.rows import Rows
from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.wrappers import Wrapper
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing, static
from rjax.routing.covariates import regress_out
from rjax.routing.fitted_rows import CenteredScores, any_scores, checked_fit, checked_routing
from rjax.routing.readout import Readout
from rjax.routing.results import CCA, Routing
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
class PairDirections:
    """The modes of a `cca` in the columns of each view, as `Directions` has those of H.

    Attributes:
        a, b: Unit vectors, a column for each mode: the canonical weights, if `exact`.
        a_r2, b_r2: The share of each mode that its direction explains.
        a_loadings, b_loadings: The correlation of each column of the view with each mode.
        exact: Both kernels are linear.
    """

    a: Float[Array, "da k"]
    b: Float[Array, "db k"]
    a_r2: Float[Array, " k"]
    b_r2: Float[Array, " k"]
    a_loadings: Float[Array, "da k"]
    b_loadings: Float[Array, "db k"]
    exact: bool = static()

    __repr__ = showing("a", "b", "a_loadings", "b_loadings", "exact")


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


@eager
def directions(
    routing: Routing | CCA,
    h: ArrayLike,
    b: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> Any:
    """Express each mode as a direction in H; or for a `cca`, in each of its views.

    The direction is exact for a linear kernel on H. For any other it is that of Cov(H, mode).

    Args:
        routing: A result of `route` or of `cca`, whose kernels on these views are not for labels.
        h, b: Any rows of H, on which to measure the covariances; for a `cca`, of its two views.
        mask, weights, covariates: Those of these rows. The fitted rows keep their own by default.

    Returns:
        A `Directions`: a unit vector for each mode, the share of the mode that it explains, and
        the pattern along which to steer the mode. For a `cca`, `PairDirections`, with loadings.

    Example:
        Y is the second column of H.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> print(np.abs(rjax.calculus.directions(r, h).decoder[:, 0]).round(1))
        [0. 1.]
    """
    if isinstance(checked_fit(routing), CCA) == (b is None):
        raise ValueError("a result of route goes with h alone, and one of cca with its two views")
    views = {"h": h} if b is None else {"a": h, "b": b}
    scores, checked = any_scores(routing, views, mask, weights, covariates)
    sides = [("w", "h", scores.w), ("w_tilde", "h", scores.w_tilde)]
    sides = sides if b is None else [("a", "a", scores.u), ("b", "b", scores.w)]
    found = []
    for readout, view, modes in sides:
        exact = routing.readouts[readout] if _is_linear(routing.kernels[view]) else None
        rows = numeric_rows(routing, checked, view)
        found.append(_describe(exact, rows, modes, checked.all_shares(), checked.covariates))
    vectors, r2, patterns, loadings = zip(*found, strict=True)
    exact = all(_is_linear(routing.kernels[view]) for view in views)
    if b is None:
        return Directions(*vectors, *r2, *patterns, exact=exact)
    return PairDirections(*vectors, *r2, *loadings, exact=exact)


@eager
def pca_baseline(
    routing: Routing,
    h: ArrayLike,
    *,
    k: int | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> PCABaseline:
    """Measure how much of each mode the top principal components of H explain.

    Args:
        routing: A result of `route`, whose kernel on H is not for labels.
        h: Any rows of H.
        k: The number of components. None is the larger of the routing's two numbers of modes.
        mask, weights, covariates: Those of these rows. The fitted rows keep their own by default.

    Returns:
        A `PCABaseline`: each mode's correlation with each component, and the share explained.

    Example:
        The top component is the widest column of H, and misses the one that Y shares.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> print(f"{rjax.calculus.pca_baseline(r, h, k=1).decoder_r2[0]:.1f}")
        0.0
    """
    scores, checked = any_scores(checked_routing(routing), {"h": h}, mask, weights, covariates)
    shares, covariates = checked.all_shares(), checked.covariates
    count = max(routing.R.shape) if k is None else require_count("k", k)
    rows = regress_out(numeric_rows(routing, checked), covariates, shares)
    return _pca_baseline(rows, scores, shares, count)


def numeric_rows(fit: Routing | CCA, rows: Rows, view: str = "h") -> Array:
    """Return a view as floats, less the fitted kernel's origin, or raise if it holds labels."""
    if fit.kernels[view].compares_labels:
        raise ValueError(f"routing has a kernel for labels on {view}, which have no directions")
    return rows.views[view].astype(rows.dtype)


def _is_linear(kernel: BaseKernel) -> bool:
    return _is_linear(kernel.kernel) if isinstance(kernel, Wrapper) else isinstance(kernel, Linear)


@compiled()
def _describe(
    linear: Readout | None, rows: Array, modes: Array, shares: Array, covariates: Array | None
) -> tuple[Array, ...]:
    """The unit directions, the share of each mode that they explain, the patterns and loadings."""
    centered = regress_out(center(rows, shares), covariates, shares)
    vectors = patterns = matmul(centered.T * shares, modes)
    if linear is not None:
        # A step of one deviation in each column, so that none is lost in the rounding of a score.
        steps = linalg.nonzero(stop_gradient(linalg.safe_sqrt(matmul(shares, centered**2))))
        middle = stop_gradient(matmul(shares, rows))
        moved = middle + xp.diag(steps)
        vectors = (linear(moved) - linear(middle[None])) / linalg.nonzero(xp.diag(moved) - middle)[
            :, None
        ]
    vectors = vectors * linalg.safe_reciprocal(linalg.safe_sqrt(xp.sum(vectors**2, 0)))
    r2 = correlations(matmul(centered, vectors), modes, shares)[0] ** 2
    return vectors, r2, patterns, correlation_matrix(centered, modes, shares)


@compiled(3)
def _pca_baseline(rows: Array, scores: CenteredScores, shares: Array, count: int) -> PCABaseline:
    found = pca(rows, k=count, weights=shares)
    components = found.scores(rows)
    encoder, decoder = (
        correlation_matrix(m, components, shares) for m in (scores.w, scores.w_tilde)
    )
    return PCABaseline(encoder, decoder, xp.sum(encoder**2, 1), xp.sum(decoder**2, 1), found)
