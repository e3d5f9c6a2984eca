"""Which solver runs, and how each view is represented: a function of shapes and static options."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rjax.kernels import landmarks
from rjax.kernels.base import BaseKernel
from rjax.numerics.batches import BATCH_ROWS
from rjax.routing.methods import Exact, Fourier, Method, Nystrom

_QUICK_SIZE = 4096  # the most rows, or finite features, that `method=None` treats exactly

Form = Literal["gram", "features", "nystrom", "fourier"]


class ViewShape(NamedTuple):
    name: str
    kernel: BaseKernel
    width: int
    unregularized: bool = False


class ViewPlan(NamedTuple):
    """`size` is what was asked of the approximation, and `features` the number that result."""

    form: Form
    size: int
    features: int


class Plan(NamedTuple):
    rows: int
    views: tuple[ViewPlan, ...]
    method: Method

    @property
    def is_dual(self) -> bool:
        return self.views[0].form == "gram"

    def working_bytes(self, dtype: np.dtype) -> int:
        """Roughly the peak memory of a fit, beyond its input."""
        if self.is_dual:
            return (3 * len(self.views) + 1) * self.rows**2 * dtype.itemsize
        counts = [view.features for view in self.views]
        squares = 6 * sum(count**2 for count in counts) + 6 * max(counts) ** 2
        return (squares + 4 * min(self.rows, BATCH_ROWS) * sum(counts)) * dtype.itemsize

    def shared_bytes(
        self, dtype: np.dtype, width: int, layers: int, scales: int, ridges: int
    ) -> tuple[int, int]:
        """What a sweep holds between cells: of X and Y by ridge, and of layers of this width."""
        x, h, y = (view.features for view in self.views)
        each = h * width if self.is_dual else scales * h * (4 * h + 3 * (x + y) + width)
        return 2 * ridges * (x**2 + y**2) * dtype.itemsize, layers * each * dtype.itemsize


def make_plan(rows: int, views: Sequence[ViewShape], method: Method | None) -> Plan:
    if not isinstance(method, Method | None):
        raise ValueError(f"method must be Exact(), Nystrom(m), Fourier(m) or None, not {method!r}")
    if isinstance(method, Nystrom | Fourier):
        sizes = sizes_of(method, len(views))
    else:
        sizes = [landmarks.default_count(view.kernel, view.width) for view in views]
    plans = [_plan_view(rows, v, method, size) for v, size in zip(views, sizes, strict=True)]

    if any(plan.form in ("nystrom", "fourier") for plan in plans):
        ran = method or as_nystrom(plans)
    else:
        ran = Exact()
        if any(plan.form == "gram" for plan in plans) and not any(v.unregularized for v in views):
            return Plan(rows, (ViewPlan("gram", rows, rows),) * len(views), ran)
    every_row = ViewPlan("nystrom", rows, rows)
    return Plan(rows, tuple(every_row if plan.form == "gram" else plan for plan in plans), ran)


def sizes_of(method: Nystrom | Fourier, views: int) -> Sequence[int]:
    sizes = [method.m] * views if isinstance(method.m, int) else method.m
    if len(sizes) != views:
        raise ValueError(f"method must have one m, or one for each of {views} views, not {method}")
    return sizes


def as_nystrom(plans: Sequence[ViewPlan]) -> Nystrom:
    """The option that asks for what the default chose."""
    most = max(plan.size for plan in plans)
    if all(plan.size == most for plan in plans if plan.form == "nystrom"):
        return Nystrom(most)
    return Nystrom([max(2, plan.size) for plan in plans])


def _plan_view(rows: int, view: ViewShape, method: Method | None, size: int) -> ViewPlan:
    """The view's own preference, where "gram" stands for any exact form that uses all rows."""
    count = view.kernel.feature_count(view.width)
    if view.unregularized:
        if count is None:
            raise ValueError(
                f"ridge 0 on {view.name} needs finite features (Linear, Polynomial, or Delta with "
                f"classes), which {view.kernel!r} lacks; use a positive ridge"
            )
        if count > max(rows, 4 * _QUICK_SIZE):
            raise ValueError(
                f"ridge 0 on {view.name} needs its {count:,} features written out, which is more "
                f"than its rows and than {4 * _QUICK_SIZE:,}; use a positive ridge"
            )
        return ViewPlan("features", count, count)

    if isinstance(method, Fourier):
        drawn = view.kernel.fourier_count(view.width, size)
        if drawn is None or (count is not None and count > max(size, _QUICK_SIZE)):
            raise ValueError(
                f"method Fourier cannot serve {view.kernel!r} on {view.name}: only RBF and Matern "
                "have Fourier features; use Nystrom"
            )
        return ViewPlan("fourier" if count is None else "features", size, drawn)

    affordable = rows if isinstance(method, Exact) else _QUICK_SIZE if method is None else size
    if count is not None and count <= min(rows, affordable):
        return ViewPlan("features", count, count)
    if rows <= affordable:
        return ViewPlan("gram", rows, rows)
    return ViewPlan("nystrom", size, size)
