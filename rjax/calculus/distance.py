"""The distance d_IO between two systems, less what noise in their outputs adds to it.

With P the smoother of X and D the difference of the whitened outputs, d² = Σᵢⱼ Pᵢⱼ Dᵢ·Dⱼ. Noise
adds to the terms i = j. Its size is read from the residuals, so a noiseless system loses nothing.
"""

from typing import NamedTuple

from jax import Array

from rjax.numerics import linalg
from rjax.numerics.backend import compiled, xp
from rjax.numerics.linalg import matmul, squared_norms

_LEAST_SHARED = 0.01


class Smoother(NamedTuple):
    """Z_X and √p; the diagonal of P; and the share of each row's noise that its residual keeps.

    `pools` is False if P never averages two rows, and so cannot tell noise from signal.
    """

    whitened: Array
    roots: Array
    leverages: Array
    kept: Array
    pools: Array


class EndToEnd(NamedTuple):
    """C̃_XY; and for each row, its noise, and its prediction by the other rows."""

    operator: Array
    noise: Array
    by_others: Array


@compiled()
def smoother_of(whitened: Array, shares: Array) -> Smoother:
    leverages = squared_norms(whitened)
    squares = xp.sum(matmul(whitened, linalg.cross_product(whitened)) * whitened, 1)
    kept = xp.maximum(1 - shares - 2 * leverages + squares, 1e-4)
    # Centring alone puts 1/N of P off its diagonal.
    pools = xp.sum(leverages**2) < (1 - _LEAST_SHARED - 2 * xp.sum(shares**2)) * squares.sum()
    return Smoother(whitened, linalg.safe_sqrt(shares), leverages, kept, pools)


def end_to_end(smoother: Smoother, outputs: Array) -> EndToEnd:
    operator = matmul(smoother.whitened.T, outputs)
    centered = outputs - xp.outer(smoother.roots, matmul(smoother.roots, outputs))
    fitted = matmul(smoother.whitened, operator)
    noise = (centered - fitted) * linalg.rsqrt(smoother.kept)[:, None]
    return EndToEnd(operator, noise, fitted - smoother.leverages[:, None] * centered)


def distance_between(a: EndToEnd, b: EndToEnd, smoother: Smoother) -> tuple[Array, Array, Array]:
    """d_IO, its standard error, and √(‖C̃¹‖² + ‖C̃²‖²), which is at least d_IO / √2."""

    def squared(each: EndToEnd) -> Array:
        by_chance = matmul(smoother.leverages, squared_norms(each.noise))
        return xp.maximum(xp.sum(each.operator**2) - xp.where(smoother.pools, by_chance, 0), 0)

    apart = EndToEnd(*(first - second for first, second in zip(a, b, strict=True)))
    square, deviation = (
        squared(apart),
        2 * linalg.safe_norm(xp.sum(apart.noise * apart.by_others, 1)),
    )
    distance = linalg.safe_sqrt(square)
    error = xp.maximum(
        linalg.safe_sqrt(square + deviation) - distance,
        distance - linalg.safe_sqrt(square - deviation),
    )
    size = linalg.safe_sqrt(xp.maximum(squared(a) + squared(b), square / 2))
    return distance, xp.where(smoother.pools, error, distance), size
