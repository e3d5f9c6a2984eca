"""The gain in held-out correlation from adding a nonlinear kernel on H to the linear one."""

import dataclasses
from typing import Any

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.inputs.arguments import checked_ranks
from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.wrappers import Normalized, Rescaling
from rjax.numerics.backend import compiled, eager
from rjax.numerics.pytree import pytree, showing
from rjax.routing.definition import route_rows
from rjax.routing.diagnostics import announced
from rjax.routing.fitted_rows import CenteredScores, centered_scores
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.stats.correlation import correlations, standard_error
from rjax.stats.dependence import Dependence
from rjax.stats.evaluate import evidence_on, validation
from rjax.stats.evidence import Validation
from rjax.stats.splits import by_shifts, hold_out, independent_units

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


@eager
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
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> NonlinearGain:
    """Measure how much each mode's held-out correlation rises when H is read nonlinearly.

    One fit has a linear kernel on H, scaled to a total variance of 1. The other adds H's `kernel`
    to it, at the same absolute ridge. The sum holds every linear function at no higher cost, so
    in-sample σ can only rise.

    Args:
        x, h, y: Views, as for `route`.
        groups, shifts, held_out: As for `validate`.
        kernel: One kernel, or one for each view. X and Y are linear by default: otherwise even
            H = X would gain, through x² and h².
        k, ridge, method, mask, weights, covariates, key: As for `validate`.

    Returns:
        A `NonlinearGain`: the `encoder` and `decoder` gains, their standard errors, and both fits.

    Example:
        Y is the square of H, which no linear reading finds. X is already linear in H.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> gain = rjax.calculus.nonlinear_gain(x, x, x**2, k=2)
        >>> print(gain.encoder > 0.3, gain.decoder > 0.3)
        [False False] [ True  True]
    """
    ranks, options = checked_ranks(k), checked_options(kernel, ridge, method, key)
    plain, both = _nested_kernels(options.kernels["h"])
    given = {"mask": mask, "weights": weights, "covariates": covariates, "groups": groups}
    rows = options.using("h", both, None).read({"x": x, "h": h, "y": y}, **given)
    shifts = by_shifts(rows, groups, shifts)
    split, fitted, tested = hold_out(rows, options.seed, shifts, held_out)

    def fit(on_h: BaseKernel, ridge: Any) -> Validation:
        own = options.using("h", on_h, ridge).but(seed=split.fit_seed)
        routing = announced(route_rows(fitted, own, ranks))
        found = evidence_on(routing, tested, split.design, split.test_seed)
        return validation(found, routing, split, rows, weights is not None or mask is not None)

    linear = fit(plain, options.ridges["h"])
    described = linear.routing.h
    constant = described.effective_dimension == 0  # then λ is 0, and any other gives the same
    nonlinear = fit(both, described.ridge + constant)

    scores = [centered_scores(found.routing, tested) for found in (linear, nonlinear)]
    units = independent_units(tested.groups, shifts, len(tested), Dependence(split.design.serial))
    errors = _errors(scores[0], scores[1], tested.all_shares(), units)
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
    """Return the linear kernel, and its sum with `kernel`.

    A rescaling in `kernel` is applied to both, or its effect would pass for nonlinearity.
    """
    if kernel.compares_labels:
        raise ValueError(f"kernel on h must be for numbers, to add to a linear one: not {kernel!r}")
    if isinstance(kernel, Rescaling):
        plain, both = _nested_kernels(kernel.kernel)
        return dataclasses.replace(kernel, kernel=plain), dataclasses.replace(kernel, kernel=both)
    return Normalized(Linear()), Normalized(Linear()) + kernel


@compiled()
def _errors(
    linear: CenteredScores, nonlinear: CenteredScores, shares: Array, units: Array
) -> tuple[Array, Array]:
    def error(outer: str, inner: str) -> Array:
        first, second = (
            correlations(getattr(scores, outer), getattr(scores, inner), shares)[1]
            for scores in (linear, nonlinear)
        )
        return standard_error(second - first, shares, units)

    return error("u", "w"), error("v", "w_tilde")
