"""The steps of a stream: freeze features on a sample, add up their moments, and solve them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, all_of, checked_ranks, namespace, require
from rjax.inputs.batches import Arrays, Seen, as_batch, holds_gradients, label_of, length, views_of
from rjax.inputs.reservoir import SAMPLE_ROWS
from rjax.inputs.rows import Rows
from rjax.inputs.tables import Names
from rjax.inputs.views import SHIFTABLE, Expected, checked_view
from rjax.kernels.sample import Sample
from rjax.numerics import backend
from rjax.numerics.backend import compiled, eager, is_traced, xp
from rjax.numerics.derivatives import nan_unless, stop_gradient
from rjax.numerics.pytree import pytree
from rjax.routing import definition, statistics
from rjax.routing.diagnostics import announced
from rjax.routing.drift import Baseline, baseline, drift
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    Plan,
    RidgeOption,
    checked_options,
    method_of,
    require_memory,
    role_of,
    stream_plan,
)
from rjax.routing.results import Provenance, Routing
from rjax.routing.tally import Frame, Tally, join_tallies, tally_batch

Views = ArrayLike | dict[Any, ArrayLike]


@pytree
class State:
    """A stream so far: frozen feature maps, and the moments of the rows that were added.

    It is an immutable pytree whose size does not depend on the number of rows. Its fields are
    internal.
    """

    tally: Tally
    frame: Frame
    baselines: dict[str, Baseline]

    def __repr__(self) -> str:
        rows = self.tally.rows.low
        known = isinstance(rows, Array) and not is_traced(rows) and not rows.ndim
        method = method_of([self.frame.views[name].plan for name in self.frame.names])
        return f"State(rows={self.rows if known else rows}, method={method})"

    @property
    def rows(self) -> int:
        """The number of rows that were added, whatever their weight. For a concrete state."""
        return int(self.tally.rows)


def init(
    x: ArrayLike,
    h: Views,
    y: Views | None = None,
    *,
    gradients: Views | None = None,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> State:
    """Start a stream, with bandwidths and landmarks chosen from a sample as `route` would.

    Args:
        x, h, y: The sample. `h` and `y` may each be a dict of views.
        gradients: For a causal routing, beside `y` or in its place: as for `causal.route`, for each
            view of `h`.
        kernel, ridge, method, mask, weights, covariates, key: As for `route`, but `method=None` is
            exact only for finite features, and `covariates` are floats.

    Returns:
        An empty `State`. Pass the sample to `update` too, if it is part of the stream.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> rjax.stream.init(x, x, x, method=rjax.Nystrom(16))
        State(rows=0, method=Nystrom(m=16))
    """
    given, seen = {"mask": mask, "weights": weights, "covariates": covariates}, Seen()
    sample = as_batch({"x": x, "h": h, "y": y, "gradients": gradients, **given}, seen)
    return start(sample, checked_options(kernel, ridge, method, key), seen.columns)


def update(
    state: State,
    x: ArrayLike,
    h: Views,
    y: Views | None = None,
    *,
    gradients: Views | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
) -> State:
    """Add a batch to a stream.

    Args:
        state: From `init`, `update` or `merge`.
        x, h, y, gradients, mask, weights, covariates: Laid out like the sample, with any number of
            rows.

    Returns:
        The state with these rows added.

    Raises:
        ValueError: For a bad value, naming its view and its row in the batch. If it is traced,
            `finalize` gives NaN and `converged=False`.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> rjax.stream.update(rjax.stream.init(x, x, x), x[:7], x[:7], x[:7]).rows
        7
    """
    given = {"mask": mask, "weights": weights, "covariates": covariates}
    seen = Seen(_checked(state).frame.columns)
    return add_batch(
        state, as_batch({"x": x, "h": h, "y": y, "gradients": gradients, **given}, seen)
    )


def merge(first: State, second: State) -> State:
    """Join two streams, such as those of two workers.

    Args:
        first, second: States that come from the same `init`.

    Returns:
        The state of all their rows.

    Raises:
        ValueError: If their feature maps or options differ. If they are traced, `finalize` gives
            NaN and `converged=False`.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> state = rjax.stream.update(rjax.stream.init(x, x, x), x, x, x)
        >>> rjax.stream.merge(state, state).rows
        200
    """
    same = require(
        _are_equal(_checked(first).frame, _checked(second).frame),
        "these states have different feature maps or options, so their moments cannot be added; "
        "start both from one result of init",
    )
    return dataclasses.replace(first, tally=join_tallies(first.tally, second.tally, same))


def finalize(state: State, *, k: int | tuple[int, int] = 8) -> Any:
    """Solve a stream as far as it has come. The state can go on being updated.

    Args:
        state: From `update` or `merge`.
        k: As for `route`.

    Returns:
        A `Routing`; or if `h` or `y` was a dict of views, one for each (h name, y name), where a
        causal one has the y name "gradients". If the stream is unlike its sample, `converged` is
        False, and an eager call warns.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> state = rjax.stream.init(x, x, x, kernel=rjax.Linear(), ridge=0)
        >>> r = rjax.stream.finalize(rjax.stream.update(state, x, x, x), k=2)
        >>> print(np.asarray(r.sigma).round(3))
        [1. 1.]
    """
    ranks, tally = checked_ranks(k), _checked(state).tally
    if not is_traced(tally.present) and (count := int(tally.present)) < 2:
        raise ValueError(
            f"the stream has {count} rows of positive weight; a correlation needs at least 2"
        )
    if not is_traced(tally.valid) and not tally.valid:
        raise ValueError(
            "a traced step was given a bad value, or merged states with different feature maps"
        )
    found, pairs = _solve(state, ranks), _pairs(state.frame)
    if len(pairs) == 1 and "[" not in "".join(pairs[0]):
        return announced(found[pairs[0]])
    return {
        (label_of(h), "gradients" if holds_gradients(y) else label_of(y)): announced(found[h, y])
        for h, y in pairs
    }


def sample_size(options: Options) -> int:
    """Rows enough to choose the landmarks from."""
    sizes = [np.max(getattr(options.method, "m", 0)), *dict(options.landmarks).values()]
    return max(SAMPLE_ROWS, 4 * int(max(sizes)))


@eager
def start(sample: Arrays, options: Options, columns: Mapping[str, Any]) -> State:
    rows = options.read(views_of(sample), weights=sample.get("weights"))
    names = {
        name: dataclasses.replace(own or Names(), columns=columns[name])
        if columns.get(name)
        else own
        for name, own in rows.names.items()
    }
    rows = rows.but(names=names, layout=None)
    plan = _plan(rows, options)
    require_memory(rows, plan)
    frame = dataclasses.replace(_freeze(rows, options), names=tuple(rows.views))
    if "covariates" in sample:
        table, origin, _ = checked_view("covariates", sample["covariates"], SHIFTABLE, rows.dtype)
        frame = dataclasses.replace(frame, covariates=Expected(origin, table.shape[1]))
    return _empty(frame, tally_batch(frame, None, sample, 0), rows.valid & options.valid)


def add_batch(state: State, batch: Arrays, first_row: int = 0, size: int | None = None) -> State:
    """Errors count rows from `first_row`. XLA pads the batch to `size`, or to a power of two."""
    if not length(batch):
        return state
    return dataclasses.replace(
        state, tally=tally_batch(state.frame, state.tally, batch, first_row, size)
    )


def _checked(state: Any) -> State:
    if not isinstance(state, State):
        raise ValueError(f"state must come from stream.init, not be a {type(state).__name__}")
    if state.tally.valid.ndim:
        raise ValueError("state is a batch of states; vmap over it")
    return state


def _plan(rows: Rows, options: Options) -> Plan:
    return stream_plan(len(rows), {n: view.shape[1] for n, view in rows.views.items()}, options)


def _pairs(frame: Frame) -> list[tuple[str, str]]:
    layers, outputs = ([n for n in frame.names if role_of(n) == role] for role in "hy")
    return [(h, y) for h in layers for y in outputs if y in statistics.partners_of(h, frame.views)]


@compiled()
def _freeze(rows: Rows, options: Options) -> Frame:
    def fit(rows: Rows, options: Options) -> Frame:
        views = statistics.fit_views(rows.guarded(options.valid), options, plan)
        return Frame(views, {n: Sample.of(rows, n).anchor() for n in views}, None, options, ())

    plan = _plan(rows, options)
    return definition.run(fit, rows, plan, options)


@compiled()
def _empty(frame: Frame, sampled: Tally, valid: Valid) -> State:
    sums, rows = stop_gradient(sampled.totals.moments), sampled.present.astype(frame.dtype)
    baselines = {
        name: baseline(name, sums, sampled.varies[name], rows, plan.size * (plan.form == "nystrom"))
        for name, plan in ((name, view.plan) for name, view in frame.views.items())
        if plan.form != "gradients"
    }
    nothing = dataclasses.replace(jax.tree.map(xp.zeros_like, sampled), valid=xp.asarray(valid))
    return State(nothing, frame, baselines)


@compiled(1)
def _solve(state: State, k: tuple[int, int]) -> dict[tuple[str, str], Routing]:
    tally, frame, options = state.tally, state.frame, state.frame.options
    present = tally.present.astype(frame.dtype)
    valid = tally.valid & (present >= 2)
    sums, found = nan_unless(valid, tally.totals.moments).with_white_covariates(), {}
    for name, view in frame.views.items():
        varies, before = tally.varies[name], state.baselines.get(name)
        own = statistics.feature_statistics(name, frame.views, sums, varies.any(), valid)
        moved = before and drift(name, sums, varies, before, options, view.plan.form)
        found[name] = dataclasses.replace(own, drift=moved)
    # The default ridge goes by the whole stream's N, counted as `route` counts it.
    counted = xp.maximum(tally.totals.weight, present)
    views = definition.whiten_all(found, options, counted, frame.dtype)

    pairs = _pairs(frame)
    sides = [*dict.fromkeys((h, "x") for h, _ in pairs), *pairs]
    solved = backend.in_parallel(
        lambda side: definition.modes(views[side[1]], views[side[0]], k[side[1] != "x"]), sides
    )
    modes = dict(zip(sides, solved, strict=True))
    covariates = frame.covariates and xp.zeros((0, frame.covariates.width), frame.dtype)
    rest = None, covariates, xp.zeros(0, frame.dtype), 0, tally.rows
    return {
        (h, y): dataclasses.replace(
            definition.joined(modes[h, "x"], modes[h, y], [views[name] for name in ("x", h, y)]),
            provenance=Provenance(options.causal() if holds_gradients(y) else options, *rest),
        )
        for h, y in pairs
    }


def _are_equal(first: Any, second: Any) -> Valid:
    if jax.tree.structure(first) != jax.tree.structure(second):
        return False
    leaves = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    pairs = [(a, b) for a, b in leaves if a is not b]
    if any(a.shape != b.shape or a.dtype != b.dtype for a, b in pairs):
        return False
    return all_of(namespace(pair).array_equal(*pair) for pair in pairs)
