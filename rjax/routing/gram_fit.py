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
    """An outer view's modes and diagnostics, and the column means of its Gram matrix."""

    modes: Modes
    diagnostics: ViewDiagnostics
    means: Array


def solve(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    views = {view.name: view for view in problem.views}
    grams = {name: unwhitened(problem, view, kernels[name]) for name, view in views.items()}
    shared = gram_view(*grams[inner])
    references = {n: reference_function(problem.sample(views[n]))(views[n].rows) for n in ranks}
    outers = [(grams[name], references[name][:, 0]) for name in ranks]
    sides = solve_sides(outers, shared, list(ranks.values()))

    def readout(name: str, means: Array, coefficients: Array) -> Readout:
        sections = Sections(kernels[name].kernel, views[name].rows, shared.weights, means)
        return Readout(sections, coefficients, jnp.zeros(coefficients.shape[1], problem.dtype))

    described, pairs = {inner: describe(shared)}, {}
    for name, (modes, diagnostics, means) in zip(ranks, sides, strict=True):
        described[name] = diagnostics
        pairs[name] = SolvedPair(
            modes,
            readout(name, means, modes.outer_coefficients),
            readout(inner, shared.means, modes.inner_coefficients),
        )
    return described, pairs


def unwhitened(problem: Problem, view: View, kernel: FittedKernel) -> Unwhitened:
    sample = problem.sample(view)
    gram = kernel.gram(view.rows, view.rows, problem.dtype, reduced=True)
    return Unwhitened(gram, problem.ridge(view), sample.weights, sample.varies())


def solve_sides(
    outers: list[tuple[Unwhitened, Array]], inner: GramView, ranks: list[int]
) -> list[Side]:
    """Solve each outer view, signed to agree with the reference values that come with it."""

    def solve_side(outer: tuple[Unwhitened, Array], count: int) -> Side:
        view, reference = gram_view(*outer[0]), outer[1]
        modes = dual_modes(view, inner, count)
        centred = linalg.safe_sqrt(view.weights) * (reference - matmul(view.weights, reference))
        return Side(modes.flipped(matmul(centred, modes.covectors) < 0), describe(view), view.means)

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
