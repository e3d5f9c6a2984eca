"""What a mode means: its extreme rows, and its place among features that the user names."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.calculus.attribution import attribution
from rjax.calculus.directions import numeric_rows
from rjax.inputs.arguments import require_count
from rjax.inputs.rows import NUMBERS, SHIFTABLE, checked_view
from rjax.numerics import linalg
from rjax.numerics.backend import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.covariates import covariate_basis, unexplained
from rjax.routing.fitted_rows import CenteredScores, any_scores
from rjax.routing.results import Routing, Scores
from rjax.stats.blocks import BlockMass, mass_in_blocks
from rjax.stats.regression import standardize


@pytree
class TopRows:
    """Positions of rows, (count, k) for each of `u`, `w`, `w_tilde` and `v`, most extreme first.

    They are −1 for a mode that is constant on these rows, or NaN.
    """

    highest: Scores
    lowest: Scores


@pytree
class FeatureProfiles:
    """Where each feature of H lies among the modes. A feature that never varies gets zeros.

    Attributes:
        encoder, decoder: The covariance of the z-scored feature with each wⱼ and each w̃ₖ. The
            squares of a row sum to at most 1.
        from_input, to_output: The norms of those rows once weighted by σ and by τ: how strongly X
            writes the feature, and how strongly Y reads it, through the kept modes.
    """

    encoder: Float[Array, "features k1"]
    decoder: Float[Array, "features k2"]
    from_input: Float[Array, " features"]
    to_output: Float[Array, " features"]

    __repr__ = showing("from_input", "to_output")


def top_rows(
    routing: Routing,
    *,
    x: ArrayLike | None = None,
    h: ArrayLike | None = None,
    y: ArrayLike | None = None,
    count: int = 10,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> TopRows:
    """The rows of any of the views on which each mode is highest and lowest, but for weight 0."""
    views = {name: view for name, view in {"x": x, "h": h, "y": y}.items() if view is not None}
    if not views:
        raise ValueError("give at least one of x, h and y")
    scores, checked = any_scores(routing, weights, covariates, **views)
    shares = checked.all_shares()
    if require_count("count", count) > len(shares):
        raise ValueError(f"count is {count}, but there are {len(shares)} rows")
    return _top_rows(scores, shares, count)


def feature_profiles(
    routing: Routing,
    h: ArrayLike,
    *,
    activations: ArrayLike | None = None,
    directions: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> FeatureProfiles:
    """The routing profile of features of H, such as a sparse autoencoder's, under any kernel.

    Give either their `activations` on the rows `h`, (N, features), or `directions`,
    (d, features), which stand for the activations `h @ directions`.
    """
    if (activations is None) == (directions is None):
        raise ValueError("give either activations or directions")
    scores, checked = any_scores(routing, weights, covariates, h=h)
    shares, covariates = checked.all_shares(), checked.covariates
    if activations is not None:
        features = _columns("activations", activations, len(shares), shares.dtype)
    else:
        rows = numeric_rows(routing, checked)
        features = matmul(
            rows, _columns("directions", directions, rows.shape[1], rows.dtype, shift=False)
        )
    return _profiles(features, scores, routing.sigma, routing.tau, covariates, shares)


def block_mass(
    routing: Routing,
    x: ArrayLike,
    y: ArrayLike,
    inputs: Sequence[ArrayLike],
    outputs: Sequence[ArrayLike],
    *,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> BlockMass:
    """How σRτ divides between blocks of your own basis, such as the frequencies of a Fourier one.

    Each of `inputs` and `outputs` is a block of functions evaluated on the rows, (N, m) or (N,).
    Only a block's span matters. Modes are projected, not labelled, so ties and mixing do no harm.
    """
    scores, checked = any_scores(routing, weights, covariates, x=x, y=y)
    shares, covariates = checked.all_shares(), checked.covariates
    bases = [
        _basis(*given, covariates, shares) for given in (("inputs", inputs), ("outputs", outputs))
    ]
    return mass_in_blocks(scores, attribution(routing).paths, *bases, shares)


def _columns(
    name: str, data: ArrayLike | None, rows: int, dtype: np.dtype, *, shift: bool = True
) -> Array:
    """With `shift`, an offset that would swamp a column in `dtype` is taken off first."""
    expected = SHIFTABLE if shift else NUMBERS
    columns, _, valid = checked_view(name, data, expected, dtype if shift else None)
    if len(columns) != rows:
        raise ValueError(f"{name} must have {rows} rows, not {len(columns)}")
    return nan_unless(valid, columns.astype(dtype))


def _basis(
    name: str, blocks: Sequence[ArrayLike], covariates: Array | None, shares: Array
) -> Array:
    if not isinstance(blocks, tuple | list) or not blocks:
        raise ValueError(f"{name} must be a list of one or more blocks, each (N, m) or (N,)")
    parts = [_columns(f"{name}[{i}]", b, len(shares), shares.dtype) for i, b in enumerate(blocks)]
    width = max(part.shape[1] for part in parts)
    padded = jnp.stack([jnp.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])
    return _orthonormal(padded, covariates, shares)


@jax.jit
def _orthonormal(blocks: Array, covariates: Array | None, shares: Array) -> Array:
    def basis(block: Array) -> Array:
        return covariate_basis(unexplained(standardize(block, shares), covariates, shares), shares)

    return lax.map(basis, blocks).swapaxes(0, 1)


@jax.jit(static_argnums=2)
def _top_rows(scores: CenteredScores, shares: Array, count: int) -> TopRows:
    def top(columns: Array) -> Array | None:
        if not columns.size:
            return None
        values, rows = lax.top_k(jnp.where(shares > 0, columns.T, -np.inf), count)
        varies = jnp.abs(standardize(columns, shares)).max(0) > 0
        return jnp.where(varies[:, None] & (values > -np.inf), rows, -1).T

    return TopRows(*(Scores(*(top(sign * part) for part in scores)) for sign in (1, -1)))


@jax.jit
def _profiles(
    features: Array,
    scores: CenteredScores,
    sigma: Array,
    tau: Array,
    covariates: Array | None,
    shares: Array,
) -> FeatureProfiles:
    weighted = unexplained(standardize(features, shares), covariates, shares).T * shares
    encoder, decoder = (matmul(weighted, modes) for modes in (scores.w, scores.w_tilde))
    reach = (jnp.sum(part**2, 1) for part in (encoder * sigma, decoder * tau))
    return FeatureProfiles(encoder, decoder, *map(linalg.safe_sqrt, reach))
