"""Chebyshev iteration: a linear solver that needs only bounds on a real, positive spectrum."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Operator = Callable[[Array], Array]


def solve(operator: Operator, right: Array, low: Array, high: Array, tolerance: float) -> Array:
    """Solve for each column of `right`, on which `operator` has its spectrum in [low, high].

    The result is one fixed polynomial of the operator, so it is linear and transposes exactly.
    """
    middle, radius = (high + low) / 2, (high - low) / 2
    worst = jnp.sqrt(jnp.min(low / high))
    steps = jnp.log(2 / tolerance) / (jnp.log1p(worst) - jnp.log1p(-worst))

    def iterate(apply: Operator, right: Array) -> Array:
        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, solution, residual, direction, ratio = state
            residual = residual - apply(direction)
            gain = 1 / (2 * middle - radius * ratio)
            direction = gain * (radius * ratio * direction + 2 * residual)
            return count + 1, solution + direction, residual, direction, radius * gain

        first = right / middle
        start = (jnp.ones_like(steps), first, right, first, radius / middle)
        return lax.while_loop(lambda state: state[0] < steps, advance, start)[1]

    return lax.custom_linear_solve(operator, right, iterate, iterate)
