"""Stationary distributions and long-run averages of transition matrices."""

import numpy as np
from jax import lax

from rjax.inputs.arguments import Valid, namespace, require_all
from rjax.numerics.linalg import epsilon, host_matmul
from rjax.processes.operators import Values

_SQUARINGS = 48


def long_run(total: Values, final: Values) -> Values:
    """The mean of the powers of `total`, a matrix with `total` φ = φ.

    Standing still half of the time removes periods and keeps that mean, so squaring converges to
    it. For an HMM nothing is subtracted, so rare states keep their digits and zeros stay zeros.
    """
    xp = namespace(total, final)
    stochastic = (total >= 0).all() & (final == 1).all()

    def square(power: Values) -> Values:
        power = host_matmul(power, power)
        image = host_matmul(power, final)
        rescaled = power / xp.where(stochastic, image, 1)[:, None]
        return rescaled + xp.outer(xp.where(stochastic, 0, final - image), _dual(final))

    power = (total + xp.eye(len(total), dtype=total.dtype)) / 2
    if xp is not np:
        return lax.fori_loop(0, _SQUARINGS, lambda _, power: square(power), power)
    with np.errstate(all="ignore"):
        for _ in range(_SQUARINGS):
            power, before = square(power), power
            if np.allclose(power, before, rtol=8 * epsilon(total.dtype), atol=0):
                break
    return power


def only_stationary(total: Values, final: Values) -> tuple[Values, Valid]:
    """The stationary vector, which must not depend on where the process starts."""
    limit = long_run(total, final)
    vector = host_matmul(_dual(final), limit)
    agree = abs(limit - final[:, None] * vector) <= 1e-3 * abs(limit).max()
    message = "these transitions have no single stationary distribution; give start"
    return vector, require_all(agree, limit, message)


def _dual(final: Values) -> Values:
    return final / (final**2).sum()
