"""The sign convention, which depends on neither the solver, the order of rows nor the basis of H.

Each outer mode has a positive covariance with a fixed, lopsided function of its own view.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels.sample import Sample
from rjax.numerics import linalg


def reference_function(sample: Sample) -> Callable[[Array], Array]:
    """Rows (n, d) to exp(clip(s, ±3)/2), (n, 1), where s is a standardised sum of z-scores."""
    weights = None if sample.weights is None else lax.stop_gradient(sample.weights)
    sample = Sample(lax.stop_gradient(sample.data), weights, sample.dtype)
    means = sample.column_means()
    # Unequal weights, so that no symmetry between columns cancels the covariance.
    mix = jnp.asarray((np.arange(1, len(means) + 1) + 0.3) ** -0.5, sample.dtype)
    mix = mix * linalg.safe_reciprocal(sample.column_deviations(means))

    def total(rows: Array) -> Array:
        return linalg.matmul(lax.stop_gradient(rows).astype(sample.dtype) - means, mix[:, None])

    deviation = linalg.nonzero(jnp.sqrt(sample.mean(lambda rows: total(rows) ** 2)))
    return lambda rows: jnp.exp(jnp.clip(total(rows) / deviation, -3, 3) / 2)
