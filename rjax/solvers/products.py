"""Views whose Gram matrices are only multiplied by, and the way that their modes are found.

`growing` finds them, and `tangents` their derivative. At a small ridge, or where growth is slow,
the dual solver factorises the matrices instead, if there is room.
"""

import dataclasses
import functools

import jax
from jax import Array

from rjax.numerics import backend, factorize, linalg
from rjax.numerics.backend import compiled, xp
from rjax.numerics.derivatives import CustomJVP, nan_unless, stop_gradient
from rjax.numerics.large_matrices import LargeMatrix, has_room_for
from rjax.numerics.linalg import matmul, without
from rjax.numerics.pytree import pytree
from rjax.numerics.random import scrambled
from rjax.solvers import growing, tangents
from rjax.solvers.dimension import PROBES, estimated_dimension
from rjax.solvers.dual import DualView, Gram
from rjax.solvers.growing import FIRST_FUNCTIONS, Basis, Solution, Span, Views
from rjax.solvers.interface import Modes, Penalty, Scaled, diagnose
from rjax.solvers.krylov import CONVERGED_BELOW

_MOST_ROUNDS = 200
_ROWS_FOR_A_ROUND = 96  # rounds cost N² and factors N³, so more rows are worth more rounds
_ROWS_FOR_A_MODE = 16  # with fewer, factors are quicker
_COARSE = 8e-6  # with more noise over √N, products leave R over 1e-3 off, and factors do not
_MATRICES_TO_FACTORISE = 14  # for two pairs at once
_FOR_DERIVATIVES = CONVERGED_BELOW / 100  # they err in the first order of a residual
_FAINTEST = 8  # of the first functions, in units of ε
_INDEFINITE = 1e-2  # a negative eigenvalue of this share of the largest is no rounding


@pytree
class Products:
    """The statistics of one view, where the centred matrix of `Gram` is never formed.

    Attributes:
        gram: G, as the kernel gives it.
        scales: √p, in the unit of `Gram.matrix`.
        removed: Orthonormal columns for √p and the covariates.
        start: The first basis, which serves every ridge.
        is_definite: Whether no negative eigenvalue has shown.
    """

    gram: LargeMatrix
    scales: Array
    removed: Array
    trace: Array
    size: Array
    weights: Array
    means: Array
    varies: Array
    covariates: Array | None
    reference: Array | None
    start: Basis
    is_definite: Array

    @staticmethod
    def of(
        gram: LargeMatrix,
        diagonal: Array,
        weights: Array,
        varies: Array,
        covariates: Array | None,
        reference: Array | None,
    ) -> "Products":
        """As `Gram.of`."""
        root = linalg.safe_sqrt(weights)[:, None]
        removed = root if covariates is None else xp.hstack([root, root * covariates])
        noise = without(removed, scrambled(xp.arange(len(root)), FIRST_FUNCTIONS, root.dtype))
        product = gram.times(xp.hstack([weights[:, None], stop_gradient(root * noise)]))
        trace, size = Gram.sizes(diagonal, product[:, 0], weights, varies)
        scales = xp.where(varies, root / linalg.unit_of(trace), 0)
        given = product[:, 0], xp.asarray(varies), covariates, reference
        sums = Products(gram, scales, removed, trace, size, weights, *given, None, None)  # pyright: ignore[reportArgumentType]
        start, is_definite = stop_gradient(sums)._first_basis(stop_gradient(product[:, 1:]))
        return dataclasses.replace(sums, start=start, is_definite=is_definite)

    def _first_basis(self, sketch: Array) -> tuple[Basis, Array]:
        """The random columns themselves would be mostly null, and so long that they round badly."""
        axes = factorize.orthonormalize(without(self.removed, self.scales * sketch))
        axes = without(self.removed, axes)
        values = self.times(axes)
        spectrum, vectors = factorize.eigh(matmul(axes.T, values))
        mix = growing.orthonormal_mix(spectrum, vectors, _FAINTEST * linalg.epsilon(axes.dtype))
        values = matmul(values, mix)
        start = Basis(matmul(axes, mix), values, linalg.cross_product(values))
        return start, spectrum[0] >= -_INDEFINITE * spectrum[-1]

    def times(self, columns: Array) -> Array:
        """Return `Gram.matrix` times columns that have no part along `removed`."""
        product = self.gram.times(linalg.safe_sqrt(self.weights)[:, None] * columns)
        return without(self.removed, self.scales * product)

    def whiten(self, ridge: Penalty) -> "GrowingView":
        return GrowingView(self, ridge, *Gram.gain(ridge, self.trace, self.size))


