"""`observe`: a new output for a routing whose encoder is already solved."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.numerics import linalg
from rjax.numerics.batches import map_batches
from rjax.numerics.checks import require_count
from rjax.numerics.collectives import sum_across
from rjax.routing import engine
from rjax.routing.covariates import regress_out
from rjax.routing.devices import across_devices
from rjax.routing.diagnostics import announce
from rjax.routing.fitted_rows import checked_routing, require_fitted
from rjax.routing.methods import Exact, Fourier, Method, Nystrom
from rjax.routing.plan import ViewPlan, as_nystrom
from rjax.routing.problem import Problem, pose, require_memory
from rjax.routing.readout import Readout
from rjax.routing.results import Routing
from rjax.routing.weights import row_shares
from rjax.solvers.ridge import Ridge


class _AsBefore:
    def __repr__(self) -> str:
        return "<as before>"


AS_BEFORE: Any = _AsBefore()


def observe(
    routing: Routing,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | None = None,
    kernel: BaseKernel | None = None,
    ridge: Ridge | None = AS_BEFORE,
) -> Routing:
    """The routing to another observable `y`, equal to `route(x, h, y)` but for the work.

    `h` must be the rows that `routing` was fitted on, in their order. `k`, `kernel` and `ridge`
    are for the new view, and default to what the old one was given.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> r = rjax.route(x, x, x, k=2, kernel=rjax.Linear())
        >>> rjax.observe(r, x, x[:, 0], k=1).R.shape
        (2, 1)
    """
    before = checked_routing(routing).provenance
    count = len(routing.tau) if k is None else require_count("k", k)
    same = require_fitted(routing, h)
    problem = pose(
        {"h": h, "y": y},
        kernel=(routing.kernels["h"], before.y.kernel if kernel is None else kernel),
        ridge=(before.h.ridge, before.y.ridge if ridge is AS_BEFORE else ridge),
        method=_for_decoder(before.method),
        weights=before.weights,
        covariates=before.covariates,
        seed=before.seed,
        dtype=routing.sigma.dtype,
    )
    problem = dataclasses.replace(problem, valid=problem.valid & same)
    require_memory(problem)
    result = _observe(routing, problem, count)
    announce(result.converged, result.R, result.problems)
    return result


def _for_decoder(method: Method | None) -> Method | None:
    if isinstance(method, Nystrom | Fourier) and not isinstance(method.m, int):
        return type(method)(method.m[1:])
    return method


@jax.jit(static_argnums=2)
def _observe(routing: Routing, problem: Problem, count: int) -> Routing:
    def fit(part: Problem, w: Readout) -> tuple[engine.Solution, Array]:
        solution = engine.solve(part, "h", {"y": count})
        return solution, _cross_covariance(part, w, solution.pairs["y"].outer)

    (kernels, views, pairs), cross = across_devices(fit, problem, routing.readouts["w"])
    modes, v, w_tilde = pairs["y"]
    encoder_holds = routing.encoder.converged & jnp.isfinite(routing.sigma).all()
    decoder_holds = engine.is_trustworthy([routing.x, routing.h, views["y"]], [modes])
    before = routing.provenance
    exact = isinstance(problem.plan.method, Exact)
    return dataclasses.replace(
        routing,
        R=cross * linalg.safe_reciprocal(modes.correlations),
        tau=modes.correlations,
        converged=encoder_holds & decoder_holds,
        decoder=modes.diagnostics,
        y=views["y"],
        method=routing.method if exact else before.method or _chosen(routing, problem),
        kernels={**routing.kernels, "y": kernels["y"]},
        readouts={**routing.readouts, "w_tilde": w_tilde, "v": v},
        provenance=dataclasses.replace(before, y=problem.views[1].options),
    )


def _chosen(routing: Routing, problem: Problem) -> Nystrom:
    """What the default chose for all three views."""
    size = len(routing.readouts["u"].coefficients)
    form = "features" if routing.x.form == "features" else "nystrom"
    return as_nystrom([ViewPlan(form, size, size), *problem.plan.views])


def _cross_covariance(problem: Problem, w: Readout, v: Readout) -> Array:
    """cov(wⱼ, vₖ) on the fitted rows, which is Rⱼₖ τₖ whichever solver found either."""
    (h, y), axes = problem.views, problem.axes
    shares = row_shares(problem.weights, problem.plan.rows, problem.dtype, axes)
    outputs = regress_out(map_batches(v, y.rows), problem.covariates, shares, axes)
    return sum_across(linalg.matmul(map_batches(w, h.rows).T * shares, outputs), axes)
