"""The modes of two views that are already whitened, by whichever solver suits their forms."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rjax.numerics import linalg
from rjax.numerics.control import nan_unless
from rjax.numerics.linalg import matmul
from rjax.routing.diagnostics import ViewDiagnostics, announce, find_problems
from rjax.routing.whitened import WhitenedView
from rjax.solvers.dual import dual_modes
from rjax.solvers.gram_view import GramView
from rjax.solvers.modes import PairDiagnostics, diagnose, pad_modes
from rjax.solvers.svd import top_triplets


class Pair(NamedTuple):
    """`outer` and `inner` are the scores of the fitted rows, each times √p."""

    correlations: Array
    outer: Array
    inner: Array
    diagnostics: PairDiagnostics


class Factors(NamedTuple):
    """An operator as `left` diag(`values`) `right`ᵀ, in whitened coordinates."""

    left: Array
    values: Array
    right: Array
    diagnostics: PairDiagnostics


def pair_modes(outer: WhitenedView, inner: WhitenedView, count: int) -> Pair:
    """What `cca` would find, signs included."""
    views = {"outer": outer.diagnostics, "inner": inner.diagnostics}
    if isinstance(outer.form, GramView) and isinstance(inner.form, GramView):
        pair = _dual(outer.form, inner.form, outer.sign_reference, count)
    else:
        pair = _primal(outer.z, inner.z, outer.sign_reference, floor_of(*views.values()), count)
    diagnostics = pair.diagnostics
    announce(
        diagnostics.converged,
        pair.correlations,
        lambda: find_problems(views, {"pair": diagnostics}),
    )
    return pair


@jax.jit
def floor_of(*views: ViewDiagnostics) -> Array:
    """The correlation that rounding alone can leave between these views."""
    eps = linalg.epsilon(views[0].ridge.dtype)
    noises = [
        eps * linalg.safe_reciprocal(view.relative_ridge) * (view.form in ("gram", "nystrom"))
        for view in views
    ]
    return jax.lax.stop_gradient(jnp.sqrt(jnp.maximum(4 * jnp.stack(noises).max(), eps / 16)))


def factor(operator: Array, reference: Array, floor: Array, count: int) -> Factors:
    """The top modes of an operator of norm at most 1; each `left` agrees with `reference`."""
    left, values, right = top_triplets(operator, floor, count)
    sign = jnp.where(matmul(reference, left) < 0, -1, 1).astype(left.dtype)
    finite = jnp.isfinite(operator).all()
    values = nan_unless(finite, pad_modes(values, count + 1))
    blur = jnp.asarray(math.sqrt(linalg.epsilon(values.dtype)) / 4, values.dtype)
    diagnostics = diagnose(
        values[:count],
        values[count],
        floor=floor,
        blur=blur,
        residual=blur,
        converged=finite,
    )
    left, right = nan_unless(finite, [pad_modes(side * sign, count) for side in (left, right)])
    return Factors(left, values[:count], right, diagnostics)


@jax.jit(static_argnums=3)
def _dual(outer: GramView, inner: GramView, reference: Array, count: int) -> Pair:
    modes = dual_modes(outer, inner, count)
    modes = modes.flipped(matmul(reference, modes.covectors) < 0)
    scores = modes.covectors * modes.correlations, modes.vectors
    return Pair(modes.correlations, *scores, modes.diagnostics)


@jax.jit(static_argnums=4)
def _primal(outer: Array, inner: Array, reference: Array, floor: Array, count: int) -> Pair:
    modes = factor(matmul(outer.T, inner), matmul(reference, outer), floor, count)
    scores = matmul(outer, modes.left), matmul(inner, modes.right)
    return Pair(modes.values, *scores, modes.diagnostics)
