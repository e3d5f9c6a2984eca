"""The sign convention, which depends on neither the solver, the order of rows nor the basis of H.

Each outer mode has a positive covariance with a fixed, lopsided function of its own view.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.pytree import pytree


@pytree
class SignReference:
    """Rows (n, d) to exp(clip(s, ±3)/2), (n, 1), where s is a standardised sum of z-scores."""

    means: Array
    mix: Array

    def total(self, rows: Array) -> Array:
        centered = lax.stop_gradient(rows).astype(self.means.dtype) - self.means
        return linalg.matmul(centered, self.mix[:, None])

    def __call__(self, rows: Array) -> Array:
        return jnp.exp(jnp.clip(self.total(rows), -3, 3) / 2)


def reference_function(sample: Sample) -> SignReference:
    sample = sample.without_gradient()
    means = sample.column_means()
    # Unequal weights, so that no symmetry between columns cancels the covariance.
    mix = jnp.asarray((np.arange(1, len(means) + 1) + 0.3) ** -0.5, sample.dtype)
    raw = SignReference(means, mix * linalg.safe_reciprocal(sample.column_deviations(means)))
    deviation = linalg.nonzero(jnp.sqrt(sample.mean(lambda rows: raw.total(rows) ** 2)))
    return SignReference(means, raw.mix / deviation)
