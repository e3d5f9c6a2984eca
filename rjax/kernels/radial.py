"""Kernels that fall off with Euclidean distance, and their random Fourier features."""

import abc
import dataclasses
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rjax.kernels import distances
from rjax.kernels.base import BaseKernel
from rjax.kernels.median import median_distance
from rjax.kernels.rescaled import Affine
from rjax.kernels.sample import Sample
from rjax.numerics import linalg
from rjax.numerics.checks import Valid, require_scalar
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static

_SERIES_RADIUS, _SERIES_TERMS = 0.5, 16
_MATERN_ORDERS = (0.5, 1.5, 2.5, 3.5, 4.5)


class Decaying(BaseKernel):
    """A kernel that is 1 between equal rows and falls off over `bandwidth` · `scale`."""

    bandwidth: ArrayLike | None
    scale: ArrayLike

    def check(self, name: str, rows: Array) -> Valid:
        valid = require_scalar(f"the scale of the kernel on {name}", self.scale)
        if self.bandwidth is None:
            return valid
        return valid & require_scalar(f"the bandwidth of the kernel on {name}", self.bandwidth)

    def fitted_bandwidth(self) -> ArrayLike | None:
        return self.bandwidth

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return jnp.zeros(len(rows), dtype)

    def _frozen_at(self, bandwidth: ArrayLike, dtype: np.dtype) -> BaseKernel:
        scaled = jnp.asarray(bandwidth, dtype) * jnp.asarray(self.scale, dtype)
        return dataclasses.replace(self, bandwidth=scaled, scale=1.0)  # pyright: ignore[reportArgumentType]


class Radial(Decaying):
    @property
    def ignores_offsets(self) -> bool:
        return True

    @property
    def far(self) -> float:
        return distances.FAR

    @abc.abstractmethod
    def profile(self, squared: Array, *, reduced: bool) -> Array:
        """The kernel, less 1 if `reduced`, from squared distances in bandwidths."""

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.normal(key, shape, jnp.float32)

    def fit(self, sample: Sample) -> Affine:
        means = lax.stop_gradient(sample.column_means())
        # A mean that a few outliers made is no offset, and taking it off would round the rest.
        is_offset = sample.mean(lambda rows: (rows - means) ** 2) < 9 * means**2
        centering = Affine(self, jnp.where(is_offset, means, 0))
        bandwidth = self.bandwidth
        if bandwidth is None:
            bandwidth = median_distance(sample.then(lambda x: centering.apply(x, sample.dtype)))
        return Affine(self._frozen_at(bandwidth, sample.dtype), centering.centre)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return self.profile(self.squared_bandwidths(a, b, dtype), reduced=reduced)

    def squared_bandwidths(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array | float = 1.0
    ) -> Array:
        """The squared distances in bandwidths, exact enough for any scale from `narrowest` up."""
        bandwidth = jnp.asarray(self.bandwidth, dtype)
        unit = linalg.unit_of(bandwidth)
        return (
            distances.squared_distances(a / unit, b / unit, self.far * narrowest**2)
            * (bandwidth / unit) ** -2
        )

    def fourier_count(self, width: int, size: int) -> int:
        return size + size % 2

    def with_fourier_features(
        self, key: Array, width: int, size: int, dtype: np.dtype
    ) -> "Sinusoids":
        frequencies = self._frequencies(key, (width, (size + 1) // 2)).astype(dtype)
        return Sinusoids(frequencies, jnp.asarray(self.bandwidth, dtype))


@pytree
class RBF(Radial):
    """k(a, b) = exp(−‖a − b‖² / 2s²), with s = `bandwidth` · `scale`.

    A `bandwidth` of None is the median of the non-zero distances between rows.
    """

    bandwidth: ArrayLike | None = None
    scale: ArrayLike = 1.0

    def profile(self, squared: Array, *, reduced: bool) -> Array:
        return jnp.expm1(-squared / 2) if reduced else jnp.exp(-squared / 2)


@pytree
class Matern(Radial):
    """The Matérn kernel of smoothness `nu` (0.5, 1.5, ..., 4.5), with the bandwidth of `RBF`.

    With r = √(2ν) ‖a − b‖ / s, the first three are e⁻ʳ, (1 + r) e⁻ʳ and (1 + r + r²/3) e⁻ʳ.
    """

    nu: float = static(default=1.5)
    bandwidth: ArrayLike | None = None
    scale: ArrayLike = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.nu, float | np.floating) or self.nu not in _MATERN_ORDERS:
            raise ValueError(f"kernel: Matern's nu must be in {_MATERN_ORDERS}, not {self.nu!r}")

    @property
    def far(self) -> float:
        # The cusp of ν = ½ turns an error of ε in a squared distance into one of √ε.
        return 0.0 if self.nu == 0.5 else distances.FAR

    def profile(self, squared: Array, *, reduced: bool) -> Array:
        radius = linalg.safe_sqrt(2 * float(self.nu) * squared)
        polynomial, series = _matern_coefficients(int(self.nu))
        capped = jnp.minimum(radius, 1e3)  # the polynomial must not overflow where e⁻ʳ is 0
        value = _horner(polynomial, capped) * jnp.exp(-capped)
        if not reduced:
            return value
        near = _horner(series, jnp.minimum(radius, 2 * _SERIES_RADIUS))
        return jnp.where(radius < _SERIES_RADIUS, near, value - 1)

    def _frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        normal_key, spread_key = jax.random.split(key)
        # Student's t with 2ν degrees of freedom.
        spread = jax.random.normal(spread_key, (int(2 * self.nu), shape[1]), jnp.float32)
        return super()._frequencies(normal_key, shape) * lax.rsqrt(jnp.mean(spread**2, 0))


@pytree
class Sinusoids(BaseKernel):
    """Random Fourier features: a sine and a cosine for each column of `frequencies`."""

    frequencies: Array
    bandwidth: Array

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return matmul(self.features(a, dtype), self.features(b, dtype).T)

    def feature_count(self, width: int) -> int:
        return 2 * self.frequencies.shape[1]

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        half = matmul(rows / self.bandwidth, self.frequencies) / 2
        sine, cosine = jnp.sin(half), jnp.cos(half)
        # sin θ and 1 − cos θ, which keeps its digits at a wide bandwidth.
        return jnp.hstack([sine * cosine, sine * sine]) * (2 / math.sqrt(half.shape[1]))


def _matern_coefficients(order: int) -> tuple[list[Fraction], list[Fraction]]:
    """Ascending coefficients of the polynomial p, and of the Taylor series of p(r) e⁻ʳ − 1."""
    polynomial = [
        Fraction(2**i * math.comb(order, i), math.perm(2 * order, i)) for i in range(order + 1)
    ]
    series = [
        sum(
            (
                c * (-1) ** (n - i) / math.factorial(n - i)
                for i, c in enumerate(polynomial[: n + 1])
            ),
            Fraction(0),
        )
        for n in range(1, _SERIES_TERMS)
    ]
    return polynomial, [Fraction(0), *series]


def _horner(coefficients: list[Fraction], at: Array) -> Array:
    value = jnp.zeros_like(at)
    for coefficient in reversed(coefficients):
        value = value * at + float(coefficient)
    return value
