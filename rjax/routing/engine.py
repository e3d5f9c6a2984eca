"""Run a plan: fit the kernels, and hand the views to the solver that the plan chose."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rjax.kernels.fitted import FittedKernel
from rjax.numerics.checks import Valid
from rjax.numerics.control import nan_gradient_unless, nan_unless
from rjax.routing import feature_fit, gram_fit
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.methods import Method
from rjax.routing.problem import NoRidge, Problem, View
from rjax.routing.readout import Readout, SolvedPair
from rjax.routing.results import Summary
from rjax.solvers.modes import Modes, overlaps


class Solution(NamedTuple):
    """Everything by the name of its view; a pair goes by the name of its outer view."""

    kernels: dict[str, FittedKernel]
    views: dict[str, ViewDiagnostics]
    pairs: dict[str, SolvedPair]


def solve(problem: Problem, inner: str, ranks: Mapping[str, int]) -> Solution:
    """The top `ranks[name]` modes of each named view against the view `inner`."""
    problem = guarded(problem)
    kernels = fit_kernels(problem)
    solver = gram_fit.solve if problem.plan.is_dual else feature_fit.solve
    views, pairs = solver(problem, kernels, inner, ranks)
    pairs = {name: spoil(pair, problem.valid) for name, pair in pairs.items()}
    return Solution(*nan_unless(problem.valid, (kernels, views)), pairs)


def guarded(problem: Problem) -> Problem:
    """If a traced value was bad, the gradient of every view is NaN, and never a plausible 0."""
    views = tuple(
        dataclasses.replace(view, rows=nan_gradient_unless(problem.valid, view.rows))
        if jnp.issubdtype(view.rows.dtype, jnp.floating)
        else view
        for view in problem.views
    )
    return dataclasses.replace(problem, views=views)


def spoil(pair: SolvedPair, valid: Valid) -> SolvedPair:
    """Unless the input was valid and the solver succeeded, mark the modes and their scores."""
    modes = pair.modes
    valid = valid & jnp.isfinite(modes.correlations).all()
    correlations, diagnostics, *offsets = nan_unless(
        valid, (modes.correlations, modes.diagnostics, pair.outer.offsets, pair.inner.offsets)
    )
    return SolvedPair(
        modes._replace(correlations=correlations, diagnostics=diagnostics),
        dataclasses.replace(pair.outer, offsets=offsets[0]),
        dataclasses.replace(pair.inner, offsets=offsets[1]),
    )


def fit_kernels(problem: Problem) -> dict[str, FittedKernel]:
    return {view.name: fit_kernel(problem, view) for view in problem.views}


def fit_kernel(problem: Problem, view: View) -> FittedKernel:
    kernel, sample = view.options.kernel, problem.sample(view)
    unregularized = isinstance(view.options.ridge, NoRidge)
    fitted = kernel.fit_span(sample) if unregularized else kernel.fit(sample)
    return FittedKernel(fitted, view.origin, view.rows.shape[1], problem.dtype.name)


def is_trustworthy(views: Iterable[ViewDiagnostics], pairs: Iterable[Modes]) -> Array:
    flags = [view.resolved for view in views]
    flags += [m.diagnostics.converged & jnp.isfinite(m.correlations).all() for m in pairs]
    return jnp.stack(flags).all()


def summarize(
    views: Mapping[str, ViewDiagnostics], encoder: Modes, decoder: Modes, method: Method
) -> Summary:
    """The routing of two solved pairs that share H. `views` are "x", "h" and "y"."""
    return Summary(
        sigma=encoder.correlations,
        R=overlaps(encoder, decoder),
        tau=decoder.correlations,
        converged=is_trustworthy(views.values(), [encoder, decoder]),
        encoder=encoder.diagnostics,
        decoder=decoder.diagnostics,
        **views,
        method=method,
    )


def readouts(encoder: SolvedPair, decoder: SolvedPair) -> dict[str, Readout]:
    """By the names of `Scores`."""
    return {"u": encoder.outer, "w": encoder.inner, "w_tilde": decoder.inner, "v": decoder.outer}
