"""A problem solved by the dual solver: from Gram matrices to modes and readouts."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rjax.kernels.feature_maps import Sections
from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.problem import Problem, View
from rjax.routing.readout import Readout, SolvedPair
from rjax.routing.signs import reference_function
from rjax.solvers.dual import dual_modes
from rjax.solvers.gram_view import GramView, gram_view
from rjax.solvers.modes import Modes
from rjax.solvers.ridge import Penalty, is_resolved


class Unwhitened(NamedTuple):
    """The arguments of `gram_view`."""

    gram: Array
    ridge: Penalty
    weights: Array | None
    varies: Array
    covariates: Array | None = None


class Side(NamedTuple):
    """An outer view's modes and diagnostics, and the column means of its Gram matrix."""

    modes: Modes
    diagnostics: ViewDiagnostics
    means: Array


def solve(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    views = {view.name: view for view in problem.views}
    basis = problem.covariate_basis()
    grams = {name: unwhitened(problem, view, kernels[name], basis) for name, view in views.items()}
    shared = gram_view(*grams[inner])

    def readout(name: str, means: Array, coefficients: Array) -> Readout:
        sections = Sections(kernels[name].kernel, views[name].rows, shared.weights, means)
        return Readout(sections, coefficients, jnp.zeros(coefficients.shape[1], problem.dtype))

    described, pairs = {inner: describe(shared)}, {}
    for name, count in ranks.items():
        reference = reference_function(problem.sample(views[name]))(views[name].rows)[:, 0]
        modes, described[name], means = solve_side(grams[name], reference, shared, count)
        pairs[name] = SolvedPair(
            modes,
            readout(name, means, modes.outer_coefficients),
            readout(inner, shared.means, modes.inner_coefficients),
        )
    return described, pairs


def unwhitened(
    problem: Problem, view: View, kernel: FittedKernel, covariates: Array | None
) -> Unwhitened:
    sample = problem.sample(view)
    gram = kernel.gram(view.rows, view.rows, problem.dtype, reduced=True)
    return Unwhitened(gram, problem.ridge(view), sample.weights, sample.varies(), covariates)


@jax.jit(static_argnums=3)  # so that two sides of one rank are traced once
def solve_side(outer: Unwhitened, reference: Array, inner: GramView, count: int) -> Side:
    view = gram_view(*outer)
    return Side(signed_modes(view, reference, inner, count), describe(view), view.means)


@jax.jit(static_argnums=3)
def signed_modes(outer: GramView, reference: Array, inner: GramView, count: int) -> Modes:
    """The modes of an outer view, each with a positive covariance with `reference`."""
    modes = dual_modes(outer, inner, count)
    centered = linalg.safe_sqrt(outer.weights) * (reference - matmul(outer.weights, reference))
    return modes.flipped(matmul(centered, modes.covectors) < 0)


def describe(view: GramView) -> ViewDiagnostics:
    return ViewDiagnostics(
        effective_dimension=view.effective_dimension(),
        ridge=view.ridge.absolute,
        relative_ridge=view.ridge.relative,
        resolved=is_resolved(view.noise),
        approximation_error=jnp.zeros_like(view.noise),
        rank=None,
        form="gram",
    )
