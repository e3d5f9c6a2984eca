"""`observe`: a new output for a routing whose encoder is already solved."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.kernels.rows import as_view
from rjax.numerics import linalg
from rjax.numerics.batches import Batch, sum_batches
from rjax.numerics.checks import evaluate_now, require, require_count
from rjax.routing import engine
from rjax.routing.diagnostics import announce
from rjax.routing.fingerprint import fingerprint, matches
from rjax.routing.methods import Exact, Fourier, Method, Nystrom
from rjax.routing.problem import Problem, pose, require_memory
from rjax.routing.results import Routing
from rjax.solvers.ridge import Ridge


class _AsBefore:
    def __repr__(self) -> str:
        return "<as before>"


_AS_BEFORE: Any = _AsBefore()


def observe(
    routing: Routing,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | None = None,
    kernel: BaseKernel | None = None,
    ridge: Ridge | None = _AS_BEFORE,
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
    if not isinstance(routing, Routing) or routing.sigma.ndim != 1:
        raise ValueError("routing must be one result of route, not a summary or a batch")
    before = routing.provenance
    count = len(routing.tau) if k is None else require_count("k", k)
    if len(as_view("h", h)) != before.rows:
        raise ValueError(
            f"h must be the {before.rows} fitted rows, not {len(as_view('h', h))} rows"
        )
    problem = pose(
        {"h": h, "y": y},
        kernel=(routing.kernels["h"], before.y.kernel if kernel is None else kernel),
        ridge=(before.h.ridge, before.y.ridge if ridge is _AS_BEFORE else ridge),
        method=_for_decoder(before.method),
        weights=before.weights,
        seed=before.seed,
    )
    if problem.dtype != routing.sigma.dtype:
        problem = dataclasses.replace(problem, dtype=routing.sigma.dtype)
    same = require(
        evaluate_now(_is_fitted, (problem, before.fingerprint)),
        "h is not the rows that the routing was fitted on, in their order",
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


@jax.jit
def _is_fitted(given: tuple[Problem, jax.Array]) -> jax.Array:
    problem, expected = given
    return matches(expected, fingerprint(problem.sample(problem.views[0])))


@functools.partial(jax.jit, static_argnums=2)
def _observe(routing: Routing, problem: Problem, count: int) -> Routing:
    kernels, views, pairs = engine.solve(problem, "h", {"y": count})
    modes, v, w_tilde = pairs["y"]
    h, y = problem.views

    # Rⱼₖ = cov(wⱼ, vₖ) / τₖ on the fitted rows, whichever solver found either.
    def covariance(batch: Batch) -> jax.Array:
        w = routing.readouts["w"](batch.rows[0])
        return linalg.matmul(w.T * batch.weights, v(batch.rows[1]))

    cross = sum_batches(covariance, (h.rows, y.rows), problem.shares(), problem.dtype)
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
        method=routing.method if exact else before.method or problem.plan.method,
        kernels={**routing.kernels, "y": kernels["y"]},
        readouts={**routing.readouts, "w_tilde": w_tilde, "v": v},
        provenance=dataclasses.replace(before, y=y.options),
    )