@pytree
class GrowingView:
    """A whitened view, with the fields of a `DualView` but no factor.

    Attributes:
        span: For an outer view, where to start against one inner view, if not from the first bases.
    """

    products: Products
    penalty: Penalty
    gain: Array
    ridge: Scaled
    noise: Array
    span: Span | None = None

    rank = None

    @property
    def missed_share(self) -> Array:
        return xp.zeros_like(self.noise)

    def apply(self, columns: Array) -> Array:
        """K columns."""
        return self.products.times(without(self.products.removed, columns)) * self.gain

    def factorised(self) -> DualView:
        sums = self.products
        given = sums.weights, sums.varies, sums.covariates, sums.reference
        return Gram.of(xp.asarray(sums.gram.whole()), *given).whiten(self.penalty)

    def effective_dimension(self) -> Array:
        """tr P, to about 1%."""
        return _effective_dimension(self)

    def offsets(self, coefficients: Array) -> Array:
        return xp.zeros_like(coefficients[0])

    def reference_covariances(self, modes: Modes) -> Array:
        weights, reference = self.products.weights, self.products.reference
        assert reference is not None
        return matmul(
            linalg.safe_sqrt(weights) * (reference - matmul(weights, reference)), modes.covectors
        )

    @compiled(2)
    def grown_span(self, inner: "GrowingView", count: int) -> Span | None:
        """What this pair's modes need at these ridges, and most of what they need at others."""
        if _ROWS_FOR_A_MODE * count > len(self.products.weights):
            return None
        views = stop_gradient((self, inner))
        return growing.grown_span(views, count, _rounds_before_factors(views))

    @compiled(2)  # so that two pairs of one shape are traced once
    def modes(self, inner: "GrowingView", count: int) -> Modes:
        """The top `count` modes. Those at or below the floor are zeros."""
        views = self, inner
        sigma, (u, h), coefficients, error = _solution(count, views)
        sigma = nan_unless(self.products.is_definite & inner.products.is_definite, sigma)
        diagnostics = diagnose(
            sigma[:count],
            sigma[count],
            floor=growing.floor_of(views),
            blur=xp.asarray(32 * linalg.epsilon(sigma.dtype), sigma.dtype),
            residual=error,
            converged=error < CONVERGED_BELOW,
        )
        outer_weights, inner_weights = (
            view.products.scales * view.gain * without(view.products.removed, each)
            for view, each in zip(views, coefficients, strict=True)
        )
        covectors = u * linalg.safe_reciprocal(sigma[:count])
        return Modes(sigma[:count], outer_weights, inner_weights, h, covectors, diagnostics)


@functools.partial(CustomJVP, nondiff_argnums=(0,))
def _solution(count: int, views: Views) -> Solution:
    return _solve(count, views, CONVERGED_BELOW)


@_solution.defjvp
def _solution_jvp(count: int, primals: tuple[Views], changes: tuple[Views]) -> tuple:
    found = _solve(count, stop_gradient(primals[0]), _FOR_DERIVATIVES)
    return tangents.with_tangents(*primals, *changes, found)


def _solve(count: int, views: Views, target: float) -> Solution:
    rows, weights = len(views[0].products.weights), views[0].products.weights
    if _ROWS_FOR_A_MODE * count > rows:
        return _by_factors(count, *views)
    # Factors that a mild ridge does not need would add a third to the time to compile.
    is_mild = all(view.penalty.is_mild for view in views) and backend.compiles_each_shape()
    if is_mild or not has_room_for(rows, _MATRICES_TO_FACTORISE * rows * weights.nbytes):
        return growing.top_modes(views, count, _MOST_ROUNDS, target)
    found = growing.top_modes(views, count, _rounds_before_factors(views), target)
    by_factors = functools.partial(_by_factors, count)
    return backend.run_if(~(found.error < CONVERGED_BELOW), by_factors, *views, otherwise=found)


def _rounds_before_factors(views: Views) -> Array:
    rows = len(views[0].products.weights)
    is_fine = growing.noise_of(views) < _COARSE * rows**0.5
    return xp.where(is_fine, min(rows // _ROWS_FOR_A_ROUND, _MOST_ROUNDS), 0)


def _by_factors(count: int, outer: GrowingView, inner: GrowingView) -> Solution:
    found = outer.factorised().modes(inner.factorised(), count + 1)
    u, h, alpha, beta = (
        each[:, :count]
        for each in (
            found.covectors * found.correlations,
            found.vectors,
            found.outer_coefficients * linalg.safe_reciprocal(outer.products.scales * outer.gain),
            found.inner_coefficients * linalg.safe_reciprocal(inner.products.scales * inner.gain),
        )
    )
    return Solution(found.correlations, (u, h), (alpha, beta), found.diagnostics.residual)


@CustomJVP
def _effective_dimension(view: GrowingView) -> Array:
    sums, rows = view.products, len(view.products.weights)
    noise = scrambled(xp.arange(rows, 2 * rows), PROBES, view.gain.dtype)
    signs = without(sums.removed, xp.where(sums.weights[:, None] > 0, xp.sign(noise), 0))
    features = sums.start.values * xp.sqrt(view.gain)
    return nan_unless(sums.is_definite, estimated_dimension(view.apply, features, signs))


@_effective_dimension.defjvp
def _effective_dimension_jvp(primals: tuple, changes: tuple) -> tuple[Array, Array]:
    """It factorises, but as a checkpoint it runs only for a loss that has the dimension in it."""
    exact = jax.checkpoint(lambda view: view.factorised().effective_dimension())
    return _effective_dimension(*primals), jax.jvp(exact, primals, changes)[1]
