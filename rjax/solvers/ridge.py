"""The ridge λ, given outright or relative to a view's total variance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rjax.numerics import linalg
from rjax.numerics.pytree import pytree

# The largest ε/ρ that still holds σ to 1e-3. In float32 it admits relative ridges down to 1e-5.
_COARSEST_NOISE = 0.0125


@pytree
class Relative:
    """The ridge λ = `rho` · tr C, which does not depend on the unit of the view."""

    rho: ArrayLike


Ridge = Relative | ArrayLike


class Penalty(NamedTuple):
    """Either kind of ridge in one form: λ = absolute + relative · tr C."""

    absolute: Array
    relative: Array


def penalty(ridge: Ridge, dtype: DTypeLike) -> Penalty:
    zero = jnp.zeros((), dtype)
    if isinstance(ridge, Relative):
        return Penalty(zero, jnp.asarray(ridge.rho, dtype))
    return Penalty(jnp.asarray(ridge, dtype), zero)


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


def scale_ridge(ridge: Penalty, trace: Array) -> Scaled:
    unit = linalg.unit_of(trace)
    return Scaled(ridge.absolute / unit + ridge.relative * (trace / unit), trace / unit, unit)


def is_resolved(noise: Array) -> Array:
    """Whether a ridge that leaves a rounding error of `noise` = ε/ρ can be trusted."""
    return noise <= _COARSEST_NOISE
