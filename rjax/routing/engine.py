"""Run a plan: fit the kernels, whiten the views and solve each pair."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rjax.kernels import feature_maps
from rjax.kernels.feature_maps import Explicit, FeatureMap, Sections
from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.batches import Batch, fold_batches
from rjax.numerics.linalg import matmul
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.plan import ViewPlan
from rjax.routing.problem import Problem, View
from rjax.routing.readout import Readout
from rjax.routing.signs import reference_function
from rjax.solvers import moments
from rjax.solvers.dual import dual_modes
from rjax.solvers.gram_view import GramView, gram_view
from rjax.solvers.modes import Modes
from rjax.solvers.moments import Moments
from rjax.solvers.primal import FeatureView, feature_view, primal_modes
from rjax.solvers.ridge import is_resolved


class SolvedPair(NamedTuple):
    modes: Modes
    outer: Readout
    inner: Readout


class Solution(NamedTuple):
    """Everything by the name of its view; a pair goes by the name of its outer view."""

    kernels: dict[str, FittedKernel]
    views: dict[str, ViewDiagnostics]
    pairs: dict[str, SolvedPair]


def solve(problem: Problem, inner: str, ranks: Mapping[str, int]) -> Solution:
    """The top `ranks[name]` modes of each named view against the view `inner`."""
    kernels = {view.name: fit_view_kernel(problem, view) for view in problem.views}
    solver = _solve_dual if problem.plan.is_dual else _solve_primal
    return Solution(kernels, *solver(problem, kernels, inner, ranks))


def is_trustworthy(views: Sequence[ViewDiagnostics], pairs: Sequence[Modes]) -> Array:
    flags = [view.resolved for view in views]
    flags += [m.diagnostics.converged & jnp.isfinite(m.correlations).all() for m in pairs]
    return jnp.stack(flags).all()


def fit_view_kernel(problem: Problem, view: View) -> FittedKernel:
    kernel = view.options.kernel.fit(problem.sample(view))
    return FittedKernel(kernel, view.origin, view.rows.shape[1], problem.dtype.name)


def whiten_gram(problem: Problem, view: View, kernel: FittedKernel) -> GramView:
    sample = problem.sample(view)
    gram = kernel.gram(view.rows, view.rows, problem.dtype, reduced=True)
    return gram_view(gram, problem.ridge(view), sample.weights, sample.varies())


def describe_gram(view: GramView, kernel: FittedKernel | None) -> ViewDiagnostics:
    return ViewDiagnostics(
        effective_dimension=view.effective_dimension(),
        ridge=view.ridge.absolute,
        relative_ridge=view.ridge.relative,
        resolved=is_resolved(view.noise),
        approximation_error=jnp.zeros_like(view.noise),
        bandwidth=None if kernel is None else _bandwidth(kernel),
        rank=None,
        form="gram",
    )


def oriented(modes: Modes, reference: Array, weights: Array) -> Modes:
    """Dual modes with the signs that give their outer scores a positive covariance."""
    centred = linalg.safe_sqrt(weights) * (reference - matmul(weights, reference))
    return modes.flipped(matmul(centred, modes.covectors) < 0)


def feature_map(problem: Problem, view: View, plan: ViewPlan, kernel: FittedKernel) -> FeatureMap:
    if plan.form == "features":
        return Explicit(kernel.kernel)
    build = feature_maps.nystrom if plan.form == "nystrom" else feature_maps.fourier
    return build(kernel.kernel, problem.sample(view), plan.size, problem.key(view))


def accumulate(
    problem: Problem, maps: Mapping[str, FeatureMap], crosses: Sequence[tuple[str, str]]
) -> Moments:
    """One pass for every view's covariance, and for those of `crosses` (outer, inner)."""
    views = {view.name: view for view in problem.views}
    references = {name: reference_function(problem.sample(views[name])) for name, _ in crosses}
    pairs = [*((name, name) for name in views), *crosses]
    pairs += [(f"{name} reference", name) for name in references]

    def summarize(batch: Batch) -> Moments:
        blocks = {f"{name} reference": f(batch.rows[name]) for name, f in references.items()}
        for name, rows in batch.rows.items():
            blocks[name], missed = maps[name].features(rows, problem.dtype)
            blocks[f"{name} missed"] = missed[:, None]
        return moments.batch_moments(blocks, batch.weights, pairs)

    rows = {name: view.rows for name, view in views.items()}
    weights = problem.sample(problem.views[0]).weights
    return fold_batches(summarize, moments.merge, rows, weights, problem.dtype)


