"""The derivative of a pair's modes, from products with its Gram matrices alone.

Stack the two views: y = (u, h), z = (α, β), ŷ = (h, u) and K = diag(K₁, K₂). A mode has y = K z
and z = −J y, where J y = y − ŷ/σ. So with q = dK z, and E = zᵀq between all modes,

    dσ = σ diag(E) / 2        (I + K J) dy = q, up to a turn among the modes

Adding Σ ŷᵢŷᵢᵀ / 2σᵢσ to J makes that definite, so conjugate gradients solve it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import factorize, linalg
from rjax.numerics.derivatives import first_order_only, nan_unless
from rjax.numerics.linalg import matmul
from rjax.solvers.growing import Solution, Views, outside

_MOST_STEPS = 2000
_SETTLED = {4: 1e-11, 8: 1e-18}  # a squared residual, over the first
_SMALLEST_GAP, _NOMINAL_GAP = 1e-4, 0.05  # as shares of σ(1 − σ²)

Operator = Callable[[Array], Array]


def with_tangents(views: Views, d_views: Views, found: Solution) -> tuple[Solution, Solution]:
    """Return the solution and its derivative. Strength k + 1 and the error have none."""
    # The solved quantities are made to depend on the inputs, so that a second derivative raises.
    nothing = 0 * first_order_only(sum(view.gain + view.products.trace for view in views))
    sigma, y = found.sigma[:-1] + nothing, jnp.stack(found.scores) + nothing
    inverse = linalg.safe_reciprocal(sigma)
    z = y[::-1] * inverse - y
    q = jax.jvp(lambda views: _apply(views, z), (views,), (d_views,))[1]
    overlaps = linalg.symmetrize(_products(z, q))
    d_sigma = sigma * jnp.diag(overlaps) / 2

    eps = linalg.epsilon(sigma.dtype)
    spacing, differences = sigma * (1 - sigma**2) / 2, sigma - sigma[:, None]
    tie = math.sqrt(eps) * spacing + 8 * eps * sigma
    apart = jnp.abs(differences) > jnp.maximum(tie, tie[:, None])
    ratios = jnp.where(apart, (sigma + sigma[:, None]) * linalg.safe_reciprocal(differences), 0)
    # A tie with a mode left out has no derivative. A nominal gap keeps the result modest.
    gaps = sigma - found.sigma[-1]
    least = jnp.where(gaps > tie / 4, _SMALLEST_GAP, _NOMINAL_GAP) * spacing + 8 * eps * sigma
    shifts = linalg.safe_reciprocal(jnp.where(sigma > 0, sigma + jnp.maximum(least - gaps, 0), 0))

    def coupled(columns: Array) -> Array:
        """J columns."""
        along = matmul(y[::-1], inverse[:, None] / 2 * _products(y[::-1], columns))
        return columns - (columns[::-1] - along) * shifts

    precondition = _preconditioner(views, y[::-1] * jnp.sqrt(inverse / 2), shifts)

    def solve(_: Operator, right: Array) -> Array:
        return _conjugate_gradients(lambda each: _apply(views, each), coupled, precondition, right)

    # Only a second derivative would call the operator that `solve` inverts.
    response = lax.custom_linear_solve(lambda each: each, coupled(q), solve, symmetric=True)
    d_y = q - response + matmul(y, overlaps * (ratios - 1) / 4)
    d_z = (d_y[::-1] - y[::-1] * inverse * d_sigma) * inverse - d_y
    # dK sees the part of z that K removes, which the solver leaves to chance.
    z = jnp.stack(found.coefficients) + _beyond_bases(views, z - jnp.stack(found.coefficients))
    value = Solution(jnp.append(sigma, found.sigma[-1]), (y[0], y[1]), (z[0], z[1]), found.error)
    d_sigma, d_error = jnp.append(d_sigma, 0), jnp.zeros_like(found.error)
    return value, Solution(d_sigma, (d_y[0], d_y[1]), (d_z[0], d_z[1]), d_error)


def _apply(views: Views, columns: Array) -> Array:
    return jnp.stack([view.apply(each) for view, each in zip(views, columns, strict=True)])


def _products(first: Array, second: Array) -> Array:
    return matmul(first.mT, second).sum(0)


def _beyond_bases(views: Views, columns: Array) -> Array:
    pairs = zip((view.products.start for view in views), columns, strict=True)
    return jnp.stack([outside(start.coefficients, start.values, each) for start, each in pairs])


def _preconditioner(views: Views, lifted: Array, shifts: Array) -> Operator:
    """(I + J K)⁻¹ for the K of the first bases. J has the outer product of `lifted` in it."""
    starts, roots = [view.products.start for view in views], [jnp.sqrt(v.gain) for v in views]
    features = [start.values * root for start, root in zip(starts, roots, strict=True)]

    def coordinates(columns: Array) -> Array:
        return jnp.vstack([matmul(f.T, each) for f, each in zip(features, columns, strict=True)])

    whitener = jax.scipy.linalg.block_diag(
        *(factorize.inverse_factor(view.products.start.covariance * view.gain) for view in views)
    )
    cross = matmul(features[0].T, features[1])
    first, second = cross.shape
    coupling = jnp.pad(cross, ((0, second), (first, 0)))
    coupling = coupling + coupling.T - linalg.cross_product(coordinates(lifted).T)
    values, vectors = factorize.eigh(matmul(whitener, matmul(coupling, whitener.T)))
    vectors = matmul(whitener.T, vectors)
    gains = 1 / jnp.maximum(1 - values[:, None] * shifts, 8 * linalg.epsilon(shifts.dtype))

    def precondition(columns: Array) -> Array:
        given = coordinates(columns)
        changes = jnp.split(matmul(vectors, gains * matmul(vectors.T, given)) - given, [first])
        parts = zip(starts, changes, roots, strict=True)
        return columns + jnp.stack([matmul(s.coefficients, c / root) for s, c, root in parts])

    return precondition


class _Step(NamedTuple):
    """`images` are K times the `directions`, and `sizes` the residuals' squared norms."""

    solution: Array
    residuals: Array
    directions: Array
    images: Array
    sizes: Array
    goals: Array
    unsettled: Array
    number: Array


