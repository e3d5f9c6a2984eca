"""Running a fit on rows that are split over devices."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from rjax.numerics.collectives import Axes
from rjax.numerics.shards import on_shards
from rjax.routing.problem import Problem

T = TypeVar("T")


def across_devices(fit: Callable[..., T], problem: Problem, *shared: Any) -> T:
    """`fit(problem, *shared)`, with each device passing over its own rows. Call it under `jit`.

    `fit` may reach the rows only through `Problem`'s methods and `Sample`, and must return
    nothing aligned with them. A plan that keeps every row gets them all, on every device.
    """
    split = problem.split
    if split is None:
        return fit(problem, *shared)
    if _keeps_every_row(problem):
        split = split.whole()

    def on_part(axes: Axes, rows: tuple, rest: Problem, *shared: Any) -> T:
        return fit(_with_rows(rest, *rows, split=None, axes=axes), *shared)

    rows = [view.rows for view in problem.views], problem.weights, problem.covariates
    rest = _with_rows(problem, [None] * len(problem.views), None, None)
    return on_shards(on_part, split, rows, rest, *shared)


def _keeps_every_row(problem: Problem) -> bool:
    plans = [view.plan for view in problem.views]
    return any(p.form in ("gram", "nystrom") and p.size >= problem.plan.rows for p in plans)


def _with_rows(problem: Problem, rows: list, weights: Any, covariates: Any, **more: Any) -> Problem:
    views = (dataclasses.replace(v, rows=own) for v, own in zip(problem.views, rows, strict=True))
    return dataclasses.replace(
        problem, views=tuple(views), weights=weights, covariates=covariates, **more
    )
