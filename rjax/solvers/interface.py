"""What every solver takes and gives: the ridge, the modes of a pair, and their gaps and ties.

Each solver has statistics, whose `whiten(ridge)` gives a view. A view has `modes(inner, count)`,
`reference_covariances(modes)`, `offsets(coefficients)`, and the figures of `ViewDiagnostics`.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int

from rjax.numerics import linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.pytree import pytree, static

TIE_SHARE = 0.01
# The largest ε/ρ that still holds σ to 1e-3. In float32 it admits relative ridges down to 1e-5.
COARSEST_NOISE = 0.0125
LARGEST_SHORTFALL = 0.02


@pytree
class Relative:
    """The ridge λ = `rho` · tr C, which does not depend on the unit of the view.

    Args:
        rho: The ridge as a share of the view's total variance in feature space.

    Example:
        >>> import rjax
        >>> view = rjax.whiten([-2.0, 2.0], kernel=rjax.Linear(), ridge=rjax.Relative(0.25))
        >>> print(f"{view.diagnostics.ridge:.3f}")
        1.000
    """

    rho: ArrayLike


Ridge = Relative | ArrayLike


@pytree
class Penalty:
    """Either kind of ridge in one form: λ = absolute + relative · tr C, for N `rows`.

    It `is_mild` if shapes alone show that it is no smaller than the default for as many rows.
    """

    absolute: Array
    relative: Array
    rows: Array
    is_mild: bool = static(default=False)


def penalty(ridge: Ridge, rows: ArrayLike, dtype: DTypeLike) -> Penalty:
    zero, count = xp.zeros((), dtype), xp.asarray(rows, dtype)
    if isinstance(ridge, Relative):
        return Penalty(zero, xp.asarray(ridge.rho, dtype), count)
    return Penalty(xp.asarray(ridge, dtype), zero, count)


class Scaled(NamedTuple):
    """A ridge in a unit where the view's numbers are near 1, so that nothing overflows."""

    ridge: Array
    trace: Array
    unit: Array

    @property
    def absolute(self) -> Array:
        return self.ridge * self.unit

    @property
    def relative(self) -> Array:
        return self.ridge / linalg.nonzero(self.trace)


def scale_ridge(ridge: Penalty, trace: Array) -> Scaled:
    unit = linalg.unit_of(trace)
    return Scaled(ridge.absolute / unit + ridge.relative * (trace / unit), trace / unit, unit)


@pytree
class PairDiagnostics:
    """How far the k modes of one pair of views can be trusted.

    Attributes:
        converged: The solver met its own test.
        residual: What that test measured. On Gram matrices, the worst residual over its gap, which
            must be under 0.1. On features, the rounding error of a correlation, under 0.003.
        floor: Correlations at or below this cannot be told from rounding, and are set to 0.
        gaps: The distance from each correlation to its nearer neighbour, number k + 1 included.
        blocks: For each mode, the first mode of its block of ties. Within a block, modes are
            defined only up to a rotation.
        splits_tie: Mode k is tied with mode k + 1, so which of them is kept is arbitrary.
        shortfall: For the outer view and the inner one, an estimate of how far any correlation
            would still rise with endless landmarks; 0 for a view that has none.
        too_few_landmarks: The default method chose them, and their shortfalls sum to over 0.02.
        total: For a causal decoder, Σ τ² over all of its modes, kept or not.
        noise: For a causal decoder, about how far random cotangents leave each τ from what exact
            Jacobians give on these rows. There `residual` and `shortfall` are shares of τ₁.
    """

    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    floor: Float[Array, ""]
    gaps: Float[Array, " k"]
    blocks: Int[Array, " k"]
    splits_tie: Bool[Array, ""]
    shortfall: Float[Array, " 2"]
    too_few_landmarks: Bool[Array, ""]
    total: Float[Array, ""] | None = None
    noise: Float[Array, " k"] | None = None


class Modes(NamedTuple):
    """The top modes of an outer view (X or Y) against the inner one (H), a column each.

    The coefficients give scores. Between two pairs with the same inner view, the overlaps of
    their inner modes are `a.covectors`ᵀ `b.vectors`. NaN correlations mark a failure.
    """

    correlations: Array
    outer_coefficients: Array
    inner_coefficients: Array
    vectors: Array
    covectors: Array
    diagnostics: PairDiagnostics


def diagnose(
    correlations: Array,
    following: Array,
    *,
    floor: Array,
    blur: Array,
    residual: Array,
    converged: Array,
    shortfall: Array | None = None,
) -> PairDiagnostics:
    """Diagnostics of k correlations, given number k + 1 and the rounding error `blur` of each."""
    spectrum = xp.append(correlations, following)
    steps = xp.maximum(spectrum[:-1] - spectrum[1:], 0)
    gaps = xp.minimum(steps, xp.append(steps[0], steps[:-1]))

    # The rule |Δμ| ≤ 0.01 μ + floor² (1 + μ) on μ = σ²/(1 − σ²), in a form that holds at σ = 1.
    upper, lower = spectrum[:-1] ** 2, spectrum[1:] ** 2
    allowed = (TIE_SHARE * lower + floor**2) * (1 - upper) + 2 * blur * spectrum[:-1]
    tied = (upper - lower <= allowed) & (lower > 0)
    starts = xp.append(True, ~tied[:-1])
    blocks = linalg.running_max(xp.where(starts, xp.arange(len(gaps), dtype=np.int32), 0))
    residual, floor = stop_gradient((residual, floor))
    landmarks = xp.zeros(2, gaps.dtype) if shortfall is None else shortfall, xp.zeros((), bool)
    return PairDiagnostics(converged, residual, floor, gaps, blocks, tied[-1], *landmarks)


def information(correlations: Array, noise: Array | float) -> Array:
    """−½ Σ log₂(1 − σ²), which is infinite if some σ is within `noise` of 1."""
    certain = correlations >= 1 - noise
    bits = -xp.log2(1 - xp.where(certain, 0, correlations) ** 2) / 2
    return xp.where(certain, np.inf, bits).sum(-1)


def pad_modes(array: Array, count: int) -> Array:
    """Cut the last axis to `count`, or fill it with zeros."""
    array = array[..., :count]
    return xp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count - array.shape[-1])])
