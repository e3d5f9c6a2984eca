"""Whether what was fitted to a sample suits the stream that followed it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels.dot import Polynomial
from rjax.kernels.radial import Decaying
from rjax.kernels.rescaled import Rescaling
from rjax.numerics import linalg
from rjax.numerics.pytree import pytree
from rjax.routing.diagnostics import Drift
from rjax.routing.problem import NoRidge, ViewOptions
from rjax.solvers.moments import Moments

_WORSE_ODDS = 2  # of missed to captured variance
_HARMLESS_ERROR = 0.01
_WIDEST_RATIO = 1.5  # an RBF gets here when its rows spread by about a third more
_FEWEST_OTHERS = 32  # rows that are not landmarks, to learn the error on a new row from


@pytree
class Baseline:
    """A view's variance in feature space on the sample, and the share that its landmarks miss.

    `error` is 1 where there is nothing to compare with. `varies` goes by column.
    """

    variance: Array
    error: Array
    varies: Array | None = None


def baseline(name: str, sums: Moments, varies: Array, rows: Array, landmarks: int) -> Baseline:
    """From the moments of the sample, which has `rows` of positive weight."""
    variance, error = _measure(name, sums)
    # The landmarks are rows of the sample, and have no error.
    others = rows - landmarks
    known = (others >= _FEWEST_OTHERS) & (landmarks > 0)
    return Baseline(variance, jnp.where(known, jnp.minimum(error * rows / others, 1), 1), varies)


def drift(
    name: str, sums: Moments, varies: Array, before: Baseline, options: ViewOptions, form: str
) -> Drift:
    variance, error = _measure(name, sums)
    ratio = jnp.where(variance == before.variance, 1, variance / before.variance)
    worse = error * (1 - before.error) > _WORSE_ODDS * before.error * (1 - error)
    unchecked = (form == "nystrom") & (before.error == 1) & (error > _HARMLESS_ERROR)
    apart = (ratio > _WIDEST_RATIO) | (ratio < 1 / _WIDEST_RATIO)
    seen = varies if before.varies is None else before.varies
    return Drift(
        variance_ratio=ratio,
        sample_error=jnp.where(before.error == 1, jnp.nan, before.error),
        poor_landmarks=(worse & (error > _HARMLESS_ERROR)) | unchecked,
        poor_scale=apart & _learns_a_scale(options),
        new_columns=(varies & ~seen).any() & _rescales(options),
    )


def _measure(name: str, sums: Moments) -> tuple[Array, Array]:
    sums = lax.stop_gradient(sums)
    missed = jnp.maximum(sums.means[f"{name} missed"][0], 0)
    variance = jnp.trace(sums.covariance(name, name)) + missed
    return variance, missed / linalg.nonzero(variance)


def _rescales(options: ViewOptions) -> bool:
    nodes = jax.tree.leaves(options.kernel, is_leaf=lambda node: isinstance(node, Rescaling))
    return any(isinstance(node, Rescaling) for node in nodes)


def _learns_a_scale(options: ViewOptions) -> bool:
    """Whether the result depends on a bandwidth, a length or a rescaling taken from the sample."""

    def learns(node: object) -> bool:
        return (
            isinstance(node, Rescaling)
            or (isinstance(node, Decaying) and node.bandwidth is None)
            or (isinstance(node, Polynomial) and node.length is None)
        )

    nodes = jax.tree.leaves(options.kernel, is_leaf=learns)
    return any(map(learns, nodes)) and not isinstance(options.ridge, NoRidge)
