"""Does Y bypass H? The share of Y that X explains once H has been used."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.composition import composition_residual
from rjax.kernels.fitted import FittedKernel, without_origin
from rjax.kernels.joint import Joint
from rjax.numerics import linalg
from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import evaluate_now, require
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.routing.methods import Fourier, Method, Nystrom
from rjax.routing.options import Options, options_for
from rjax.routing.problem import KernelOption, RidgeOption, aligned_views
from rjax.routing.route import DEFAULT_KERNEL
from rjax.stats.correlation import standard_error
from rjax.stats.leave_one_out import regress
from rjax.stats.regression import centre
from rjax.stats.splits import Part, fold_parts, independent_units

_MOST_FEATURES = 4096


@pytree
class Bypass:
    """Shares of the variance of Y, on held-out rows.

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


def bypass(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    groups: Any = None,
    shifts: bool = False,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Bypass:
    """Regress Y on H, then what is left on X and H. Each half of the rows scores the other.

    The regressions choose their own ridges and bandwidths, so `ridge` serves only the composition
    residual. Y is its columns, or its kernel's features if those are finite, as one-hot labels
    are. Other options are those of `validate`.

    If H determines X, a skip connection looks like a path through H; `calculus.push` can tell.
    """
    views = aligned_views({"x": x, "h": h, "y": y})
    options = options_for(views, kernel, ridge, method, weights, key)
    whitened = {role: options.whiten(role, view) for role, view in views.items()}
    kernels = {role: view.kernel for role, view in whitened.items()}
    inputs, hidden, outputs = (kernels[role].accept(role, views[role])[0] for role in "xhy")
    targets = _targets(kernels["y"], outputs, options.dtype)
    joined = jnp.hstack(
        [
            _as_floats(role, rows, kernels[role], options.dtype)
            for role, rows in (("x", inputs), ("h", hidden))
        ]
    )
    joint = Joint(kernels["x"].kernel, kernels["h"].kernel, inputs.shape[1])
    regressors = options.but(
        kernels=options.kernels | {"h": without_origin(kernels["h"]), "x": joint},
        method=Nystrom(method.m) if isinstance(method, Fourier) else method,
    )

    shares, units = whitened["h"].weights, independent_units(groups, shifts, len(targets))
    residuals = jnp.zeros((2, *targets.shape), options.dtype)
    flags = [view.diagnostics.resolved for view in whitened.values()]
    for fitted, tested in fold_parts(checked_key(key), units, 2, shifts, shares):
        left, resolved = _held_out_residuals(regressors, hidden, joined, targets, fitted, tested)
        residuals = residuals.at[:, tested.rows].add(left * (tested.weights > 0)[:, None])
        flags.append(resolved)
    return _summarize(residuals, targets, shares, units, [v.z for v in whitened.values()], flags)


def _targets(kernel: FittedKernel, rows: Array, dtype: np.dtype) -> Array:
    count = kernel.feature_count(rows.shape[1])
    if count is not None and count <= max(_MOST_FEATURES, rows.shape[1]):
        return kernel.kernel.features(rows, dtype)
    if kernel.compares_labels:
        raise ValueError(
            f"y holds labels, so its kernel must be Delta(classes), with at most {_MOST_FEATURES:,}"
        )
    return rows.astype(dtype)


def _as_floats(name: str, rows: Array, kernel: FittedKernel, dtype: np.dtype) -> Array:
    if not kernel.compares_labels:
        return rows.astype(dtype)
    exact = evaluate_now(lambda rows: jnp.all(rows.astype(dtype).astype(rows.dtype) == rows), rows)
    valid = require(exact, f"{name} has labels too large for {dtype}; renumber them from 0")
    return nan_unless(valid, rows.astype(dtype))


def _held_out_residuals(
    options: Options, hidden: Array, joined: Array, targets: Array, fitted: Part, tested: Part
) -> tuple[Array, Array]:
    options = options.but(weights=fitted.weights)
    first = regress(options, "h", hidden[fitted.rows], targets[fitted.rows])
    # In-sample residuals would have lost part of what X explains to overfitting.
    second = regress(options, "x", joined[fitted.rows], first.residuals)
    left = targets[tested.rows] - first(hidden[tested.rows])
    resolved = first.view.diagnostics.resolved & second.view.diagnostics.resolved
    return jnp.stack([left, left - second(joined[tested.rows])]), resolved


@jax.jit
def _summarize(
    residuals: Array,
    targets: Array,
    shares: Array,
    units: Array,
    whitened: list[Array],
    flags: list[Array],
) -> Bypass:
    before, after = jnp.sum(residuals**2, 2)
    spread = jnp.sum(centre(targets, shares) ** 2, 1)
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
    finite = jnp.isfinite(jnp.stack(values)).all()
    return Bypass(*nan_unless(finite, values), converged=finite & jnp.stack(flags).all())
