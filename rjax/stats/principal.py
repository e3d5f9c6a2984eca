"""Principal component analysis."""

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import Valid, require_count
from rjax.inputs.rows import checked_rows, row_shares
from rjax.inputs.tables import Names
from rjax.inputs.views import NUMBERS, Expected
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.derivatives import nan_unless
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
    names: Names | None = None

    __repr__ = showing("variances", "shares")

    @eager
    def scores(self, rows: ArrayLike) -> Float[Array, "n k"]:
        """Project rows on the principal directions.

        Args:
            rows: Fitted or new, shaped as for `pca`.

        Returns:
            The coordinates of each row about the fitted `mean`.
        """
        expected = {"rows": Expected(width=len(self.mean), names=self.names)}
        given = checked_rows({"rows": rows}, expected, to_fit=False, first_row=0)
        scores = matmul(given.views["rows"] - self.mean, self.directions)
        return nan_unless(given.valid, given.layout.restore(scores))  # pyright: ignore


@eager
def pca(
    rows: ArrayLike, *, k: int = 8, mask: ArrayLike | None = None, weights: ArrayLike | None = None
) -> PCA:
    """Find the principal components: the directions in which rows vary most.

    Args:
        rows: (N, d), or (sequences, positions, width).
        k: The number of directions. Places above the rank hold zeros.
        mask, weights: As for `route`.

    Returns:
        A `PCA`: the `directions`, their `variances`, which divide by N, and `scores` for any rows.

    Example:
        >>> import rjax
        >>> found = rjax.stats.pca([[2, 0], [-2, 0], [0, 1], [0, -1]], k=3)
        >>> print(*(f"{variance:.2f}" for variance in found.variances))
        2.00 0.50 0.00
    """
    given = checked_rows(
        {"rows": rows}, {"rows": NUMBERS}, mask=mask, weights=weights, to_fit=False
    )
    view = given.views["rows"].astype(given.dtype)
    return _pca(view, given.weights, given.valid, require_count("k", k), given.names["rows"])


@compiled(3)
def _pca(rows: Array, weights: Array | None, valid: Valid, count: int, names: Names | None) -> PCA:
    shares = row_shares(weights, len(rows), rows.dtype)
    centered = center(rows, shares)
    # The SVD of the rows resolves variances that their covariance matrix would round away.
    scaled = centered * linalg.safe_sqrt(shares)[:, None]
    total, kept = (scaled**2).sum(), min(count, *rows.shape)
    floor = xp.asarray(16 * linalg.epsilon(rows.dtype), rows.dtype)
    _, values, vectors = top_triplets(scaled * linalg.nonzero(total) ** -0.5, floor, kept)
    signs = xp.sign(vectors[xp.abs(vectors).argmax(0), xp.arange(kept)])
    values = xp.pad(values[:kept] ** 2, (0, count - kept))
    directions = xp.pad(vectors * signs, ((0, 0), (0, count - kept)))
    result = PCA(values * total, values, directions, rows[0] - centered[0], names)
    return nan_unless(valid & xp.isfinite(total), result)
