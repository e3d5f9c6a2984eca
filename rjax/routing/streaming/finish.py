"""`finalize`: from the moments of a stream to its routing."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rjax.numerics.control import is_traced, nan_unless
from rjax.routing import engine
from rjax.routing.diagnostics import announce
from rjax.routing.feature_fit import ViewFacts, solve_pair, whiten_sums
from rjax.routing.problem import concrete_ridge
from rjax.routing.results import Provenance, Routing
from rjax.routing.route import checked_ranks
from rjax.routing.streaming.batches import VIEWS
from rjax.routing.streaming.drift import drift
from rjax.routing.streaming.state import State
from rjax.routing.streaming.steps import checked_state
from rjax.routing.streaming.totals import given_covariates


def finalize(state: State, *, k: int | tuple[int, int] = 8) -> Routing:
    """The routing of the rows so far. The state can go on being updated.

    If the stream is unlike the sample that `init` saw, `converged` is False, `problems()` says
    how, and an eager call warns.
    """
    routing = solve_state(state, checked_ranks(k))
    announce(routing.converged, routing.R, routing.problems)
    return routing


def solve_state(state: State, ranks: tuple[int, int]) -> Routing:
    tally = checked_state(state).tally
    if not is_traced(tally.present) and (count := int(tally.present)) < 2:
        raise ValueError(
            f"the stream has {count} rows of positive weight; a correlation needs at least 2"
        )
    if not is_traced(tally.valid) and not tally.valid:
        raise ValueError(
            "a traced step was given a bad value, or merged states with different feature maps"
        )
    return _solve(state, ranks)


@jax.jit(static_argnums=1)
def _solve(state: State, ranks: tuple[int, int]) -> Routing:
    tally, frame = state.tally, state.frame
    valid = tally.valid & (tally.present.astype(frame.dtype) >= 2)
    whole = nan_unless(valid, tally.totals.moments)
    sums = given_covariates(whole)
    # The default ridge goes by the whole stream's N, counted as `route` counts it.
    rows = jnp.maximum(tally.totals.weight, tally.present.astype(frame.dtype))
    whitened, views = {}, {}
    for name, form in zip(VIEWS, frame.forms, strict=True):
        options = state.choices.views[name]
        varies = tally.varies[name].any() | ~valid
        ridge = concrete_ridge(options.ridge, rows, None, frame.dtype)
        facts = ViewFacts(ridge, varies, frame.fourier_errors[name])
        whitened[name] = whiten_sums(name, form, frame.featurizer.maps[name], facts, sums, whole)
        moved = drift(name, whole, tally.varies[name], state.baselines[name], options, form)
        views[name] = dataclasses.replace(whitened[name].diagnostics, drift=moved)

    encoder = solve_pair(whitened, sums, "x", "h", ranks[0])
    decoder = solve_pair(whitened, sums, "y", "h", ranks[1])
    summary = engine.summarize(views, encoder.modes, decoder.modes, frame.method)
    drifted = jnp.stack([view.drift.poor for view in views.values()]).any()
    return Routing(
        **vars(dataclasses.replace(summary, converged=summary.converged & valid & ~drifted)),
        kernels=frame.kernels,
        readouts=engine.readouts(encoder, decoder),
        provenance=_provenance(state),
    )


def _provenance(state: State) -> Provenance:
    choices, reader = state.choices, state.frame.covariates
    covariates: Array | None = reader and jnp.zeros((0, reader.width), state.frame.dtype)
    return Provenance(
        h=choices.views["h"],
        y=choices.views["y"],
        method=choices.method,
        weights=None,
        seed=choices.seed,
        fingerprint=jnp.zeros(0, state.frame.dtype),
        rows=0,
        covariates=covariates,
        streamed=state.tally.rows,
    )
