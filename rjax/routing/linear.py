"""Under linear kernels, means and covariances enter the one path at its statistics."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.feature_maps import Explicit
from rjax.kernels.gradients import Gradients
from rjax.kernels.wrappers import Affine, FittedKernel, Standardized
from rjax.numerics import backend, linalg
from rjax.routing import stream
from rjax.routing.diagnostics import unannounced
from rjax.routing.options import Exact, Options, ViewPlan
from rjax.routing.readout import Readout
from rjax.routing.results import Routing
from rjax.routing.statistics import FittedView, SignReference, traits_from
from rjax.routing.tally import Frame, Tally
from rjax.solvers import moments
from rjax.solvers.causal import given_gradient_moments
from rjax.solvers.moments import Moments, missed_block, reference_block
from rjax.solvers.primal import Covariance
from rjax.solvers.totals import Count, Totals

PAIRS = ("x", "x"), ("h", "h"), ("y", "y"), ("x", "h"), ("y", "h")
_GRADIENTS = "gradients"


class LinearTotals(NamedTuple):
    """All that a layer's two routings need of its rows.

    Attributes:
        means, covariances: Of x, h and y, and of the `PAIRS` of those.
        gradient_moment, gradient_fourth: E[g gᵀ] and E‖g‖⁴.
    """

    rows: int
    means: Mapping[str, np.ndarray]
    covariances: Mapping[tuple[str, str], np.ndarray]
    gradient_moment: np.ndarray
    gradient_fourth: np.ndarray


def is_linear(options: Options) -> bool:
    """Return whether a routing with these options needs only `LinearTotals`."""
    kernels = (k.kernel if type(k) is Standardized else k for k in options.kernels.values())
    return isinstance(options.method, Exact | None) and all(type(k) is Linear for k in kernels)


def linear_routings(
    totals: LinearTotals, options: Options, k: tuple[int, int], dtype: np.dtype
) -> tuple[Routing, Routing]:
    """Return the observed and the causal routing, which share their encoder."""
    means = {name: mean.astype(dtype) for name, mean in totals.means.items()}
    variances = {name: np.diag(totals.covariances[name, name]).astype(dtype) for name in means}
    with backend.host():
        views = {n: _view(options.kernels[n], means[n], variances[n]) for n in means}
        sums = _moments(
            totals, {name: _factor(view.kernel.kernel) for name, view in views.items()}, dtype
        )
        width, rows = len(means["h"]), Count.of(totals.rows)
    frozen = FittedKernel(Gradients(), None, width, dtype.name)
    views[_GRADIENTS] = FittedView(
        frozen, Explicit(Linear()), None, None, ViewPlan(_GRADIENTS, width, width)
    )
    varies = {name: each > 0 for name, each in (variances | {_GRADIENTS: variances["h"]}).items()}
    tally = Tally(Totals(sums, sums, dtype.type(1)), rows, rows, varies, np.True_)  # pyright: ignore[reportArgumentType]
    state = stream.State(tally, Frame(views, {}, None, options, tuple(views)), {})
    with unannounced():
        observed, causal = stream.finalize(state, k=k).values()
    return observed, causal


def linear_whitener(covariance: np.ndarray, rows: int, options: Options) -> np.ndarray:
    """Return W with W Wᵀ = (C + λ)⁻¹, at the ridge of Y."""
    zeros = np.zeros(len(covariance), covariance.dtype)
    with backend.host():
        view = Covariance(covariance, zeros, np.trace(covariance), zeros[0], None, {}, "y", False)  # pyright: ignore[reportArgumentType]
        return np.asarray(view.whiten(options.penalty("y", rows, covariance.dtype)).whitener)


def as_matrix(readout: Readout) -> tuple[np.ndarray, np.ndarray]:
    """Return c and A, where the scores of a linear routing's modes are (rows − c) A."""
    kernel = readout.basis.kernel  # pyright: ignore[reportAttributeAccessIssue]
    assert isinstance(kernel, Affine)
    return np.asarray(kernel.centre), _factor(kernel)[:, None] * np.asarray(readout.coefficients)


def _view(kernel: BaseKernel, mean: np.ndarray, variances: np.ndarray) -> FittedView:
    fitted = Affine(Linear(), mean, reduced_only=True)  # pyright: ignore[reportArgumentType]
    if is_scaled := type(kernel) is Standardized:
        deviations = np.sqrt(variances) * (variances > (4 * np.finfo(mean.dtype).eps * mean) ** 2)
        fitted = Affine(Linear(), mean, linalg.safe_reciprocal(deviations))  # pyright: ignore[reportArgumentType]
    frozen = FittedKernel(fitted, None, len(mean), mean.dtype.name)
    plan = ViewPlan("features", len(mean), len(mean))
    traits = traits_from(variances, rescaled=is_scaled)  # pyright: ignore[reportArgumentType]
    return FittedView(frozen, Explicit(fitted), None, None, plan, traits)


def _factor(kernel: BaseKernel) -> np.ndarray:
    assert isinstance(kernel, Affine)
    return np.ones_like(kernel.centre) if kernel.factor is None else np.asarray(kernel.factor)


def _moments(totals: LinearTotals, factors: Mapping[str, np.ndarray], dtype: np.dtype) -> Moments:
    """Return the moments of the features, as a stream of weight 1 would hold them."""
    plain = {pair: totals.covariances[pair].astype(dtype, copy=False) for pair in PAIRS}
    products = {(a, b): factors[a][:, None] * each * factors[b] for (a, b), each in plain.items()}
    products[_GRADIENTS, "h"] = plain["h", "h"] * factors["h"]
    means = {name: 0 * factor for name, factor in factors.items()}
    means |= {missed_block(name): np.zeros(1, dtype) for name in factors}
    means[_GRADIENTS] = totals.means["h"].astype(dtype)
    # Linear modes get their signs from the sum inside `SignReference`, which needs no more totals.
    for name, view in (("x", "x"), ("y", "y"), (_GRADIENTS, "h")):
        mix = SignReference.weights(len(factors[view]), dtype)
        mix = mix * linalg.safe_reciprocal(np.sqrt(np.diag(plain[view, view])))  # pyright: ignore[reportArgumentType]
        means[reference_block(name)] = np.zeros(1, dtype)
        along = np.asarray(mix[None]) @ plain[view, view]
        products[reference_block(name), name] = along * factors[view] if name == view else along
    fourth = (totals.gradient_fourth / totals.rows).astype(dtype)
    gradients = given_gradient_moments(_GRADIENTS, totals.gradient_moment.astype(dtype), fourth)  # pyright: ignore[reportArgumentType]
    return moments.union([Moments(dtype.type(1), means, products), gradients])  # pyright: ignore[reportArgumentType]
