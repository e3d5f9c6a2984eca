"""A problem solved by the dual solver: from Gram matrices to modes and readouts."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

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


class Side(NamedTuple):
    """An outer view's modes and diagnostics, and what extends its scores to new rows."""

    modes: Modes
    diagnostics: ViewDiagnostics
    means: Array
    expansion: Array


def solve(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    views = {view.name: view for view in problem.views}
    grams = {name: unwhitened(problem, view, kernels[name]) for name, view in views.items()}
    shared = gram_view(*grams[inner])
    sides = solve_sides([grams[name] for name in ranks], shared, list(ranks.values()))

    def readout(name: str, means: Array, coefficients: Array) -> Readout:
        sections = Sections(kernels[name].kernel, views[name].rows, means)
        return Readout(sections, coefficients, jnp.zeros(coefficients.shape[1], problem.dtype))

    described, pairs = {inner: describe(shared)}, {}
    for name, side in zip(ranks, sides, strict=True):
        reference = reference_function(problem.sample(views[name]))(views[name].rows)[:, 0]
        reference = linalg.safe_sqrt(shared.weights) * (reference - matmul(shared.weights, reference))
        backwards = matmul(reference, side.modes.covectors) < 0
        modes = side.modes.flipped(backwards)
        described[name] = side.diagnostics
        pairs[name] = SolvedPair(
            modes,
            readout(name, side.means, jnp.where(backwards, -side.expansion, side.expansion)),
            readout(inner, shared.means, shared.expansion(modes.inner_coefficients)),
        )
    return described, pairs


def unwhitened(problem: Problem, view: View, kernel: FittedKernel) -> Unwhitened:
    sample = problem.sample(view)
    gram = kernel.gram(view.rows, view.rows, problem.dtype, reduced=True)
    return Unwhitened(gram, problem.ridge(view), sample.weights, sample.varies())


def solve_sides(outers: list[Unwhitened], inner: GramView, ranks: list[int]) -> list[Side]:
    def solve_side(outer: Unwhitened, count: int) -> Side:
        view = gram_view(*outer)
        modes = dual_modes(view, inner, count)
        return Side(modes, describe(view), view.means, view.expansion(modes.outer_coefficients))

    if len(outers) == 1 or len(set(ranks)) > 1:
        return [solve_side(outer, count) for outer, count in zip(outers, ranks, strict=True)]
    # In a loop the solver is compiled once, and both sides use the same memory.
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *outers)
    sides = lax.map(lambda outer: solve_side(outer, ranks[0]), stacked)
    return [jax.tree.map(lambda leaf, i=i: leaf[i], sides) for i in range(len(outers))]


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
