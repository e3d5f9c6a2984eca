"""Building blocks on one whitened view, and the cross-covariance of two."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.feature_maps import FeatureMap, Sections
from rjax.kernels.fitted import FittedKernel
from rjax.kernels.rows import checked_rows
from rjax.numerics import linalg
from rjax.numerics.batches import map_batches
from rjax.numerics.checks import evaluate_now, require
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.routing import engine, feature_fit, gram_fit
from rjax.routing.covariates import regress_out
from rjax.routing.diagnostics import ViewDiagnostics, announce, find_problems
from rjax.routing.methods import Method
from rjax.routing.problem import Problem, pose, require_memory, seed_from
from rjax.routing.readout import Readout, feature_readout, score
from rjax.routing.route import DEFAULT_KERNEL
from rjax.routing.signs import reference_function
from rjax.solvers.gram_view import GramView, gram_view, row_weights
from rjax.solvers.primal import FeatureRows
from rjax.solvers.ridge import Ridge


@pytree
class WhitenedView:
    """One view on the rows it was fitted to.

    With F its centred features and p the weights, Z = √p F (C + λI)^(−½) and P = Z Zᵀ.

    Attributes:
        kernel, diagnostics: The fitted kernel, and how the view was represented and regularised.
        weights: p, which sums to 1. The other fields are internal.
    """

    kernel: FittedKernel
    diagnostics: ViewDiagnostics
    weights: Float[Array, " n"]
    form: GramView | FeatureRows
    feature_map: Sections | FeatureMap
    feature_means: Array
    sign_reference: Float[Array, " n"]

    __repr__ = showing("effective_dimension")

    @property
    def effective_dimension(self) -> Float[Array, ""]:
        """tr P."""
        return self.diagnostics.effective_dimension

    @property
    def leverages(self) -> Float[Array, " n"]:
        """The diagonal of P."""
        return self.form.leverages()

    @property
    def z(self) -> Float[Array, "n m"]:
        """Z, up to a rotation of its columns. A view held as a Gram matrix has N of them."""
        return _whitened(self.form)

    @property
    def features(self) -> Float[Array, "n m"]:
        """√p F, likewise."""
        return _features(self.form)

    def smooth(self, targets: ArrayLike) -> Array:
        """Apply P to `targets`, (N,) or (N, t): their kernel ridge regression, less their mean.

        Rows of weight 0 get 0.
        """
        return _smooth(self.form, self.weights, self._targets(targets)).reshape(np.shape(targets))

    def predict(self, targets: ArrayLike, rows: ArrayLike) -> Array:
        """The regression of `smooth`, evaluated on new rows of this view."""
        predicted = extend(self, _weighted(self.weights, self._targets(targets)), rows)
        return predicted.reshape(-1, *np.shape(targets)[1:])

    def _targets(self, targets: ArrayLike) -> Array:
        columns, valid = checked_rows("targets", targets, Linear())
        if len(columns) != len(self.weights):
            raise ValueError(
                f"targets has {len(columns)} rows, but the view has {len(self.weights)}"
            )
        return nan_unless(valid, columns.astype(self.weights.dtype))


def whiten(
    rows: ArrayLike,
    *,
    kernel: BaseKernel = DEFAULT_KERNEL,
    ridge: Ridge | None = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> WhitenedView:
    """Whiten one view. Options are those of `route`. The result holds N × m numbers.

    Example:
        >>> import numpy as np, rjax
        >>> rows = np.random.default_rng(0).normal(size=(50, 3))
        >>> round(float(rjax.whiten(rows, kernel=rjax.Linear(), ridge=0).leverages.sum()), 3)
        3.0
    """
    seed = seed_from(key)
    problem = pose(
        {"rows": rows}, kernel=kernel, ridge=ridge, method=method, weights=weights, seed=seed
    )
    return whiten_posed(problem)


def whiten_posed(problem: Problem) -> WhitenedView:
    """Whiten the one view of a problem."""
    (given,) = problem.views
    require_memory(problem, held=2 * problem.plan.rows * given.plan.features)
    # Under one name, views of one shape share their compiled program.
    renamed = dataclasses.replace(given, name="rows")
    view, usable = _whiten(dataclasses.replace(problem, views=(renamed,)))
    announce(
        usable, view.effective_dimension, lambda: find_problems({given.name: view.diagnostics}, {})
    )
    return view


def extend(view: WhitenedView, columns: Array, rows: ArrayLike) -> Array:
    """`view.predict`, for targets that are already centred and multiplied by √p."""
    (predicted,) = score("rows", rows, view.kernel, _readout(view, columns))
    assert predicted is not None
    return predicted


def cross_covariance(
    a: WhitenedView, b: WhitenedView, *, whitened: bool = True
) -> Float[Array, "ma mb"]:
    """Z_aᵀ Z_b, whose singular values are the canonical correlations; or F_aᵀ p F_b."""
    if a.weights.shape != b.weights.shape:
        raise ValueError(f"b has {len(b.weights)} rows, but a has {len(a.weights)}")
    alike = evaluate_now(lambda pair: jnp.allclose(*pair, atol=0), (a.weights, b.weights))
    valid = require(alike, "b was whitened with other weights than a")
    left, right = (view.z if whitened else view.features for view in (a, b))
    return nan_unless(valid, matmul(left.T, right))


@jax.jit
def _whiten(problem: Problem) -> tuple[WhitenedView, Array]:
    problem = engine.guarded(problem)
    (view,), kernels = problem.views, engine.fit_kernels(problem)
    kernel = kernels[view.name]
    if problem.plan.is_dual:
        form = gram_view(*gram_fit.unwhitened(problem, view, kernel, problem.covariate_basis()))
        described, weights, means = gram_fit.describe(form), form.weights, form.means
        mapped = Sections(kernel.kernel, view.rows, weights, means)
    else:
        found, _ = feature_fit.whiten_views(problem, kernels, [])
        features, means, whitened, described = found[view.name]
        values = map_batches(lambda rows: features.features(rows, problem.dtype).values, view.rows)
        mapped, weights = features, row_weights(problem.shares(), values)
        centered = regress_out(values - means, problem.covariates, weights)
        form = FeatureRows(linalg.safe_sqrt(weights)[:, None] * centered, whitened.whitener)
    reference = _weighted(weights, reference_function(problem.sample(view))(view.rows))[:, 0]
    result = WhitenedView(kernel, described, weights, form, mapped, means, reference)
    result = nan_unless(problem.valid, result)
    return result, described.resolved & jnp.isfinite(result.effective_dimension)


@jax.jit
def _whitened(form: GramView | FeatureRows) -> Array:
    return form.whitened()


@jax.jit
def _features(form: GramView | FeatureRows) -> Array:
    return form.features()


@jax.jit
def _weighted(weights: Array, columns: Array) -> Array:
    return linalg.safe_sqrt(weights)[:, None] * (columns - matmul(weights, columns))


@jax.jit
def _smooth(form: GramView | FeatureRows, weights: Array, columns: Array) -> Array:
    fitted = form.project(_weighted(weights, columns))
    return fitted * linalg.safe_reciprocal(linalg.safe_sqrt(weights))[:, None]


@jax.jit
def _readout(view: WhitenedView, columns: Array) -> Readout:
    form, mapped = view.form, view.feature_map
    if isinstance(form, GramView):
        assert isinstance(mapped, Sections)
        return Readout(mapped, form.expansion(form.resolve(columns)), jnp.zeros_like(columns[0]))
    assert not isinstance(mapped, Sections)
    whitened = matmul(form.whitener.T, matmul(form.centered.T, columns))
    return feature_readout(mapped, view.feature_means, matmul(form.whitener, whitened))
