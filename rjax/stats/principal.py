"""Principal component analysis."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import Valid, require_count
from rjax.inputs.rows import (
    NUMBERS,
    checked_rows,
    checked_view,
    row_shares,
)
from rjax.numerics import linalg
from rjax.numerics.backend import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.solvers.svd import top_triplets
from rjax.stats.regression import center


@pytree
class PCA:
    """The principal components of some rows.

    Attributes:
        variances: The variance along each direction.
        shares: The `variances` over the total variance of all columns.
        directions: Unit columns, each with its largest entry positive; zeros above the rank.
        mean: The mean row.
    """

    variances: Float[Array, " k"]
    shares: Float[Array, " k"]
    directions: Float[Array, "d k"]
    mean: Float[Array, " d"]

    __repr__ = showing("variances", "shares")

    def scores(self, rows: ArrayLike) -> Float[Array, "n k"]:
        """Project rows on the principal directions.

        Args:
            rows: (n, d), fitted or new.

        Returns:
            The coordinates of each row about the fitted `mean`.
        """
        checked, _, valid = checked_view("rows", rows)
        if checked.shape[1] != len(self.mean):
            raise ValueError(f"rows has {checked.shape[1]} columns, not {len(self.mean)}")
        return nan_unless(valid, matmul(checked - self.mean, self.directions))


def pca(rows: ArrayLike, *, k: int = 8, weights: ArrayLike | None = None) -> PCA:
    """Find the principal components: the directions in which rows vary most.

    Args:
        rows: (N, d).
        k: The number of directions. Places above the rank hold zeros.
        weights: (N,), not negative. Integers act as repeated rows.

    Returns:
        A `PCA`: the `directions`, their `variances`, which divide by N, and `scores` for any rows.

    Example:
        >>> import rjax
        >>> found = rjax.stats.pca([[2, 0], [-2, 0], [0, 1], [0, -1]], k=3)
        >>> print(*(f"{variance:.2f}" for variance in found.variances))
        2.00 0.50 0.00
    """
    given = checked_rows({"rows": rows}, {"rows": NUMBERS}, weights=weights, to_fit=False)
    view = given.views["rows"].astype(given.dtype)
    return _pca(view, given.weights, given.valid, require_count("k", k))


@jax.jit(static_argnums=3)
def _pca(rows: Array, weights: Array | None, valid: Valid, count: int) -> PCA:
    shares = row_shares(weights, len(rows), rows.dtype)
    centered = center(rows, shares)
    # The SVD of the rows resolves variances that their covariance matrix would round away.
    scaled = centered * linalg.safe_sqrt(shares)[:, None]
    total, kept = (scaled**2).sum(), min(count, *rows.shape)
    floor = jnp.asarray(16 * linalg.epsilon(rows.dtype), rows.dtype)
    _, values, vectors = top_triplets(scaled * linalg.nonzero(total) ** -0.5, floor, kept)
    signs = jnp.sign(vectors[jnp.abs(vectors).argmax(0), jnp.arange(kept)])
    values = jnp.pad(values[:kept] ** 2, (0, count - kept))
    directions = jnp.pad(vectors * signs, ((0, 0), (0, count - kept)))
    result = PCA(values * total, values, directions, rows[0] - centered[0])
    return nan_unless(valid & jnp.isfinite(total), result)
