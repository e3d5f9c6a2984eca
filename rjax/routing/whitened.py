"""One whitened view with its rows at hand: its smoother, and its modes against another."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require
from rjax.inputs.rows import Rows
from rjax.inputs.views import checked_view
from rjax.kernels.base import BaseKernel
from rjax.kernels.wrappers import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, evaluate_now, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing import definition
from rjax.routing.covariates import regress_out
from rjax.routing.definition import View
from rjax.routing.diagnostics import ViewDiagnostics, announce, find_problems
from rjax.routing.options import (
    DEFAULT_KERNEL,
    Method,
    Options,
    checked_options,
    plan_for,
    require_memory,
)
from rjax.routing.readout import Readout
from rjax.solvers.dual import DualView
from rjax.solvers.interface import PairDiagnostics, Ridge, penalty
from rjax.solvers.primal import Covariance, FeatureRows, PrimalView


@pytree
class WhitenedView:
    """One view on the rows it was fitted to, as `whiten` gives it.

    With F its centred features and p the weights, Z = √p F (C + λI)^(−½) and P = Z Zᵀ.

    Attributes:
        weights: p, which sums to 1. The other fields are internal.
    """

    weights: Float[Array, " n"]
    view: View
    centered: Array | None

    __repr__ = showing("effective_dimension")

    @property
    def kernel(self) -> FittedKernel:
        """The fitted kernel."""
        return self.view.statistics.kernel  # pyright: ignore[reportReturnType]

    @property
    def diagnostics(self) -> ViewDiagnostics:
        """How the view was represented and regularised."""
        return self.view.diagnostics

    @property
    def effective_dimension(self) -> Float[Array, ""]:
        """tr P."""
        return self.diagnostics.effective_dimension

    @property
    def leverages(self) -> Float[Array, " n"]:
        """The diagonal of P."""
        return _ask(self.form, "leverages")

    @property
    def z(self) -> Float[Array, "n m"]:
        """Z, up to a rotation of its columns. A view held as a Gram matrix has N of them."""
        return _ask(self.form, "whitened")

    @property
    def features(self) -> Float[Array, "n m"]:
        """√p F, up to a rotation of its columns."""
        return _ask(self.form, "features")

    @property
    def form(self) -> DualView | FeatureRows:
        form: Any = self.view.form
        return form if isinstance(form, DualView) else FeatureRows(self.centered, form.whitener)  # pyright: ignore[reportArgumentType]

    @eager
    def smooth(self, targets: ArrayLike) -> Array:
        """Apply P to some targets.

        Args:
            targets: (N,) or (N, t), on the fitted rows.

        Returns:
            Their kernel ridge regression, less their mean. Rows of weight 0 get 0.
        """
        return _smooth(self, self._weighted(targets)).reshape(np.shape(targets))

    @eager
    def predict(self, targets: ArrayLike, rows: ArrayLike) -> Array:
        """Extend `smooth` to new rows.

        Args:
            targets: (N,) or (N, t), on the fitted rows.
            rows: New rows of this view.

        Returns:
            The regression of `smooth`, evaluated on `rows`.
        """
        found = regression(self, self._weighted(targets)).score(*self.kernel.accept("rows", rows))
        return found.reshape(-1, *np.shape(targets)[1:])

    def _weighted(self, targets: ArrayLike) -> Array:
        columns, _, valid = checked_view("targets", targets)
        if len(columns) != len(self.weights):
            raise ValueError(
                f"targets has {len(columns)} rows, but the view has {len(self.weights)}"
            )
        return _weighted(self.weights, columns, valid)


@eager
def whiten(
    rows: ArrayLike,
    *,
    kernel: BaseKernel = DEFAULT_KERNEL,
    ridge: Ridge | None = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> WhitenedView:
    """Whiten one view.

    Args:
        rows: A view, as for `route`.
        kernel, ridge, method, mask, weights, key: As for `route`, with one view. Sequences are
            flattened, and padding keeps its places, with weight 0. The default method is exact up
            to 4,096 rows.

    Returns:
        A `WhitenedView`, which holds N × m numbers for m features.

    Example:
        >>> import numpy as np, rjax
        >>> rows = np.random.default_rng(0).normal(size=(50, 3))
        >>> round(float(rjax.whiten(rows, kernel=rjax.Linear(), ridge=0).leverages.sum()), 3)
        3.0
    """
    options = checked_options(kernel, ridge, method, key, ["rows"])
    checked = options.read({"rows": rows}, mask=mask, weights=weights, keep_padding=True)
    return whiten_as(checked, options, "rows")


@eager
def cross_covariance(
    a: WhitenedView, b: WhitenedView, *, whitened: bool = True
) -> Float[Array, "ma mb"]:
    """The cross-covariance of two views' features.

    Args:
        a, b: Results of `whiten`, on aligned rows with the same weights.
        whitened: False leaves the features as they are.

    Returns:
        Z_aᵀ Z_b, whose singular values are the canonical correlations; or F_aᵀ p F_b.

    Example:
        >>> import numpy as np, rjax
        >>> a, b = (rjax.whiten(v, kernel=rjax.Linear(), ridge=0) for v in ([0, 1, 2], [0, 2, 1]))
        >>> print(np.asarray(rjax.cross_covariance(a, b)).round(3))
        [[0.5]]
    """
    if a.weights.shape != b.weights.shape:
        raise ValueError(f"b has {len(b.weights)} rows, but a has {len(a.weights)}")
    alike = evaluate_now(lambda pair: xp.allclose(*pair, atol=0), (a.weights, b.weights))
    valid = require(alike, "b was whitened with other weights than a")
    left, right = (view.z if whitened else view.features for view in (a, b))
    return nan_unless(valid, matmul(left.T, right))


@eager
def whiten_as(rows: Rows, options: Options, role: str, name: str | None = None) -> WhitenedView:
    """Whiten the view `name` of checked rows, as `route` would in this role."""
    one = rows.only(**{role: name or role}).but(split=None)
    plan = plan_for(one, options, needs_factors=True)
    require_memory(one, plan, held=2 * plan.rows * plan.views[role].features)
    found, usable = _whiten(one, options)
    described = {name or role: found.diagnostics}
    announce(usable, found.effective_dimension, lambda: find_problems(described, {}))
    return found


@compiled()
def regression(view: WhitenedView, columns: Array) -> Readout:
    """The ridge regression of targets that are centred and multiplied by √p."""
    form = view.form
    if isinstance(form, DualView):
        coefficients = form.expansion(form.resolve(columns))
    else:
        coefficients = matmul(form.whitener, matmul(form.whitened().T, columns))
    return view.view.readout(coefficients)  # pyright: ignore[reportReturnType]


class PairScores(NamedTuple):
    """`outer` and `inner` are the scores of the fitted rows, each times √p."""

    correlations: Array
    outer: Array
    inner: Array
    diagnostics: PairDiagnostics


def pair_modes(
    outer: WhitenedView, inner: WhitenedView, count: int, through: WhitenedView | None = None
) -> PairScores:
    """What `cca` would find, signs included; or the modes of Z_outerᵀ P_through Z_inner."""
    pair = _pair_modes(outer, inner, through, count)
    views, pairs = {"outer": outer.diagnostics, "inner": inner.diagnostics}, {"pair": pair[-1]}
    announce(pair.diagnostics.converged, pair.correlations, lambda: find_problems(views, pairs))
    return pair


@compiled(3)
def _pair_modes(
    outer: WhitenedView, inner: WhitenedView, through: WhitenedView | None, count: int
) -> PairScores:
    if through is None and outer.centered is None and inner.centered is None:
        found = definition.modes(outer.view, inner.view, count).modes
        scores = found.covectors * found.correlations, found.vectors
    else:
        left, right = outer.form.features(), inner.form.features()
        cross = matmul(left.T, right if through is None else through.form.project(right))
        views = _as_primal(outer, left, {}), _as_primal(inner, right, {"": cross})
        found = definition.modes(*views, count).modes
        scores = matmul(left, found.outer_coefficients), matmul(right, found.inner_coefficients)
    return PairScores(found.correlations, *scores, found.diagnostics)


def _as_primal(given: WhitenedView, features: Array, crosses: dict[str, Array]) -> View:
    """A view on these `features` of its rows, with no functions to score others."""
    form: Any = given.view.form
    if isinstance(form, PrimalView):
        sums = dataclasses.replace(form.covariance, crosses=crosses, name="")
        form = dataclasses.replace(form, covariance=sums)
    else:
        reference = None if form.gram.reference is None else matmul(form.gram.reference, features)
        matrix, zero = linalg.cross_product(features), xp.zeros_like(features[0])
        sums = Covariance(matrix, zero, form.gram.trace, zero[0], reference, crosses, "", True)
        form = sums.whiten(penalty(form.ridge.absolute, len(features), features.dtype))
    return View(dataclasses.replace(given.view.statistics, functions=None), form, given.diagnostics)


@compiled()
def _whiten(rows: Rows, options: Options) -> tuple[WhitenedView, Array]:
    ((name, view),) = definition.whitened_views(rows, options, factorised=True).items()
    rows, centered, functions = rows.guarded(options.valid), None, view.statistics.functions
    shares = rows.all_shares()
    if isinstance(view.form, PrimalView):
        values = map_batches(lambda part: functions.features(part, rows.dtype)[0], rows.views[name])  # pyright: ignore
        centered = regress_out(values - view.form.covariance.means, rows.covariates, shares)
        centered = linalg.safe_sqrt(shares)[:, None] * centered
    found = nan_unless(view.statistics.valid, WhitenedView(shares, view, centered))
    return found, view.diagnostics.resolved & xp.isfinite(found.effective_dimension)


@compiled(1)
def _ask(form: DualView | FeatureRows, quantity: str) -> Array:
    return getattr(form, quantity)()


@compiled()
def _weighted(weights: Array, columns: Array, valid: Any) -> Array:
    columns = nan_unless(valid, columns.astype(weights.dtype))
    return linalg.safe_sqrt(weights)[:, None] * (columns - matmul(weights, columns))


@compiled()
def _smooth(view: WhitenedView, columns: Array) -> Array:
    return (
        view.form.project(columns) * linalg.safe_reciprocal(linalg.safe_sqrt(view.weights))[:, None]
    )
