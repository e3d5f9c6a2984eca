"""The ridge λ, given outright or relative to a view's total variance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rjax.numerics import linalg
from rjax.numerics.pytree import pytree

# The largest ε/ρ that holds σ to 3e-4. In float32 it admits relative ridges down to 1e-5.
_COARSEST_NOISE = 0.0125


@pytree
class Relative:
    """The ridge λ = `rho` · tr C, which does not depend on the unit of the view."""

    rho: ArrayLike


Ridge = Relative | ArrayLike


class Scaled(NamedTuple):
    """A ridge in a unit where the view's numbers are near 1, so that nothing overflows."""

    ridge: Array
    trace: Array
    unit: Array

    @property
    def absolute(self) -> Array:
        return self.ridge * self.unit

    @property
    def relative(self) -> Array:
        return self.ridge / linalg.nonzero(self.trace)


def scale_ridge(ridge: Ridge, trace: Array) -> Scaled:
    unit = linalg.unit_of(trace)
    trace = trace / unit
    if isinstance(ridge, Relative):
        return Scaled(jnp.asarray(ridge.rho, trace.dtype) * trace, trace, unit)
    return Scaled(jnp.asarray(ridge, trace.dtype) / unit, trace, unit)


def is_resolved(noise: Array) -> Array:
    """Whether a ridge that leaves a rounding error of `noise` = ε/ρ can be trusted."""
    return noise <= _COARSEST_NOISE
