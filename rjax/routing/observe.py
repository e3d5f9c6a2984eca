"""`observe`: a new output for a routing whose encoder is already solved."""

import dataclasses
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import require_count
from rjax.inputs.rows import Rows, checked_rows
from rjax.kernels.base import BaseKernel
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.sharding import sum_across
from rjax.routing.covariates import regress_out
from rjax.routing.definition import fingerprint, modes, run, whitened_views
from rjax.routing.diagnostics import announced
from rjax.routing.fitted_rows import checked_routing, fitted_rows
from rjax.routing.landmarks import refined
from rjax.routing.options import (
    DEFAULT_KERNEL,
    Exact,
    Method,
    Options,
    Plan,
    ViewPlan,
    method_of,
    plan_for,
    require_memory,
)
from rjax.routing.readout import Readout
from rjax.routing.results import CCA, Routing
from rjax.solvers.interface import Ridge


class _AsBefore:
    def __repr__(self) -> str:
        return "<as before>"


AS_BEFORE: Any = _AsBefore()


@eager
def observe(
    routing: Routing,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | None = None,
    kernel: BaseKernel | None = None,
    ridge: Ridge | None = AS_BEFORE,
    mask: ArrayLike | None = None,
) -> Routing:
    """The routing to another observable, equal to `route(x, h, y)` but for the work.

    Args:
        routing: A result of `route`.
        h: The rows that it was fitted on, in their order.
        y: The new observable on those rows.
        k, kernel, ridge: For the new view. Each defaults to what the old one was given, and after a
            causal routing the kernel to `RBF()`.
        mask: That of the fit, which is remembered if it is not given.

    Returns:
        A `Routing` with the same encoder.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> r = rjax.route(x, x, x, k=2, kernel=rjax.Linear())
        >>> rjax.observe(r, x, x[:, 0], k=1).R.shape
        (2, 1)
    """
    count = len(checked_routing(routing).tau) if k is None else require_count("k", k)
    fitted = fitted_rows(routing, {"h": h}, mask)
    rows, options = with_output(routing, fitted, "y", y, kernel, ridge)

    def solve(options: Options) -> Routing:
        require_memory(rows, plan_for(rows, options))
        return _observe(routing, rows, options, count)

    return announced(refined(solve, rows, options, lambda found: [("yh", found.decoder)]))


def with_output(
    routing: Routing, fitted: Rows, name: str, data: Any, kernel: BaseKernel | None, ridge: Any
) -> tuple[Rows, Options]:
    """The fitted H beside a new "y", and the routing's options with those for the new view."""
    options = routing.provenance.options
    kernel = kernel or (DEFAULT_KERNEL if options.is_causal else options.kernels["y"])
    options = options.using("y", kernel, options.ridges["y"] if ridge is AS_BEFORE else ridge)
    if routing.h.form == "nystrom" and options.method is None:
        # A causal fit, or one saved under other defaults, may have had another H than this would.
        count, planned = (
            len(routing.readouts["w"].coefficients),
            plan_for(fitted.only(h="h"), options),
        )
        if planned.views["h"].size != count:
            options = options.but(landmarks=tuple((dict(options.landmarks) | {"h": count}).items()))
    new = checked_rows(
        {name: data}, {name: kernel.expected()}, mask=fitted.layout, dtype=fitted.dtype
    )
    rows = fitted.only(h="h").with_view("y", new.views[name], new.origins[name], new.names[name])
    return rows.but(valid=fitted.valid & new.valid), options


@compiled(3)
def _observe(routing: Routing, rows: Rows, options: Options, count: int) -> Routing:
    def fit(rows: Rows, options: Options, w: Readout) -> tuple[CCA, Array]:
        views = whitened_views(rows, options)
        decoder = modes(views["y"], views["h"], count).result
        # cov(wⱼ, vₖ) on the fitted rows is Rⱼₖ τₖ, whichever solver found either.
        shares, v = rows.all_shares(), map_batches(decoder.readouts["a"], rows.views["y"])
        v = regress_out(v, rows.covariates, shares, rows.axes)
        cross = sum_across(linalg.matmul(map_batches(w, rows.views["h"]).T * shares, v), rows.axes)
        return decoder, cross * linalg.safe_reciprocal(decoder.correlations)

    frozen = options.but(kernels=options.kernels | {"h": routing.kernels["h"]})
    plan = plan_for(rows, frozen)
    decoder, overlaps = run(fit, rows, plan, frozen, routing.readouts["w"])
    found = Routing.of(_encoder(routing), decoder, overlaps, _method(routing, options, plan))
    marks = dict(routing.provenance.outer_fingerprints)
    if marks:
        marks["y"] = fingerprint(rows.only(h="y").but(covariates=None))
    provenance = dataclasses.replace(routing.provenance, options=options, outer_fingerprints=marks)
    return dataclasses.replace(found, provenance=provenance)


def _encoder(routing: Routing) -> CCA:
    solved = (
        routing.encoder.converged
        & ~routing.encoder.too_few_landmarks
        & xp.isfinite(routing.sigma).all()
    )
    kernels, readouts = routing.kernels, routing.readouts
    return CCA(
        routing.sigma,
        solved & routing.x.is_sound & routing.h.is_sound,
        routing.encoder,
        routing.x,
        routing.h,
        routing.method,
        {"a": kernels["x"], "b": kernels["h"]},
        {"a": readouts["u"], "b": readouts["w"]},
    )


def _method(routing: Routing, options: Options, plan: Plan) -> Method:
    """What `route` would report for all three views."""
    views = [plan.views["h"], plan.views["y"]]
    if isinstance(method_of(views), Exact):
        return routing.method
    size = len(routing.readouts["u"].coefficients)
    form = "features" if routing.x.form == "features" else "nystrom"
    return options.method or method_of([ViewPlan(form, size, size), *views])
