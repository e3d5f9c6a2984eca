"""Kernels that fall off with Euclidean distance, and their random Fourier features."""

import abc
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, require_scalar
from rjax.kernels.base import MOST_LANDMARKS, BaseKernel
from rjax.kernels.sample import Sample
from rjax.kernels.wrappers import Affine
from rjax.numerics import linalg, random
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.distances import FAR, gaussian_less_one, median_distance, squared_distances
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static

_SERIES_RADIUS, _SERIES_TERMS = 0.5, 16
_MATERN_ORDERS = (0.5, 1.5, 2.5, 3.5, 4.5)


class Decaying(BaseKernel):
    """A kernel that falls off over `bandwidth` · `scale`, which are fields of each subclass."""

    length_field = "bandwidth"
    bandwidth: ArrayLike | None
    scale: ArrayLike

    def check(self, name: str) -> Valid:
        valid = require_scalar(f"the scale of the kernel on {name}", self.scale)
        if self.bandwidth is None:
            return valid
        return valid & require_scalar(f"the bandwidth of the kernel on {name}", self.bandwidth)

    def fitted_bandwidth(self) -> ArrayLike | None:
        return self.bandwidth

    @property
    def has_bandwidth(self) -> bool:
        return True

    def widened(self, factor: ArrayLike) -> Self:
        name = "scale" if self.bandwidth is None else "bandwidth"  # once fitted, scale is unused
        return self.but(**{name: getattr(self, name) * factor})

    def frozen_at(self, bandwidth: ArrayLike, dtype: np.dtype) -> Self:
        scaled = xp.asarray(bandwidth, dtype) * xp.asarray(self.scale, dtype)
        return self.but(bandwidth=scaled, scale=1.0)


