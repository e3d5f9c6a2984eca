"""A problem solved by the primal solver: from feature maps and moments to modes and readouts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rjax.kernels import feature_maps
from rjax.kernels.feature_maps import Explicit, FeatureMap
from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.batches import Batch, fold_batches
from rjax.numerics.linalg import matmul
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.problem import Problem, View
from rjax.routing.readout import Readout, SolvedPair
from rjax.routing.signs import reference_function
from rjax.solvers import moments
from rjax.solvers.moments import Moments
from rjax.solvers.primal import FeatureView, feature_view, primal_modes
from rjax.solvers.ridge import is_resolved

_COVARIATES = "the covariates"


class Whitened(NamedTuple):
    features: FeatureMap
    means: Array
    view: FeatureView
    diagnostics: ViewDiagnostics

    @property
    def noise(self) -> Array:
        return jnp.where(self.diagnostics.form == "nystrom", self.view.noise, 0)

    def readout(self, coefficients: Array) -> Readout:
        return Readout(*self.features.expand(coefficients), matmul(self.means, coefficients))


def solve(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    whitened, sums = whiten_views(problem, kernels, [(name, inner) for name in ranks])
    pairs = {}
    for name, count in ranks.items():
        outer, shared = whitened[name], whitened[inner]
        noise = jnp.maximum(outer.noise, shared.noise)
        modes = primal_modes(outer.view, shared.view, sums.covariance(name, inner), count, noise)
        agreement = matmul(sums.covariance(f"{name} reference", name)[0], modes.outer_coefficients)
        modes = modes.flipped(agreement < 0)
        pairs[name] = SolvedPair(
            modes, outer.readout(modes.outer_coefficients), shared.readout(modes.inner_coefficients)
        )
    return {name: view.diagnostics for name, view in whitened.items()}, pairs


def whiten_views(
    problem: Problem, kernels: Mapping[str, FittedKernel], crosses: Sequence[tuple[str, str]]
) -> tuple[dict[str, Whitened], Moments]:
    """One pass for every view's covariance, and for those of `crosses`, each (outer, inner)."""
    maps = {view.name: _feature_map(problem, view, kernels[view.name]) for view in problem.views}
    whole = _accumulate(problem, maps, crosses)
    sums = whole if problem.covariates is None else moments.given(whole, _COVARIATES)
    return {
        v.name: _whiten(problem, v, kernels[v.name], maps[v.name], sums, whole)
        for v in problem.views
    }, sums


def _feature_map(problem: Problem, view: View, kernel: FittedKernel) -> FeatureMap:
    if view.plan.form == "features":
        return Explicit(kernel.kernel)
    build = feature_maps.nystrom if view.plan.form == "nystrom" else feature_maps.fourier
    return build(kernel.kernel, problem.sample(view), view.plan.size, problem.key(view))


def _accumulate(
    problem: Problem, maps: Mapping[str, FeatureMap], crosses: Sequence[tuple[str, str]]
) -> Moments:
    views = {view.name: view for view in problem.views}
    references = {name: reference_function(problem.sample(views[name])) for name, _ in crosses}
    pairs = [*((name, name) for name in views), *crosses]
    pairs += [(f"{name} reference", name) for name in references]
    basis = problem.covariate_basis()
    if basis is not None:
        pairs += [(_COVARIATES, name) for name in dict.fromkeys(a for a, _ in pairs)]

    def summarize(batch: Batch) -> Moments:
        given, covariates = batch.rows
        blocks = {f"{name} reference": f(given[name]) for name, f in references.items()}
        if covariates is not None:
            blocks[_COVARIATES] = covariates
        for name, rows in given.items():
            blocks[name], missed = maps[name].features(rows, problem.dtype)
            blocks[f"{name} missed"] = missed[:, None]
        return moments.batch_moments(blocks, batch.weights, pairs)

    rows = {name: view.rows for name, view in views.items()}
    return fold_batches(summarize, moments.merge, (rows, basis), problem.shares(), problem.dtype)


def _whiten(
    problem: Problem,
    view: View,
    kernel: FittedKernel,
    features: FeatureMap,
    sums: Moments,
    whole: Moments,
) -> Whitened:
    """`sums` are given the covariates. A relative ridge goes by the `whole` variance."""
    name, form, sample = view.name, view.plan.form, problem.sample(view)
    varies, means = sample.varies(), sums.means[name]
    missed = jnp.where(varies, jnp.maximum(sums.means[f"{name} missed"][0], 0), 0)
    covariance = sums.covariance(name, name)
    explained = 0 if sums is whole else jnp.trace(whole.covariance(name, name) - covariance)
    whitened = feature_view(covariance, means, missed + explained, problem.ridge(view), varies)
    error = missed / whitened.ridge.unit / linalg.nonzero(whitened.ridge.trace)
    if isinstance(features, Explicit) and form == "fourier":
        error = feature_maps.gram_error(kernel.kernel, features, sample)
    diagnostics = ViewDiagnostics(
        effective_dimension=whitened.dimension,
        ridge=whitened.ridge.absolute,
        relative_ridge=whitened.ridge.relative,
        resolved=is_resolved(whitened.noise) | (form == "features"),
        approximation_error=error,
        rank=whitened.rank,
        form=form,
    )
    return Whitened(features, means, whitened, diagnostics)
