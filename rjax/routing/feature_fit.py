"""A problem solved by the primal solver: from feature maps and moments to modes and readouts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rjax.kernels import feature_maps
from rjax.kernels.feature_maps import Explicit, FeatureMap
from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.featurizer import COVARIATES, fit_featurizer
from rjax.routing.problem import Problem, View
from rjax.routing.readout import Readout, SolvedPair, feature_readout
from rjax.solvers import moments
from rjax.solvers.moments import Moments
from rjax.solvers.primal import FeatureView, feature_view, primal_modes
from rjax.solvers.ridge import Penalty, is_resolved


class Whitened(NamedTuple):
    features: FeatureMap
    means: Array
    view: FeatureView
    diagnostics: ViewDiagnostics

    def readout(self, coefficients: Array) -> Readout:
        return feature_readout(self.features, self.means, coefficients)


class ViewFacts(NamedTuple):
    """What whitening needs of a view, beside its moments.

    `varies` is False for a constant view. `error` is that of Fourier features, else None.
    """

    ridge: Penalty
    varies: Array
    error: Array | None


def solve(
    problem: Problem, kernels: Mapping[str, FittedKernel], inner: str, ranks: Mapping[str, int]
) -> tuple[dict[str, ViewDiagnostics], dict[str, SolvedPair]]:
    whitened, sums = whiten_views(problem, kernels, [(name, inner) for name in ranks])
    pairs = {name: solve_pair(whitened, sums, name, inner, count) for name, count in ranks.items()}
    return {name: view.diagnostics for name, view in whitened.items()}, pairs


def solve_pair(
    whitened: Mapping[str, Whitened], sums: Moments, outer: str, inner: str, count: int
) -> SolvedPair:
    first, second = whitened[outer], whitened[inner]
    noises = [w.view.noise for w in (first, second) if w.diagnostics.form == "nystrom"]
    noise = jnp.stack(noises).max() if noises else None
    modes = primal_modes(first.view, second.view, sums.covariance(outer, inner), count, noise)
    agreement = matmul(sums.covariance(f"{outer} reference", outer)[0], modes.outer_coefficients)
    modes = modes.flipped(agreement < 0)
    return SolvedPair(
        modes, first.readout(modes.outer_coefficients), second.readout(modes.inner_coefficients)
    )


def whiten_views(
    problem: Problem, kernels: Mapping[str, FittedKernel], crosses: Sequence[tuple[str, str]]
) -> tuple[dict[str, Whitened], Moments]:
    """One pass for every view's covariance, and for those of `crosses`, each (outer, inner)."""
    featurizer = fit_featurizer(problem, kernels, crosses)
    whole = problem.fold(
        lambda batch: featurizer.moments(batch.rows[0], batch.weights, batch.rows[1]),
        moments.merge,
        ({view.name: view.rows for view in problem.views}, problem.covariate_basis()),
    )
    sums = whole if problem.covariates is None else moments.given(whole, COVARIATES)
    whitened = {}
    for view in problem.views:
        features = featurizer.maps[view.name]
        facts = view_facts(problem, view, kernels[view.name], features)
        whitened[view.name] = whiten_sums(view.name, view.plan.form, features, facts, sums, whole)
    return whitened, sums


def view_facts(
    problem: Problem, view: View, kernel: FittedKernel, features: FeatureMap
) -> ViewFacts:
    sample, error = problem.sample(view), None
    if isinstance(features, Explicit) and view.plan.form == "fourier":
        error = feature_maps.gram_error(kernel.kernel, features, sample)
    return ViewFacts(problem.ridge(view), sample.varies(), error)


def whiten_sums(
    name: str, form: str, features: FeatureMap, facts: ViewFacts, sums: Moments, whole: Moments
) -> Whitened:
    """`sums` are given the covariates. A relative ridge goes by the `whole` variance."""
    means = sums.means[name]
    missed = jnp.where(facts.varies, jnp.maximum(sums.means[f"{name} missed"][0], 0), 0)
    covariance = sums.covariance(name, name)
    explained = 0 if sums is whole else jnp.trace(whole.covariance(name, name) - covariance)
    whitened = feature_view(covariance, means, missed + explained, facts.ridge, facts.varies)
    error = missed / whitened.ridge.unit / linalg.nonzero(whitened.ridge.trace)
    diagnostics = ViewDiagnostics(
        effective_dimension=whitened.dimension,
        ridge=whitened.ridge.absolute,
        relative_ridge=whitened.ridge.relative,
        resolved=is_resolved(whitened.noise) | (form == "features"),
        approximation_error=error if facts.error is None else facts.error,
        rank=whitened.rank,
        form=form,
    )
    return Whitened(features, means, whitened, diagnostics)
