"""Whether what was fitted to a sample suits the stream that followed it."""

import numpy as np
from jax import Array

from rjax.kernels.wrappers import Rescaling
from rjax.numerics import linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.pytree import pytree
from rjax.routing.diagnostics import Drift
from rjax.routing.options import NoRidge, Options, role_of
from rjax.solvers.moments import Moments, missed_block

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
    varies: Array


def baseline(name: str, sums: Moments, varies: Array, rows: Array, landmarks: int) -> Baseline:
    """From the moments of the sample, which has `rows` of positive weight."""
    variance, error = _measure(name, sums)
    # The landmarks are rows of the sample, and have no error.
    others = rows - landmarks
    known = (others >= _FEWEST_OTHERS) & (landmarks > 0)
    return Baseline(variance, xp.where(known, xp.minimum(error * rows / others, 1), 1), varies)


def drift(
    name: str, sums: Moments, varies: Array, before: Baseline, options: Options, form: str
) -> Drift:
    variance, error = _measure(name, sums)
    ratio = xp.where(variance == before.variance, 1, variance / before.variance)
    worse = error * (1 - before.error) > _WORSE_ODDS * before.error * (1 - error)
    unchecked = (form == "nystrom") & (before.error == 1) & (error > _HARMLESS_ERROR)
    apart = (ratio > _WIDEST_RATIO) | (ratio < 1 / _WIDEST_RATIO)
    kernel, ridge = options.kernels[role_of(name)], options.ridges[role_of(name)]
    rescales = any(isinstance(part, Rescaling) for part in kernel.walk())
    return Drift(
        variance_ratio=ratio,
        sample_error=xp.where(before.error == 1, np.nan, before.error),
        poor_landmarks=(worse & (error > _HARMLESS_ERROR)) | unchecked,
        poor_scale=apart & (kernel.learns_scale and not isinstance(ridge, NoRidge)),
        new_columns=(varies & ~before.varies).any() & rescales,
    )


def _measure(name: str, sums: Moments) -> tuple[Array, Array]:
    sums = stop_gradient(sums)
    missed = xp.maximum(sums.means[missed_block(name)][0], 0)
    variance = xp.trace(sums.covariance(name, name)) + missed
    return variance, missed / linalg.nonzero(variance)
