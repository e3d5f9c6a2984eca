"""The share of Y that bypasses H: what X still explains once H has been used."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.composition import composition_residual
from rjax.inputs.arguments import require
from rjax.inputs.rows import Rows
from rjax.kernels.dot import Linear
from rjax.kernels.joint import Joint
from rjax.kernels.wrappers import Affine, FittedKernel, Standardized
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, evaluate_now, is_traced, scatter, take, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.grams import fit_kernel
from rjax.routing.options import (
    DEFAULT_KERNEL,
    Fourier,
    KernelOption,
    Method,
    Nystrom,
    Options,
    RidgeOption,
    checked_options,
)
from rjax.routing.whitened import whiten_as
from rjax.stats.correlation import standard_error
from rjax.stats.dependence import dependence_in
from rjax.stats.leave_one_out import regress
from rjax.stats.recoding import recovered
from rjax.stats.regression import center
from rjax.stats.splits import Part, by_shifts, concrete_groups, fold_parts, independent_units

_MOST_FEATURES, _FEWEST_UNITS = 4096, 4
# A loud column of H would hide the others from the first regression, and fake a bypass.
_KERNELS = (Standardized(DEFAULT_KERNEL), Standardized(DEFAULT_KERNEL), DEFAULT_KERNEL)


@pytree
class Bypass:
    """How much of Y bypasses H, in shares of the variance of Y on held-out rows.

    Attributes:
        share: What X adds to the prediction of Y from H. Noise can make it slightly negative.
        error: Its standard error.
        explained: What H predicts alone. If this is poor, `share` may be the regression's fault.
        composition_residual: ‖Z_Xᵀ(I − P_H)Z_Y‖ / ‖Z_Xᵀ Z_Y‖. It is no test: a ridge makes it
            large for a Markov chain, and an H that fits any function of the rows makes it 0.
    """

    share: Float[Array, ""]
    error: Float[Array, ""]
    explained: Float[Array, ""]
    composition_residual: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = showing("share", "error", "explained", "composition_residual", "converged")


@eager
def bypass(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    groups: Any = None,
    shifts: bool = False,
    kernel: KernelOption = _KERNELS,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Bypass:
    """Estimate the share of the variance of Y that comes from X without passing through H.

    Y is regressed on H, and the residuals on X and H together. Each half of the rows scores the
    fit to the other. If H determines X, a skip connection looks like a path through H;
    `causal.route` can tell them apart.

    Args:
        x, h, y: Views, as for `route`. The target is the features
            of Y's kernel if they are finite, as one-hot labels are. Otherwise it is the columns of
            `y`, rescaled if the kernel rescales them.
        groups, shifts: As for `validate`.
        kernel: One kernel, or one for each view. The default z-scores X and H. The regressions
            choose their own bandwidths.
        ridge: As for `route`, but only for the composition residual: the regressions choose their
            own ridges.
        method, mask, weights, key: As for `validate`.

    Returns:
        A `Bypass`: the `share` that X adds, its standard `error`, and the share that H `explained`.

    Example:
        Y is a copy of X, and H holds only one of its two columns.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> b = rjax.bypass(x, x * [1, 0], x, kernel=rjax.Linear())
        >>> print(f"{b.share:.1f} {b.explained:.1f}")
        0.5 0.5
    """
    options = checked_options(kernel, ridge, method, key)
    rows = options.read({"x": x, "h": h, "y": y}, mask=mask, weights=weights, groups=groups)
    whitened = {role: whiten_as(rows, options, role) for role in "xhy"}
    kernels, dtype = {role: view.kernel for role, view in whitened.items()}, rows.dtype
    targets = _targets(kernels["y"], rows.views["y"], dtype)
    inputs, hidden = (_as_floats(n, rows.views[n], kernels[n], dtype) for n in "xh")
    on_x, on_h = (_regressor(options, rows, role, kernels[role]) for role in "xh")
    regressors = options.but(
        kernels=options.kernels
        | {"h": on_h, "x": Joint(on_x.kernel, on_h.kernel, inputs.shape[1])},
        method=Nystrom(method.m) if isinstance(method, Fourier) else method,
    )

    shifts = by_shifts(rows, groups, shifts)
    shares, found = whitened["h"].weights, dependence_in(rows, shifts)
    units = independent_units(concrete_groups(rows), shifts, len(rows), found)
    count = len(rows) if is_traced(units) else int(units.max()) + 1
    if not is_traced(units) and count < _FEWEST_UNITS:
        raise ValueError(f"bypass needs {_FEWEST_UNITS} independent rows or groups, not {count}")
    is_independent = rows.groups is None and not shifts and count == len(rows)
    known = (
        rows.only(h="h").with_view("h", rows.views["h"]).with_view("x", xp.hstack([inputs, hidden]))
    )
    residuals, counted = xp.zeros((len(rows), 2, targets.shape[1]), dtype), xp.zeros_like(shares)
    flags = [view.diagnostics.resolved for view in whitened.values()]
    for fitted, tested in fold_parts(options.seed, rows, 2, shifts, found):
        stand_in = None
        if not (on_x.compares_labels or on_h.compares_labels):
            seen = scatter(xp.zeros_like(shares), fitted.rows, fitted.weights, add=True)
            is_linear = on_h.feature_count(1) == 1
            stand_in = xp.hstack([recovered(inputs, hidden, shares, seen, is_linear), hidden])
        given = known.with_view("stand-in", stand_in) if stand_in is not None else known
        left, resolved = _held_out_residuals(
            regressors, given, targets, None if is_independent else units, fitted, tested
        )
        residuals = scatter(
            residuals, tested.rows, left * (tested.weights > 0)[:, None, None], add=True
        )
        counted = scatter(counted, tested.rows, tested.weights, add=True)
        flags.append(resolved)
    features = [view.z for view in whitened.values()]
    return _summarize(residuals, targets, counted / counted.sum(), units, features, flags)


def _regressor(options: Options, rows: Rows, role: str, kernel: FittedKernel) -> FittedKernel:
    """Return the kernel to regress on a view whose rows are measured from its origin.

    A linear kernel is z-scored, which keeps the model linear and conditions it better.
    """
    if isinstance(options.kernels[role], Linear):
        view = rows.views[role].astype(rows.dtype)
        return fit_kernel(view, kernel=Standardized(Linear()), weights=rows.weights)
    return kernel.but(origin=None, names=None)


def _targets(kernel: FittedKernel, rows: Array, dtype: np.dtype) -> Array:
    count = kernel.feature_count(rows.shape[1])
    if count is not None and count <= max(_MOST_FEATURES, rows.shape[1]):
        return kernel.kernel.features(rows, dtype)
    if kernel.compares_labels:
        raise ValueError(
            f"y holds labels, so its kernel must be Delta(classes), with at most {_MOST_FEATURES:,}"
        )
    if isinstance(kernel.kernel, Affine):
        return kernel.kernel.apply(rows, dtype)
    return rows.astype(dtype)


def _as_floats(name: str, rows: Array, kernel: FittedKernel, dtype: np.dtype) -> Array:
    if not kernel.compares_labels:
        return rows.astype(dtype)
    exact = evaluate_now(lambda rows: xp.all(rows.astype(dtype).astype(rows.dtype) == rows), rows)
    valid = require(exact, f"{name} has labels too large for {dtype}; renumber them from 0")
    return nan_unless(valid, rows.astype(dtype))


def _held_out_residuals(
    options: Options, known: Rows, targets: Array, units: Array | None, fitted: Part, tested: Part
) -> tuple[Array, Array]:
    """Return the tested rows' residuals without and with X, and whether every fit was resolved.

    `known` has H as "h", X beside H as "x", and perhaps the same with H's best guess at X.
    """
    rows, new, units = fitted.of(known), tested.of(known).views, take(units, fitted.rows)
    # Where H can stand in for X, the fits to H differ from the joint fit in nothing else.
    name = "stand-in" if "stand-in" in new else "h"
    on_h = options if name != "h" else options.using("x", options.kernels["h"], None)
    first = regress(on_h, rows.only(x=name), "x", targets[fitted.rows], units)
    left = targets[tested.rows] - first(new[name])
    # Any second fit mends some of the first's faults, so one on H alone is the baseline. Both take
    # residuals of rows left out: in-sample ones have lost part of what X explains to overfitting.
    baseline = regress(on_h, rows.only(x=name), "x", first.residuals, units)
    joint = regress(options, rows, "x", first.residuals, units)
    residuals = left - baseline(new[name]), left - joint(new["x"])
    flags = [fit.view.diagnostics.resolved for fit in (first, baseline, joint)]
    return xp.stack(residuals, 1), xp.stack(flags).all()


@compiled()
def _summarize(
    residuals: Array,
    targets: Array,
    shares: Array,
    units: Array,
    whitened: list[Array],
    flags: list[Array],
) -> Bypass:
    before, after = xp.sum(residuals**2, 2).T
    spread = xp.sum(center(targets, shares) ** 2, 1)
    variance = matmul(shares, spread)
    per_variance = linalg.safe_reciprocal(variance)
    share = matmul(shares, before - after) * per_variance
    influence = (before - after - share * spread) * per_variance
    values = (
        share,
        standard_error(influence[:, None], shares, units)[0],
        (variance - matmul(shares, before)) * per_variance,
        composition_residual(*whitened),
    )
    finite = xp.isfinite(xp.stack(values)).all()
    return Bypass(*nan_unless(finite, values), converged=finite & xp.stack(flags).all())