def _conjugate_gradients(
    apply: Operator, coupled: Operator, precondition: Operator, right: Array
) -> Array:
    """K (I + J K)⁻¹ `right`, in the inner product of K. NaN if that does not settle."""

    def dots(first: Array, second: Array) -> Array:
        return jnp.sum(first * second, (0, 1))

    def step(state: _Step) -> _Step:
        directions = precondition(state.residuals)
        images = apply(directions)
        sizes = dots(state.residuals, images)
        goals = jnp.where(state.number == 0, _SETTLED[right.itemsize] * sizes, state.goals)
        carried = jnp.where(state.unsettled, sizes * linalg.safe_reciprocal(state.sizes), 0)
        directions, images = (
            directions + carried * state.directions,
            images + carried * state.images,
        )
        pushes = directions + coupled(images)
        curvatures = dots(images, pushes)
        unsettled = state.unsettled & (sizes > jnp.maximum(goals, 0)) & (curvatures > 0)
        lengths = jnp.where(unsettled, sizes / linalg.nonzero(curvatures), 0)
        moved = state.solution + lengths * images, state.residuals - lengths * pushes
        return _Step(*moved, directions, images, sizes, goals, unsettled, state.number + 1)

    # Cotangents can be of any size, and their squares must not overflow or underflow.
    units = linalg.unit_of(jnp.abs(right).max((0, 1)))
    zeros, none = jnp.zeros_like(right), jnp.zeros_like(units)
    start = _Step(zeros, right / units, zeros, zeros, none, none, units > 0, jnp.zeros((), int))
    last = lax.while_loop(lambda s: s.unsettled.any() & (s.number < _MOST_STEPS), step, start)
    return nan_unless(~last.unsettled & jnp.isfinite(last.sizes), last.solution * units)
