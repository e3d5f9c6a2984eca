"""Is the code linear? What a nonlinear kernel on H adds to the linear one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.rescaled import Normalized, Rescaling
from rjax.numerics.display import showing
from rjax.numerics.pytree import pytree
from rjax.routing.covariates import regress_out
from rjax.routing.methods import Method
from rjax.routing.options import ROLES
from rjax.routing.problem import KernelOption, RidgeOption, one_each, pose
from rjax.routing.results import Scores
from rjax.routing.route import DEFAULT_KERNEL
from rjax.routing.weights import row_shares
from rjax.stats.correlation import correlations, standard_error
from rjax.stats.splits import independent_units, take
from rjax.stats.validate import Validation, validate

_KERNELS = (Linear(), DEFAULT_KERNEL, Linear())


@pytree
class NonlinearGain:
    """The rise in each mode's held-out correlation when H may be read nonlinearly.

    Attributes:
        encoder, decoder: The gains. They can be slightly negative, and are NaN if not testable.
        encoder_error, decoder_error: Their standard errors.
        linear, nonlinear: The two fits, on the same split.
    """

    encoder: Float[Array, " k1"]
    decoder: Float[Array, " k2"]
    encoder_error: Float[Array, " k1"]
    decoder_error: Float[Array, " k2"]
    converged: Bool[Array, ""]
    linear: Validation
    nonlinear: Validation

    __repr__ = showing("encoder", "encoder_error", "decoder", "decoder_error", "converged")


def nonlinear_gain(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    groups: Any = None,
    shifts: bool = False,
    held_out: float = 0.5,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = _KERNELS,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> NonlinearGain:
    """Compare the linear kernel on H with its sum with H's `kernel`, at one absolute ridge.

    The sum holds every linear function at no higher cost, so in-sample σ can only rise. H is
    scaled to a total variance of 1 for the linear part. Options are those of `validate`, but X
    and Y are linear by default: were they not, even H = X would gain, through x² and h².
    """
    kernels, ridges = one_each("kernel", kernel, ROLES), one_each("ridge", ridge, ROLES)
    checked = pose({"x": x, "h": h, "y": y}, kernel=kernel, weights=weights, covariates=covariates)
    options: dict[str, Any] = {"groups": groups, "shifts": shifts, "held_out": held_out, "k": k}
    options |= {"method": method, "weights": weights, "covariates": covariates, "key": key}

    def fit(on_h: BaseKernel, ridge: Any) -> Validation:
        kernel = kernels["x"], on_h, kernels["y"]
        return validate(x, h, y, kernel=kernel, ridge=(ridges["x"], ridge, ridges["y"]), **options)

    plain, both = _nested_kernels(kernels["h"])
    linear = fit(plain, ridges["h"])
    described = linear.routing.h
    constant = described.effective_dimension == 0  # then λ is 0, and any other gives the same
    nonlinear = fit(both, described.ridge + constant)

    tested = linear.held_out_rows
    new = {name: take(view, tested) for name, view in (("x", x), ("h", h), ("y", y))}
    shares = row_shares(take(checked.weights, tested), len(tested), checked.dtype)
    scores = [found.routing.scores(**new) for found in (linear, nonlinear)]
    scores = regress_out(scores, take(checked.covariates, tested), shares)
    units = take(independent_units(groups, shifts, checked.plan.rows), tested)
    errors = _errors(*scores, shares, units)
    return NonlinearGain(
        nonlinear.encoder - linear.encoder,
        nonlinear.decoder - linear.decoder,
        errors[0],
        errors[1],
        linear.routing.converged & nonlinear.routing.converged,
        linear,
        nonlinear,
    )


def _nested_kernels(kernel: BaseKernel) -> tuple[BaseKernel, BaseKernel]:
    """A rescaling applies to both, or its effect would pass for nonlinearity."""
    if kernel.compares_labels:
        raise ValueError(f"kernel on h must be for numbers, to add to a linear one: not {kernel!r}")
    if isinstance(kernel, Rescaling):
        plain, both = _nested_kernels(kernel.kernel)
        return dataclasses.replace(kernel, kernel=plain), dataclasses.replace(kernel, kernel=both)
    return Normalized(Linear()), Normalized(Linear()) + kernel


@jax.jit
def _errors(linear: Scores, nonlinear: Scores, shares: Array, units: Array) -> tuple[Array, Array]:
    units = jnp.unique(units, return_inverse=True, size=len(units))[1]

    def error(outer: str, inner: str) -> Array:
        first, second = (
            correlations(getattr(scores, outer), getattr(scores, inner), shares)[1]
            for scores in (linear, nonlinear)
        )
        return standard_error(second - first, shares, units)

    return error("u", "w"), error("v", "w_tilde")
