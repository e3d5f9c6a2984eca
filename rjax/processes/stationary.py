"""Stationary distributions and long-run averages of transition matrices."""

import jax
import numpy as np
from jax import lax

from rjax.inputs.arguments import Valid, namespace, require_all
from rjax.numerics.backend import is_traced
from rjax.numerics.linalg import epsilon, host_matmul
from rjax.processes.operators import Values

_SQUARINGS = 48
_NOISE = 16  # in units of ε


def long_run(total: Values, final: Values) -> Values:
    """The mean of the powers of `total`, a matrix with `total` φ = φ.

    Standing still half of the time removes periods and keeps that mean, so squaring converges to
    it. For an HMM nothing is subtracted, so rare states keep their digits and zeros stay zeros.
    """
    return (_compiled_long_run if is_traced((total, final)) else _long_run)(total, final)


def _long_run(total: Values, final: Values) -> Values:
    xp = namespace(total, final)
    stochastic = (total >= 0).all() & (final == 1).all()

    def square(power: Values) -> Values:
        power = host_matmul(power, power)
        image = host_matmul(power, final)
        rescaled = power / xp.where(stochastic, image, 1)[:, None]
        return rescaled + xp.outer(xp.where(stochastic, 0, final - image), _dual(final))

    def advance(turn: Values, state: tuple[Values, Values]) -> tuple[Values, Values]:
        power, done = state
        squared, size = square(power), abs(power).max()
        # Only one eigenvalue of a GHMM is held at 1. If it has more, their rounding errors double
        # with each turn, so it stops when nothing else changes.
        noise = _NOISE * epsilon(total.dtype) * 2.0**turn * size * abs(total).max()
        drifts = ~stochastic & (xp.trace(power) > 1.5) & (abs(squared - power).max() <= noise)
        return xp.where(done, power, squared), done | drifts

    state = (total + xp.eye(len(total), dtype=total.dtype)) / 2, xp.zeros((), bool)
    if xp is not np:
        return lax.fori_loop(0, _SQUARINGS, advance, state)[0]
    with np.errstate(all="ignore"):
        for turn in range(_SQUARINGS):
            state, before = advance(turn, state), state[0]
            if np.allclose(state[0], before, rtol=8 * epsilon(total.dtype), atol=0):
                break
    return state[0]


_compiled_long_run = jax.jit(_long_run)


def only_stationary(total: Values, final: Values) -> tuple[Values, Valid]:
    """The stationary vector, which must not depend on where the process starts."""
    limit = long_run(total, final)
    vector = host_matmul(_dual(final), limit)
    agree = abs(limit - final[:, None] * vector) <= 1e-3 * abs(limit).max()
    message = "these transitions have no single stationary distribution; give start"
    return vector, require_all(agree, limit, message)


def _dual(final: Values) -> Values:
    return final / (final**2).sum()
