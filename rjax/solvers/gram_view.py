"""A whitened view held as its Gram matrix."""

import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import factorize, linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.solvers.ridge import Penalty, Scaled, scale_ridge

_MOST_JITTER = 1024  # in units of the noise


def row_weights(weights: Array | None, gram: Array) -> Array:
    return jnp.full(len(gram), 1 / len(gram), gram.dtype) if weights is None else weights


def center_gram(gram: Array, weights: Array) -> tuple[Array, Array]:
    """The centred Gram matrix, and the weighted means of its columns."""
    means = matmul(gram, weights)
    shift = means - matmul(weights, means) / 2
    return gram - (shift[:, None] + shift), means


@pytree
class GramView:
    """K = √p G √p / λ for the centred Gram matrix G. The ridge smoother is P = K (I + K)⁻¹.

    Attributes:
        scaled_gram: K.
        factor: The Cholesky factor of I + K.
        weights: p, which sums to 1.
        means: The column means that centring removed.
        ridge: λ.
        noise: The rounding error of K, about ε/ρ.
    """

    scaled_gram: Array
    factor: Array
    weights: Array
    means: Array
    ridge: Scaled
    noise: Array
    along: Array | None

    def resolve(self, columns: Array) -> Array:
        """(I + K)⁻¹ columns."""
        return factorize.cholesky_solve(self.factor, columns)

    def project(self, columns: Array) -> Array:
        """P columns."""
        return columns - self.resolve(columns)

    def leverages(self) -> Array:
        return jnp.maximum(1 - factorize.inverse_diagonal(self.factor), 0)

    def effective_dimension(self) -> Array:
        """tr P."""
        return self.leverages().sum()

    def features(self) -> Array:
        """An (N, N) matrix F with F Fᵀ = √p G √p, to within `noise` · λ."""
        return self._root() * linalg.safe_sqrt(self.ridge.absolute)

    def whitened(self) -> Array:
        """An (N, N) matrix Z with Z Zᵀ = P, to within `noise`."""
        root = self._root()
        return factorize.divide_right(root, linalg.add_diagonal(matmul(root.T, root), 1.0))

    def principal_features(self) -> tuple[Array, Array]:
        """F turned to have orthogonal columns, and their variances. Carries no gradient."""
        values, vectors = factorize.eigh(self.scaled_gram)
        values = jnp.maximum(values, 0) * lax.stop_gradient(self.ridge.absolute)
        return vectors * jnp.sqrt(values), values

    def _root(self) -> Array:
        # K (K + δ)^(−½), unlike the Cholesky factor of K + δ, is still null where K is.
        jitter = 2 * _least_jitter(lax.stop_gradient(self.scaled_gram), self.noise)
        return factorize.divide_right(
            self.scaled_gram, linalg.add_diagonal(self.scaled_gram, jitter)
        )

    def expansion(self, coefficients: Array) -> Array:
        """Weights on the centred k(·, rowᵢ) that extend K `coefficients` / √p to new rows."""
        if self.along is not None:  # K is blind to rounding there, but k(·, rowᵢ) magnifies it
            coefficients = coefficients - matmul(self.along, matmul(self.along.T, coefficients))
        scale = linalg.safe_sqrt(self.weights) / linalg.nonzero(self.ridge.ridge) / self.ridge.unit
        return scale[:, None] * coefficients


def gram_view(
    gram: Array,
    ridge: Penalty,
    weights: Array | None,
    varies: Array | bool = True,
    covariates: Array | None = None,
) -> GramView:
    """Whiten a Gram matrix, less what lies along `covariates`, which are orthonormal under p.

    `varies` is False for a constant view, whose G is only rounding.
    """
    weights = row_weights(weights, gram)
    gram = jnp.where(varies, gram, 0)
    centered, means = center_gram(gram, weights)
    diagonal = jnp.diag(gram)
    trace = matmul(weights, diagonal - means)
    scaled = scale_ridge(ridge, trace)
    # Entries far above the variance, as from a large constant term, round that much more coarsely.
    size = jnp.maximum(jnp.abs(trace), matmul(weights, jnp.abs(diagonal)) / 8) / scaled.unit
    divisor = jnp.where(size == 0, 1, scaled.ridge)
    noise = linalg.epsilon(gram.dtype) * (1 + lax.stop_gradient(size / divisor))

    root = linalg.safe_sqrt(weights) * lax.rsqrt(divisor)
    scaled_gram = centered * (1 / scaled.unit) * (root[:, None] * root)
    along = None if covariates is None else linalg.safe_sqrt(weights)[:, None] * covariates
    if along is not None:
        for _ in range(2):
            scaled_gram = (scaled_gram - matmul(along, matmul(along.T, scaled_gram))).T
        scaled_gram = linalg.symmetrize(scaled_gram)
    factor = factorize.cholesky(linalg.add_diagonal(scaled_gram, 1.0))
    return GramView(scaled_gram, factor, weights, means, scaled, noise, along)


def _least_jitter(matrix: Array, noise: Array) -> Array:
    """What makes `matrix` positive definite. Equal rows round alike, and can need many `noise`."""

    def fails(jitter: Array) -> Array:
        factor = factorize.cholesky(linalg.add_diagonal(matrix, jitter))
        return jnp.isnan(factor[-1, -1]) & (jitter < _MOST_JITTER * noise)

    return lax.while_loop(fails, lambda jitter: 4 * jitter, lax.stop_gradient(noise))
