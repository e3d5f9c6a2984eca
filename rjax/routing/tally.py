"""What a stream holds: its frozen features, and the running sums of its batches."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from rjax.inputs.arguments import Valid
from rjax.inputs.batches import Arrays, pieces, views_of
from rjax.inputs.rows import Rows, checked_rows
from rjax.inputs.views import Expected, checked_view
from rjax.numerics.backend import compiled, eager, is_traced, xp
from rjax.numerics.batches import Batch, fold_batches, shared_batch_rows
from rjax.numerics.derivatives import nan_gradient_unless
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import sum_across
from rjax.routing import definition, statistics
from rjax.routing.options import (
    Options,
    Plan,
)
from rjax.routing.statistics import FittedView
from rjax.solvers import moments
from rjax.solvers.moments import COVARIATES, Moments
from rjax.solvers.totals import Count, Totals, in_units


@pytree
class Frame:
    """What was fitted to the sample, and then frozen.

    Attributes:
        anchors: One row of each view.
        covariates: How they are read, if there are any.
        names: The views, in the order that they were given.
    """

    views: dict[str, FittedView]
    anchors: dict[str, Array]
    covariates: Expected | None
    options: Options
    names: tuple[str, ...] = static()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.views["x"].kernel.dtype)

    @property
    def columns(self) -> dict[str, tuple[str, ...] | None]:
        return {name: view.kernel.columns for name, view in self.views.items()}


@pytree
class Tally:
    """Sums over the rows so far. `present` counts those of positive weight.

    `varies` says in which columns any differed from the anchor; `valid`, that no value was bad.
    """

    totals: Totals
    rows: Count
    present: Count
    varies: dict[str, Array]
    valid: Array

    def joined(self, other: "Tally") -> "Tally":
        return Tally(
            self.totals.plus(other.totals.moments, other.totals.unit),
            self.rows + other.rows,
            self.present + other.present,
            {name: flag | other.varies[name] for name, flag in self.varies.items()},
            self.valid & other.valid,
        )


@eager
def tally_batch(
    frame: Frame, tally: Tally | None, batch: Arrays, first_row: int, size: int | None = None
) -> Tally:
    if ("covariates" in batch) != (frame.covariates is not None):
        raise ValueError("covariates must be given with the sample and every batch, or with none")
    if (names := set(views_of(batch))) != set(frame.names):
        raise ValueError(
            f"the batch has the views {', '.join(sorted(names))}, and the sample had "
            + ", ".join(sorted(frame.names))
        )
    expected = {name: frame.views[name].kernel.expected() for name in frame.names}
    for offset, count, piece in pieces(batch, size):
        rows = stream_rows(piece, expected, frame.covariates, frame.dtype, first_row + offset)
        if tally is not None and not is_traced(tally):
            jax.block_until_ready(tally.valid)  # each batch that is queued holds its rows
        part = _tally(frame, rows, count)
        tally = part if tally is None else join_tallies(tally, part, True)
    assert tally is not None
    return tally


def stream_rows(
    piece: Arrays,
    expected: dict[str, Expected],
    covariates: Expected | None,
    dtype: Any,
    first: int,
) -> Rows:
    """The checked rows of one piece, measured from the origins of the stream."""
    views, weights = {name: piece[name] for name in expected}, piece["weights"]
    rows = checked_rows(
        views, expected, weights=weights, dtype=dtype, to_fit=False, first_row=first
    ).but(layout=None)
    if covariates is None:
        return rows
    table, _, valid = checked_view("covariates", piece["covariates"], covariates, start=first)
    return rows.but(covariates=table, valid=rows.valid & valid)


@compiled()
def _tally(frame: Frame, rows: Rows, count: int) -> Tally:
    def sum_up(rows: Rows, frame: Frame) -> tuple[Totals, Array, dict[str, Array]]:
        assert rows.weights is not None
        aligned = nan_gradient_unless(rows.valid, (rows.views, rows.covariates))
        weights, unit = in_units(nan_gradient_unless(rows.valid, rows.weights), rows.axes)
        summarize, size = functools.partial(_summarize, frame), shared_batch_rows(len(weights))
        sums, differs = fold_batches(
            summarize, _merge, aligned, weights, rows.dtype, rows.axes, limit=size
        )
        present = sum_across(xp.count_nonzero(rows.weights), rows.axes)
        return Totals.of(sums, unit), present, {name: each > 0 for name, each in differs.items()}

    plan = Plan(2**62, {name: view.plan for name, view in frame.views.items()})
    totals, present, varies = definition.run(sum_up, rows, plan, frame)
    return Tally(totals, Count.of(count), Count.of(present), varies, xp.asarray(rows.valid))


def _summarize(frame: Frame, batch: Batch) -> tuple[Moments, dict[str, Array]]:
    """The moments of a batch, and by column whether a row that counts differs from the anchor."""
    (views, covariates), weights = batch.rows, batch.weights
    covariates = None if covariates is None else covariates.astype(weights.dtype)
    sums, blocks = statistics.batch_moments(frame.views, views, covariates, weights)
    if covariates is not None:
        sums = moments.union([sums, moments.gather(blocks, weights, [(COVARIATES, COVARIATES)])])
    differs = {}
    for name, anchor in frame.anchors.items():
        common = anchor.dtype if anchor.dtype == views[name].dtype else weights.dtype
        unlike = xp.asarray(views[name], common) != xp.asarray(anchor, common)
        differs[name] = (unlike & (weights[:, None] > 0)).any(0).astype(np.int32)
    return sums, differs


def _merge(first: tuple, second: tuple) -> tuple[Moments, dict[str, Array]]:
    return moments.merge(first[0], second[0]), jax.tree.map(xp.maximum, first[1], second[1])


@compiled()
def join_tallies(first: Tally, second: Tally, same: Valid) -> Tally:
    return first.joined(dataclasses.replace(second, valid=second.valid & same))
