"""`init`: fit the kernels and the feature maps to a sample."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rjax.routing import engine
from rjax.routing.covariates import covariate_reader
from rjax.routing.devices import across_devices
from rjax.routing.feature_fit import view_facts
from rjax.routing.featurizer import fit_featurizer
from rjax.routing.methods import Method
from rjax.routing.plan import Plan, ViewShape, as_nystrom, make_plan
from rjax.routing.problem import (
    KernelOption,
    NoRidge,
    Problem,
    RidgeOption,
    ViewOptions,
    checked_ridge,
    one_each,
    pose,
    require_memory,
    seed_from,
)
from rjax.routing.route import DEFAULT_KERNEL
from rjax.routing.streaming.batches import VIEWS, Rows, as_rows
from rjax.routing.streaming.drift import Baseline, baseline
from rjax.routing.streaming.state import Choices, Frame, State, Tally
from rjax.routing.streaming.steps import add_rows, empty_tally

_ENDLESS = 2**40
_CROSSES = (("x", "h"), ("y", "h"))


def init(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> State:
    """An empty state, with bandwidths and landmarks chosen from this sample as `route` would.

    The sample is not added: pass it to `update` if it is part of the stream. The options are those
    of `route`, but `method=None` is exact only for finite features, and `covariates` are floats.
    """
    sample = as_rows({"x": x, "h": h, "y": y, "weights": weights, "covariates": covariates})
    return start(sample, choose(kernel, ridge, method, key))


def choose(
    kernel: KernelOption, ridge: RidgeOption, method: Method | None, key: Array | None
) -> Choices:
    names = dict.fromkeys(VIEWS)
    kernels, ridges = one_each("kernel", kernel, names), one_each("ridge", ridge, names)
    # A traced ridge is checked with the sample.
    views = {n: ViewOptions(kernels[n], checked_ridge(n, ridges[n])[0]) for n in names}
    return Choices(views, method, seed_from(key))


def start(sample: Rows, choices: Choices) -> State:
    problem = _pose(sample, choices)
    frame = _fit_frame(problem)
    if "covariates" in sample:
        reader = covariate_reader(sample["covariates"], problem.dtype)
        frame = dataclasses.replace(frame, covariates=reader)
    empty = empty_tally(frame, problem.valid)
    landmarks = tuple(plan.size * (plan.form == "nystrom") for plan in problem.plan.views)
    baselines = _baselines(add_rows(frame, empty, sample), landmarks)
    return State(empty, frame, jax.tree.map(jnp.asarray, choices), baselines)


def stream_plan(rows: int, views: Sequence[ViewShape], method: Method | None) -> Plan:
    """The plan for a stream of any length, with landmarks from a sample of `rows`."""
    plan = make_plan(_ENDLESS, views, method)
    for view, view_plan in zip(views, plan.views, strict=True):
        if view_plan.size == _ENDLESS and view.kernel.feature_count(view.width) is None:
            raise ValueError(
                f"method Exact needs all rows at once for {view.kernel!r} on {view.name}; "
                "a stream needs Nystrom, Fourier, or kernels with finite features"
            )
    plans = tuple(
        p._replace(size=rows, features=rows) if p.form == "nystrom" and p.size > rows else p
        for p in plan.views
    )
    return Plan(rows, plans, plan.method if plans == plan.views else as_nystrom(plans))


def _pose(sample: Rows, choices: Choices) -> Problem:
    problem = pose(
        {name: sample[name] for name in VIEWS},
        kernel=[choices.views[name].kernel for name in VIEWS],
        ridge=[choices.views[name].ridge for name in VIEWS],
        method=choices.method,
        weights=sample.get("weights"),
        seed=choices.seed,
    )
    shapes = [
        ViewShape(v.name, v.options.kernel, v.rows.shape[1], isinstance(v.options.ridge, NoRidge))
        for v in problem.views
    ]
    plan = stream_plan(problem.plan.rows, shapes, choices.method)
    views = [dataclasses.replace(v, plan=p) for v, p in zip(problem.views, plan.views, strict=True)]
    problem = dataclasses.replace(problem, views=tuple(views), plan=plan)
    require_memory(problem)
    return problem


@jax.jit
def _fit_frame(problem: Problem) -> Frame:
    return across_devices(_frame, problem)


def _frame(problem: Problem) -> Frame:
    problem = engine.guarded(problem)
    kernels = engine.fit_kernels(problem)
    featurizer = fit_featurizer(problem, kernels, _CROSSES)
    errors = {
        view.name: view_facts(problem, view, kernels[view.name], featurizer.maps[view.name]).error
        for view in problem.views
    }
    anchors = {view.name: problem.sample(view).anchor() for view in problem.views}
    forms = tuple(view.plan.form for view in problem.views)
    return Frame(kernels, featurizer, anchors, errors, None, problem.plan.method, forms)


@jax.jit(static_argnums=1)
def _baselines(tally: Tally, landmarks: tuple[int, ...]) -> dict[str, Baseline]:
    sums = lax.stop_gradient(tally.totals.moments)
    rows = tally.present.astype(sums.weight.dtype)
    return {
        name: baseline(name, sums, tally.varies[name], rows, m)
        for name, m in zip(VIEWS, landmarks, strict=True)
    }