class Radial(Decaying):
    """A function of the distance. A subclass gives its `profile`, and may give `frequencies`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "profile" in vars(cls) and "frequencies" not in vars(cls):
            cls.frequencies = Radial.frequencies

    @abc.abstractmethod
    def profile(self, squared: Array, *, reduced: bool) -> Array:
        """The kernel, less a constant if `reduced`, from squared distances in bandwidths."""

    def frequencies(self, seed: Array, shape: tuple[int, int]) -> Array:
        """Draws from the Fourier transform of the profile, a column each."""
        raise NotImplementedError(f"{self!r} has no Fourier features")

    @property
    def ignores_offsets(self) -> bool:
        return True

    @property
    def far(self) -> float:
        return FAR

    def fit(self, sample: Sample) -> Affine:
        means = stop_gradient(sample.column_means)
        # A mean that a few outliers made is no offset, and taking it off would round the rest.
        is_offset = sample.mean(lambda rows: (rows - means) ** 2) < 9 * means**2
        centering = Affine(self, xp.where(is_offset & self.ignores_offsets, means, 0))
        bandwidth = self.bandwidth
        if bandwidth is None:
            centered = sample.then(lambda rows: centering.apply(rows, sample.dtype))
            bandwidth = median_distance(*centered.pairs_for_median())
        return Affine(self.frozen_at(bandwidth, sample.dtype), centering.centre)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return self.profile(self._squared(a, b, dtype), reduced=reduced)

    def gram_by_scale(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array
    ) -> Callable[[Array], Array]:
        squared = self._squared(a, b, dtype, xp.where(narrowest > 0, narrowest, 0))
        return lambda scale: self.profile(squared * scale**-2, reduced=True)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return self.profile(xp.zeros(len(rows), dtype), reduced=True)

    def in_bandwidths(self, a: Array, b: Array, dtype: np.dtype) -> Array:
        return self._squared(a, b, dtype)

    def _squared(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array | float = 1.0
    ) -> Array:
        """The squared distances in bandwidths, exact enough for any scale from `narrowest` up."""
        bandwidth = xp.asarray(self.bandwidth, dtype)
        unit = linalg.unit_of(bandwidth)
        squared = squared_distances(a / unit, b / unit, self.far * stop_gradient(narrowest) ** 2)
        squared *= (bandwidth / unit) ** -2
        return squared

    def fourier_count(self, width: int, size: int) -> int | None:
        return None if type(self).frequencies is Radial.frequencies else size + size % 2

    def with_fourier_features(
        self, seed: Array, width: int, size: int, dtype: np.dtype
    ) -> "Sinusoids":
        frequencies = self.frequencies(seed, (width, (size + 1) // 2)).astype(dtype)
        return Sinusoids(frequencies, xp.asarray(self.bandwidth, dtype))


@pytree
class RBF(Radial):
    """k(a, b) = exp(−‖a − b‖² / 2s²), with s = `bandwidth` · `scale`.

    Args:
        bandwidth: None is the median of the non-zero distances between rows, taken as the mean of
            their middle 2%.
        scale: Multiplies the bandwidth.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([0.0, 2.0], kernel=rjax.RBF(2.0))[0]).round(3))
        [1.    0.607]
    """

    stored_as = "rbf"
    bandwidth: ArrayLike | None = None
    scale: ArrayLike = 1.0

    def profile(self, squared: Array, *, reduced: bool) -> Array:
        return gaussian_less_one(squared) if reduced else xp.exp(-0.5 * squared)

    def frequencies(self, seed: Array, shape: tuple[int, int]) -> Array:
        return random.normal(seed, shape)

    def default_landmarks(self, width: int) -> int:
        """Enough for the cubic polynomials of a narrow view."""
        cubics = math.comb(width + 3, 3)
        wanted = min(max(cubics, 128), max(512, 128 + 64 * math.sqrt(width) / 3))
        return min(64 * math.ceil(wanted / 64), MOST_LANDMARKS)


@pytree
class Matern(Radial):
    """The Matérn kernel, whose functions are rougher than those of `RBF`.

    With r = √(2ν) ‖a − b‖ / s, the first three are e⁻ʳ, (1 + r) e⁻ʳ and (1 + r + r²/3) e⁻ʳ.

    Args:
        nu: The smoothness ν: 0.5, 1.5, 2.5, 3.5 or 4.5.
        bandwidth, scale: As for `RBF`.

    Example:
        >>> import numpy as np, rjax
        >>> print(np.asarray(rjax.gram([0.0, 2.0], kernel=rjax.Matern(0.5, 2.0))[0]).round(3))
        [1.    0.368]
    """

    stored_as = "matern"
    nu: float = static(default=1.5)
    bandwidth: ArrayLike | None = None
    scale: ArrayLike = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.nu, float | np.floating) or self.nu not in _MATERN_ORDERS:
            raise ValueError(f"kernel: Matern's nu must be in {_MATERN_ORDERS}, not {self.nu!r}")

    @property
    def far(self) -> float:
        # The cusp of ν = ½ turns an error of ε in a squared distance into one of √ε.
        return 0.0 if self.nu == 0.5 else FAR

    def profile(self, squared: Array, *, reduced: bool) -> Array:
        radius = linalg.safe_sqrt(2 * float(self.nu) * squared)
        polynomial, series = _matern_coefficients(int(self.nu))
        capped = xp.minimum(radius, 1e3)  # the polynomial must not overflow where e⁻ʳ is 0
        value = _horner(polynomial, capped) * xp.exp(-capped)
        if not reduced:
            return value
        near = _horner(series, xp.minimum(radius, 2 * _SERIES_RADIUS))
        return xp.where(radius < _SERIES_RADIUS, near, value - 1)

    def frequencies(self, seed: Array, shape: tuple[int, int]) -> Array:
        """Student's t with 2ν degrees of freedom."""
        normal_seed, spread_seed = random.split(seed)
        spread = random.normal(spread_seed, (int(2 * self.nu), shape[1]))
        return random.normal(normal_seed, shape) * linalg.rsqrt(xp.mean(spread**2, 0))


@pytree
class Sinusoids(BaseKernel):
    """Random Fourier features: a sine and a cosine for each column of `frequencies`."""

    stored_as = "sinusoids"
    frequencies: Array
    bandwidth: Array

    @property
    def has_bandwidth(self) -> bool:
        return True

    def widened(self, factor: ArrayLike) -> Self:
        return self.but(bandwidth=self.bandwidth * factor)

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        return matmul(self.features(a, dtype), self.features(b, dtype).T)

    def feature_count(self, width: int) -> int:
        return 2 * self.frequencies.shape[1]

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        half = matmul(rows / self.bandwidth, self.frequencies) / 2
        sine, cosine = xp.sin(half), xp.cos(half)
        # sin θ and 1 − cos θ, which keeps its digits at a wide bandwidth.
        return xp.hstack([sine * cosine, sine * sine]) * (2 / math.sqrt(half.shape[1]))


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
    value = xp.zeros_like(at)
    for coefficient in reversed(coefficients):
        value = value * at + float(coefficient)
    return value
