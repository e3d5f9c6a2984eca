"""Probabilities as they are printed: sums that miss 1 by rounding are mended, others refused."""

import jax
import numpy as np
from jax import lax

from rjax.inputs.arguments import Valid, namespace, require_all
from rjax.processes.operators import Values

SUM_TOLERANCE = 1e-5  # a sum this near to 1 is left as it is
_HALF_DIGIT = 5e-4
_DECIMALS = (6, 5, 4, 3)
_LARGE = 0.02  # a miss beyond this needs more evidence than that rounding could explain it


def normalized(
    name: str, array: Values, axes: tuple[int, ...], message: str, *, square: bool = False
) -> tuple[Values, Valid]:
    """Scale probabilities to sum to 1 over `axes`, if rounding to three digits explains the miss.

    `message` describes a sum that it does not explain. The last two axes of a `square` array are
    [from, to], and may have been swapped.
    """
    xp = namespace(array)
    valid = require_all(array >= 0, array, name + "{place} is negative: {value}")
    if xp is np:
        explained = _rounding_explains(array, axes, square)
    else:
        explained = _compiled_check(lax.stop_gradient(array), axes, square)
    valid &= require_all(explained, array.sum(axes), message)
    sums = array.sum(axes, keepdims=True)
    return frozen(array / xp.where(abs(sums - 1) > SUM_TOLERANCE, sums, 1)), valid


def rescaled(
    weights: Values, final: Values, wanted: Values, axes: tuple[int, ...], message: str
) -> tuple[Values, Valid]:
    """As `normalized` for signed `weights`, whose sums against `final` should be `wanted`.

    Each entry moves in proportion to its size, so zeros stay zeros.
    """
    xp = namespace(weights, final, wanted)
    sums, sizes = (weights * final).sum(axes), abs(weights * final).sum(axes)
    miss = wanted - sums
    rounding = _HALF_DIGIT * (1 + ((weights != 0) * abs(final) + abs(weights)).sum(axes))
    exact = abs(miss) <= SUM_TOLERANCE * sizes.max()
    explained = (abs(miss) <= xp.minimum(rounding, _LARGE * sizes.max())) & (sizes > 0)
    valid = require_all(exact | explained, sums, message)
    shares = xp.where(exact, 0, miss / xp.where(sizes > 0, sizes, 1))
    return frozen(weights + xp.expand_dims(shares, axes) * abs(weights) * xp.sign(final)), valid


def frozen(array: Values) -> Values:
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def _rounding_explains(array: Values, axes: tuple[int, ...], square: bool) -> Values:
    misses = array.sum(axes) - 1
    if namespace(array) is np and (exact := abs(misses) <= SUM_TOLERANCE).all():
        return exact
    under, over = _rounding_limits(array, axes)
    explained = (-misses <= under + SUM_TOLERANCE) & (misses <= over + SUM_TOLERANCE)
    if not square:
        return explained
    # With hundreds of states, rounding could explain the sums of a transposed matrix too.
    transposed = abs(array.swapaxes(-1, -2).sum(axes) - 1).max()
    return explained & (abs(misses) <= _LARGE + 3 * transposed)


_compiled_check = jax.jit(_rounding_explains, static_argnums=(1, 2))


def _rounding_limits(array: Values, axes: tuple[int, ...]) -> tuple[Values, Values]:
    """How far rounding can have taken each sum under 1, and over it."""
    xp, positive = namespace(array), array > 0
    # Half of the last decimal place, where all of a distribution's entries stop at one.
    step = xp.zeros_like(array.sum(axes, keepdims=True))
    for decimals in _DECIMALS:
        units = array * 10**decimals
        whole = abs(units - xp.rint(units)) <= 4 * np.finfo(np.float32).eps * units
        step = xp.where(whole.all(axes, keepdims=True), 0.5 / 10**decimals, step)
    # Otherwise, half of the third significant digit.
    leading = xp.floor(xp.log10(xp.where(positive, xp.minimum(array, 0.5), 1)) + 1e-6)
    over = (positive * xp.maximum(step, 10 * _HALF_DIGIT * 10.0**leading)).sum(axes)
    # Zeros may be small entries that were rounded away, but most are real, and excuse little.
    return over + xp.minimum((~positive * step).sum(axes), _LARGE + over), over
