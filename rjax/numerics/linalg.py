"""Small linear algebra at full precision, with finite gradients at zero."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from rjax.numerics.backend import blas_threads_for, on_host, xp
from rjax.numerics.derivatives import stop_gradient

_NARROWEST_TILE, _MOST_TILES = 256, 4
_SHORT_SUM = 32


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def matmul(a: Array | np.ndarray, b: Array | np.ndarray) -> Array:
    """The one matrix product of the library. Accelerators default to fewer bits than it needs."""
    if not on_host():
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    with blas_threads_for(2 * a.size * b.size / max(1, a.shape[-1])):
        return xp.matmul(a, b)


def host_matmul(a: Any, b: Any) -> Any:
    """`matmul`, but two NumPy arrays stay on the host and keep their float64."""
    return a @ b if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else matmul(a, b)


def careful_matmul(a: Array, b: Array) -> Array:
    """A product that survives cancellation: the leading 8 bits of each side multiply exactly."""

    def leading(matrix: Array) -> Array:
        step = unit_of(xp.abs(matrix).max()) / 128
        return xp.round(matrix / step) * step

    top_a, top_b = leading(a), leading(b)
    return matmul(top_a, top_b) + (matmul(top_a, b - top_b) + matmul(a - top_a, b))


def without(basis: Array, columns: Array) -> Array:
    """`columns` less their part along an orthonormal `basis`."""
    return columns - matmul(basis, matmul(basis.T, columns))


def cross_product(columns: Array) -> Array:
    """`columns`ᵀ `columns`, at about half the price of a general product."""
    if on_host():
        return matmul(columns.T, columns)
    # XLA has no symmetric product, so each tile off the diagonal is computed once and mirrored.
    parts = [columns[:, start:end] for start, end in tiles(columns.shape[1])]
    count = range(len(parts))
    upper = {(i, j): matmul(parts[i].T, parts[j]) for i in count for j in count[i:]}
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in count] for i in count])


def long_product(a: Array, b: Array) -> Array:
    """`a`ᵀ `b` for few columns. A plain product adds rows in turn, and equal rows round alike."""
    if on_host():
        return matmul(a.astype(float).T, b.astype(float)).astype(a.dtype)
    padding = (0, -len(a) % _SHORT_SUM), (0, 0)
    a, b = (jnp.pad(side, padding).reshape(-1, _SHORT_SUM, side.shape[1]) for side in (a, b))
    return matmul(a.swapaxes(1, 2), b).sum(0)


def tiles(size: int) -> list[tuple[int, int]]:
    """The bounds of a few equal stretches, by which a product skips a mirrored or empty half."""
    count = min(max(size // _NARROWEST_TILE, 1), _MOST_TILES)
    return [(size * i // count, size * (i + 1) // count) for i in range(count)]


def column_dots(a: Array, b: Array) -> Array:
    products = a * b
    if on_host():  # NumPy adds rows one by one, and would lose digits that XLA keeps
        return products.sum(-2, dtype=np.float64).astype(products.dtype)
    return products.sum(-2)


def squared_norms(rows: Array) -> Array:
    return xp.einsum("...i,...i->...", rows, rows) if on_host() else jnp.sum(rows * rows, axis=-1)


def farthest(rows: Array, origin: Array) -> Array:
    """How far each column strays from an origin. That is not finite if one of its values is."""
    if on_host():
        return xp.maximum(rows.max(0) - origin, origin - rows.min(0))
    distance = jnp.abs(rows.astype(origin.dtype) - origin)
    return jnp.where(jnp.isnan(distance), jnp.inf, distance).max(0)  # XLA may skip NaN


def heaviest_row(rows: Array, weights: Array) -> Array:
    """The first row of the greatest weight. Carries no gradient."""
    if on_host():
        return rows[xp.argmax(weights)]
    # XLA would fuse an index into a subtraction, which then runs ten times more slowly.
    heaviest = (jnp.arange(len(weights)) == jnp.argmax(weights)).astype(rows.dtype)
    return stop_gradient(matmul(heaviest, rows))


def cheapest_pairs(costs: Array) -> tuple[Array, ...]:
    """The rows and columns of the assignment that costs least."""
    # `import rjax` loads neither of these.
    if on_host():
        from scipy.optimize import linear_sum_assignment as assign
    else:
        from optax.assignment import hungarian_algorithm as assign
    return tuple(assign(costs))


def symmetrize(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def add_diagonal(matrix: Array, diagonal: Array | float) -> Array:
    return matrix + xp.eye(len(matrix), dtype=matrix.dtype) * diagonal


def running_max(values: Array) -> Array:
    return xp.maximum.accumulate(values) if on_host() else lax.cummax(values)


def running_min(values: Array) -> Array:
    return xp.minimum.accumulate(values) if on_host() else lax.cummin(values)


def rsqrt(value: Array) -> Array:
    return 1 / xp.sqrt(value) if on_host() else lax.rsqrt(value)


def erf_inverse(value: Array) -> Array:
    from scipy.special import erfinv

    return erfinv(value) if on_host() else lax.erf_inv(value)


def nonzero(value: Array) -> Array:
    """`value`, with 1 in place of 0: a safe denominator."""
    return xp.where(value == 0, 1, value)


def safe_sqrt(value: Array) -> Array:
    """The square root, with value and gradient 0 at or below 0. NaN stays NaN."""
    if on_host():
        return xp.sqrt(xp.maximum(value, 0))
    empty = value <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, value)))


def safe_norm(array: Array) -> Array:
    """The Frobenius norm, with a gradient of 0 at 0."""
    return safe_sqrt(xp.sum(array**2))


def safe_log(value: Array) -> Array:
    """−inf at 0, with a gradient of 0 there."""
    return xp.where(value == 0, -np.inf, xp.log(nonzero(value)))


def safe_reciprocal(value: Array) -> Array:
    return xp.where(value == 0, 0, 1 / nonzero(value))


def unit_of(value: Array) -> Array:
    """The power of two at or below `value`, or 1 for 0: an exact divisor, with no gradient."""
    value = stop_gradient(value)
    info = jnp.finfo(value.dtype)
    bits = value.view(f"int{info.bits}") >> info.nmant << info.nmant
    return nonzero(bits.view(value.dtype))


def zero_unless_finite(matrix: Array) -> Array:
    """Keep NaN away from iterative factorisations, which need not terminate on it."""
    return xp.where(xp.isfinite(matrix), matrix, 0)


def angle_of(cosine: Array) -> Array:
    """The arc cosine, with a finite gradient at 1, and 0 for what rounding has put beyond it."""
    return xp.arctan2(safe_sqrt(1 - cosine**2), cosine)