def whiten_features(
    problem: Problem, view: View, plan: ViewPlan, kernel: FittedKernel, features: FeatureMap, sums: Moments
) -> tuple[FeatureView, ViewDiagnostics]:
    name, sample = view.name, problem.sample(view)
    varies = sample.varies()
    missed = jnp.where(varies, jnp.maximum(sums.means[f"{name} missed"][0], 0), 0)
    covariance = sums.covariance(name, name)
    whitened = feature_view(covariance, sums.means[name], missed, problem.ridge(view), varies)
    error = missed / whitened.ridge.unit / linalg.nonzero(whitened.ridge.trace)
    if isinstance(features, Explicit) and plan.form == "fourier":
        error = feature_maps.gram_error(kernel.kernel, features, sample)
    return whitened, ViewDiagnostics(
        effective_dimension=whitened.dimension,
        ridge=whitened.ridge.absolute,
        relative_ridge=whitened.ridge.relative,
        resolved=is_resolved(whitened.noise) | (plan.form == "features"),
        approximation_error=error,
        bandwidth=_bandwidth(kernel),
        rank=whitened.rank,
        form=plan.form,
    )


def _bandwidth(kernel: FittedKernel) -> Array | None:
    return None if kernel.bandwidth is None else jnp.asarray(kernel.bandwidth, kernel.dtype)


def _solve_dual(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    views = {view.name: view for view in problem.views}
    whitened = {name: whiten_gram(problem, view, kernels[name]) for name, view in views.items()}

    def readout(name: str, coefficients: Array) -> Readout:
        sections = Sections(kernels[name].kernel, views[name].rows, whitened[name].means)
        offsets = jnp.zeros(coefficients.shape[1], problem.dtype)
        return Readout(sections, whitened[name].expansion(coefficients), offsets)

    pairs = {}
    for name, count in ranks.items():
        reference = reference_function(problem.sample(views[name]))(views[name].rows)[:, 0]
        modes = dual_modes(whitened[name], whitened[inner], count)
        modes = oriented(modes, reference, whitened[name].weights)
        pairs[name] = SolvedPair(
            modes, readout(name, modes.outer_coefficients), readout(inner, modes.inner_coefficients)
        )
    return {name: describe_gram(whitened[name], kernels[name]) for name in views}, pairs


def _solve_primal(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    planned = list(zip(problem.views, problem.plan.views, strict=True))
    maps = {view.name: feature_map(problem, view, plan, kernels[view.name]) for view, plan in planned}
    sums = accumulate(problem, maps, [(name, inner) for name in ranks])
    whitened, described = {}, {}
    for view, plan in planned:
        whitened[view.name], described[view.name] = whiten_features(
            problem, view, plan, kernels[view.name], maps[view.name], sums
        )

    def readout(name: str, coefficients: Array) -> Readout:
        return Readout(*maps[name].expand(coefficients), matmul(sums.means[name], coefficients))

    pairs = {}
    for name, count in ranks.items():
        modes = primal_modes(whitened[name], whitened[inner], sums.covariance(name, inner), count)
        agreement = matmul(sums.covariance(f"{name} reference", name)[0], modes.outer_coefficients)
        modes = modes.flipped(agreement < 0)
        pairs[name] = SolvedPair(
            modes, readout(name, modes.outer_coefficients), readout(inner, modes.inner_coefficients)
        )
    return described, pairs
