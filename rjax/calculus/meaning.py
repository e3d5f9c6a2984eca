"""Interpretation of modes: their extreme rows, and their overlap with features the user gives."""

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
from rjax.inputs.rows import Rows
from rjax.inputs.views import NUMBERS, SHIFTABLE, checked_view
from rjax.numerics import linalg
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.covariates import covariate_basis, unexplained
from rjax.routing.fitted_rows import CenteredScores, any_scores, checked_routing
from rjax.routing.results import Routing, Scores
from rjax.stats.blocks import BlockMass, mass_in_blocks
from rjax.stats.regression import standardize


@pytree
class TopRows:
    """The positions of the rows on which each mode is `highest` and `lowest`, most extreme first.

    Each of `u`, `w`, `w_tilde` and `v` is (count, k), or None if its view was not given. Positions
    count the rows as they were given, flattened, and are −1 for a mode that is NaN or constant.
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
            writes the feature, and how strongly it goes with Y, through the kept modes.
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
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> TopRows:
    """Find the rows on which each mode is highest and lowest.

    Args:
        routing: A result of `route`.
        x, h, y: Any aligned rows of one or more of the views.
        count: The number of rows to list at each end.
        mask, weights, covariates: Those of these rows. The fitted rows keep their own by default,
            though their weights only if `h` is given. Rows of weight 0 are never listed.

    Returns:
        A `TopRows`: the positions of the `highest` and the `lowest` rows for each mode.

    Example:
        The first output mode is the second column of Y.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> top = rjax.calculus.top_rows(r, y=y, count=1)
        >>> print(top.highest.v[0, 0] == y[:, 1].argmax(), top.lowest.v[0, 0] == y[:, 1].argmin())
        True True
    """
    views = {name: view for name, view in {"x": x, "h": h, "y": y}.items() if view is not None}
    if not views:
        raise ValueError("give at least one of x, h and y")
    scores, checked = any_scores(checked_routing(routing), views, mask, weights, covariates)
    shares = checked.all_shares()
    if require_count("count", count) > len(shares):
        raise ValueError(f"count is {count}, but there are {len(shares)} rows")
    return _top_rows(scores, shares, checked.layout.places(), count)  # pyright: ignore


def feature_profiles(
    routing: Routing,
    h: ArrayLike,
    *,
    activations: ArrayLike | None = None,
    directions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> FeatureProfiles:
    """Measure how strongly given features of H, such as an autoencoder's, go with X and with Y.

    Give either `activations` or `directions`.

    Args:
        routing: A result of `route`, with any kernel.
        h: Any rows of H.
        activations: The features' values on those rows, (N, features).
        directions: (d, features), which stand for the activations `h @ directions`.
        mask, weights, covariates: Those of these rows. The fitted rows keep their own by default.

    Returns:
        A `FeatureProfiles`: each feature's covariance with each mode, and its strengths
        `from_input` and `to_output`.

    Example:
        X writes both columns of H, and Y is the second.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> p = rjax.calculus.feature_profiles(r, h, directions=np.eye(2))
        >>> print(p.from_input > 0.9, p.to_output > 0.9)
        [ True  True] [False  True]
    """
    if (activations is None) == (directions is None):
        raise ValueError("give either activations or directions")
    scores, checked = any_scores(checked_routing(routing), {"h": h}, mask, weights, covariates)
    shares, covariates = checked.all_shares(), checked.covariates
    if activations is not None:
        features = _columns(
            "activations", _beside(checked, "activations", activations), len(shares), shares.dtype
        )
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
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> BlockMass:
    """Divide the squared mass of σRτ between blocks of your own basis, such as Fourier frequencies.

    Modes are projected on the blocks, not assigned to them, so ties and mixing do no harm.

    Args:
        routing: A result of `route`.
        x, y: Any aligned rows of X and Y.
        inputs, outputs: Lists of blocks of functions of X, and of Y. A block holds their values on
            the rows, (N, m) or (N,), and only its span matters.
        mask, weights, covariates: Those of these rows. If the routing was fitted with weights,
            pass them again for the fitted rows.

    Returns:
        A `BlockMass`: the `shares` that go from each input block to each output block, and each
        mode's share in each block.

    Example:
        Everything that reaches Y comes from the second column of X.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> found = rjax.calculus.block_mass(r, x, y, [x[:, 0], x[:, 1]], [y])
        >>> print(np.asarray(found.shares[:, 0]).round(1))
        [0. 1.]
    """
    scores, checked = any_scores(
        checked_routing(routing), {"x": x, "y": y}, mask, weights, covariates
    )
    shares = checked.all_shares()
    bases = [_basis(*given, checked) for given in (("inputs", inputs), ("outputs", outputs))]
    return mass_in_blocks(scores, attribution(routing).paths, *bases, shares)


def _columns(
    name: str, data: ArrayLike | None, rows: int, dtype: np.dtype, *, shift: bool = True
) -> Array:
    """Return `data` as checked columns of `dtype`.

    With `shift`, an offset that would swamp a column in `dtype` is taken off first.
    """
    expected = SHIFTABLE if shift else NUMBERS
    columns, _, valid = checked_view(name, data, expected, dtype if shift else None)
    if len(columns) != rows:
        raise ValueError(f"{name} must have {rows} rows, not {len(columns)}")
    return nan_unless(valid, columns.astype(dtype))


def _beside(rows: Rows, name: str, data: Any) -> Any:
    assert rows.layout is not None
    return rows.layout.checked_rows_of(name, data)


def _basis(name: str, blocks: Sequence[ArrayLike], rows: Rows) -> Array:
    shares, covariates = rows.all_shares(), rows.covariates
    if not isinstance(blocks, tuple | list) or not blocks:
        raise ValueError(f"{name} must be a list of one or more blocks, each (N, m) or (N,)")
    named = ((f"{name}[{place}]", block) for place, block in enumerate(blocks))
    parts = [_columns(n, _beside(rows, n, block), len(shares), shares.dtype) for n, block in named]
    width = max(part.shape[1] for part in parts)
    padded = jnp.stack([jnp.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])
    return _orthonormal(padded, covariates, shares)


@jax.jit
def _orthonormal(blocks: Array, covariates: Array | None, shares: Array) -> Array:
    def basis(block: Array) -> Array:
        return covariate_basis(unexplained(standardize(block, shares), covariates, shares), shares)

    return lax.map(basis, blocks).swapaxes(0, 1)


@jax.jit(static_argnums=3)
def _top_rows(scores: CenteredScores, shares: Array, places: Array, count: int) -> TopRows:
    def top(columns: Array) -> Array | None:
        if not columns.size:
            return None
        values, rows = lax.top_k(jnp.where(shares > 0, columns.T, -np.inf), count)
        varies = jnp.abs(standardize(columns, shares)).max(0) > 0
        return jnp.where(varies[:, None] & (values > -np.inf), places[rows], -1).T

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
