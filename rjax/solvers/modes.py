"""What both solvers return for a pair of views, and the gaps and ties of a spectrum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from rjax.numerics import linalg
from rjax.numerics.control import nan_unless
from rjax.numerics.pytree import pytree

TIE_SHARE = 0.01


@pytree
class PairDiagnostics:
    """How far the k modes of one pair of views can be trusted.

    Attributes:
        converged: The solver met its own test.
        residual: What that test measured. Dual solver: the worst residual over its gap, which
            must be under 0.1. Primal solver: the rounding error of a correlation, under 0.003.
        floor: Correlations at or below this cannot be told from rounding, and are set to 0.
        gaps: The distance from each correlation to its nearer neighbour, number k + 1 included.
        blocks: For each mode, the first mode of its block of ties. Within a block, modes are
            defined only up to a rotation.
        splits_tie: Mode k is tied with mode k + 1, so which of them is kept is arbitrary.
    """

    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    floor: Float[Array, ""]
    gaps: Float[Array, " k"]
    blocks: Int[Array, " k"]
    splits_tie: Bool[Array, ""]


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

    def flipped(self, where: Array) -> "Modes":
        sign = jnp.where(where, -1, 1).astype(self.correlations.dtype)
        return self._replace(
            outer_coefficients=self.outer_coefficients * sign,
            inner_coefficients=self.inner_coefficients * sign,
            vectors=self.vectors * sign,
            covectors=self.covectors * sign,
        )


def overlaps(encoder: Modes, decoder: Modes) -> Array:
    """The routing matrix R."""
    solved = jnp.isfinite(encoder.correlations[0] + decoder.correlations[0])
    return nan_unless(solved, linalg.matmul(encoder.covectors.T, decoder.vectors))


def diagnose(
    correlations: Array,
    following: Array,
    *,
    floor: Array,
    blur: Array,
    residual: Array,
    converged: Array,
) -> PairDiagnostics:
    """Diagnostics of k correlations, given number k + 1 and the rounding error `blur` of each."""
    spectrum = jnp.append(correlations, following)
    steps = jnp.maximum(spectrum[:-1] - spectrum[1:], 0)
    gaps = jnp.minimum(steps, jnp.append(steps[0], steps[:-1]))

    # The rule |Δμ| ≤ 0.01 μ + floor² (1 + μ) on μ = σ²/(1 − σ²), in a form that holds at σ = 1.
    upper, lower = spectrum[:-1] ** 2, spectrum[1:] ** 2
    allowed = (TIE_SHARE * lower + floor**2) * (1 - upper) + 2 * blur * spectrum[:-1]
    tied = (upper - lower <= allowed) & (lower > 0)
    starts = jnp.append(True, ~tied[:-1])
    blocks = lax.cummax(jnp.where(starts, jnp.arange(len(gaps), dtype=jnp.int32), 0))
    residual, floor = lax.stop_gradient((residual, floor))
    return PairDiagnostics(converged, residual, floor, gaps, blocks, tied[-1])


def information(correlations: Array, noise: Array | float) -> Array:
    """−½ Σ log₂(1 − σ²), which is infinite if some σ is within `noise` of 1."""
    certain = correlations >= 1 - noise
    bits = -jnp.log2(1 - jnp.where(certain, 0, correlations) ** 2) / 2
    return jnp.where(certain, jnp.inf, bits).sum(-1)


def pad_modes(array: Array, count: int) -> Array:
    """Cut the last axis to `count`, or fill it with zeros."""
    array = array[..., :count]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count - array.shape[-1])])
