"""`update` and `merge`: add rows to a state, or add two states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.numerics import checks
from rjax.numerics.arguments import namespace
from rjax.numerics.batches import Batch, fold_batches
from rjax.numerics.checks import Valid
from rjax.numerics.collectives import Axes, sum_across
from rjax.numerics.control import is_traced, nan_gradient_unless
from rjax.numerics.shards import RowSplit, find_split, on_shards
from rjax.routing.streaming.batches import VIEWS, Rows, as_rows, counting_from, length, padded
from rjax.routing.streaming.state import Frame, State, Tally
from rjax.routing.streaming.totals import Count, Totals, in_units, no_totals, with_covariates
from rjax.routing.weights import require_weights
from rjax.solvers import moments
from rjax.solvers.moments import Moments

_OTHER_FEATURES = (
    "these states have different feature maps or options, so their moments cannot be added; "
    "start both from one result of init"
)


def update(
    state: State,
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> State:
    """The state with a batch added. It may have any number of rows, or none.

    A bad value raises, naming its view and its row in the batch. If it is traced, `finalize` gives
    NaN and `converged=False`.
    """
    rows = as_rows({"x": x, "h": h, "y": y, "weights": weights, "covariates": covariates})
    tally = add_rows(checked_state(state).frame, state.tally, rows)
    return dataclasses.replace(state, tally=tally)


def merge(first: State, second: State) -> State:
    """The state of two streams together. Both must come from the same `init`.

    If they do not, it raises. If they are traced, `finalize` gives NaN and `converged=False`.
    """
    fixed = [(state.frame, state.choices) for state in map(checked_state, (first, second))]
    same = checks.require(_are_equal(*fixed), _OTHER_FEATURES)
    return dataclasses.replace(first, tally=_join(first.tally, second.tally, same))


def checked_state(state: Any) -> State:
    if not isinstance(state, State):
        raise ValueError(f"state must come from stream.init, not be a {type(state).__name__}")
    if state.tally.valid.ndim:
        raise ValueError("state is a batch of states; vmap over it")
    return state


def add_rows(frame: Frame, tally: Tally, rows: Rows, size: int | None = None) -> Tally:
    """`size` is the length to pad to; None is the next power of two."""
    if length(rows) and ("covariates" in rows) != (frame.covariates is not None):
        raise ValueError("covariates must be given with the sample and every batch, or with none")
    for start, count, piece in padded(rows, size):
        accepted, valid = {}, True
        with counting_from(start):
            for name, kernel in (*frame.kernels.items(), ("covariates", frame.covariates)):
                if kernel is not None:
                    accepted[name], view_valid = kernel.accept(name, piece[name])
                    valid &= view_valid
            accepted["weights"], weights_valid = piece_weights(piece, count, frame.dtype)
        _wait_for(tally.valid)
        tally = _add(frame, tally, accepted, count, valid & weights_valid, find_split(accepted))
    return tally


def piece_weights(piece: Rows, count: int, dtype: np.dtype) -> tuple[Array | np.ndarray, Valid]:
    """The weights of a piece whose first `count` rows are real. They may all be 0."""
    real = np.arange(length(piece)) < count
    if "weights" not in piece:
        return real.astype(dtype), True
    with np.errstate(over="ignore"):
        weights = piece["weights"].astype(dtype)
    valid = require_weights(weights)
    return weights if real.all() else np.where(real, weights, 0), valid


def _wait_for(earlier: Array) -> None:
    """Keep at most one batch in flight: each that is queued holds its rows."""
    if not is_traced(earlier):
        earlier.block_until_ready()


def empty_tally(frame: Frame, valid: Valid) -> Tally:
    rows = dict(frame.anchors)
    if frame.covariates is not None:
        rows["covariates"] = jnp.zeros((1, frame.covariates.width), frame.dtype)
    like = jax.eval_shape(_summarize, frame, rows, np.ones(1, frame.dtype))[0]
    varies = {name: jnp.zeros(frame.kernels[name].width, bool) for name in VIEWS}
    return Tally(no_totals(like), Count.of(0), Count.of(0), varies, jnp.asarray(valid))


@jax.jit(static_argnums=5)
def _add(
    frame: Frame, tally: Tally, rows: Rows, count: int, valid: Valid, split: RowSplit | None
) -> Tally:
    totals, present, varies = on_shards(_sum_up, split, rows, frame, valid)
    return tally.joined(Tally(totals, Count.of(count), present, varies, jnp.asarray(valid)))


def _sum_up(
    axes: Axes, rows: Rows, frame: Frame, valid: Valid
) -> tuple[Totals, Count, dict[str, Array]]:
    rows = {
        name: nan_gradient_unless(valid, a) if jnp.issubdtype(a.dtype, jnp.floating) else a
        for name, a in rows.items()
    }
    present = sum_across(jnp.count_nonzero(rows["weights"]), axes)
    weights, unit = in_units(rows.pop("weights"), axes)

    def summarize(batch: Batch) -> tuple[Moments, dict[str, Array]]:
        return _summarize(frame, batch.rows, batch.weights)

    def combine(first: Any, second: Any) -> tuple[Moments, dict[str, Array]]:
        return moments.merge(first[0], second[0]), jax.tree.map(jnp.maximum, first[1], second[1])

    sums, differs = fold_batches(summarize, combine, rows, weights, frame.dtype, axes)
    varies = {name: weight > 0 for name, weight in differs.items()}
    return Totals(sums, jax.tree.map(jnp.zeros_like, sums), unit), Count.of(present), varies


def _summarize(frame: Frame, rows: Rows, weights: Array) -> tuple[Moments, dict[str, Array]]:
    """The moments of a batch, and by column the heaviest weight that differs from the anchor."""
    views = {name: rows[name] for name in VIEWS}
    covariates = rows["covariates"].astype(weights.dtype) if "covariates" in rows else None
    sums = frame.featurizer.moments(views, weights, covariates)
    differs = {}
    for name, anchor in frame.anchors.items():
        common = anchor.dtype if anchor.dtype == views[name].dtype else weights.dtype
        unlike = views[name].astype(common) != anchor.astype(common)
        differs[name] = jnp.where(unlike, jax.lax.stop_gradient(weights)[:, None], 0).max(0)
    return with_covariates(sums, covariates, weights), differs


@jax.jit
def _join(first: Tally, second: Tally, same: Valid) -> Tally:
    return first.joined(dataclasses.replace(second, valid=second.valid & same))


def _are_equal(first: Any, second: Any) -> Valid:
    if jax.tree.structure(first) != jax.tree.structure(second):
        return False
    leaves = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    pairs = [(a, b) for a, b in leaves if a is not b]
    if any(a.shape != b.shape or a.dtype != b.dtype for a, b in pairs):
        return False
    return checks.all_of(namespace(pair).array_equal(*pair) for pair in pairs)
