"""The top singular triplets of a matrix, with a derivative that is finite at ties."""

import functools
import math
from typing import NamedTuple

from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import xp
from rjax.numerics.derivatives import CustomJVP, first_order_only
from rjax.numerics.linalg import matmul


class Triplets(NamedTuple):
    """k left vectors, k + 1 values in falling order, and k right vectors, fewer if the size is."""

    left: Array
    values: Array
    right: Array


@functools.partial(CustomJVP, nondiff_argnums=(2, 3))
def top_triplets(matrix: Array, floor: Array, count: int, squared: bool = False) -> Triplets:
    """The top triplets of a matrix of norm at most 1. Those at or below `floor` are zeros.

    `squared` takes them from M Mᵀ, which is several times quicker, and needs a floor above √ε.
    """
    return _cut(_decompose(matrix, floor, squared), count)


@top_triplets.defjvp
def _top_triplets_jvp(
    count: int, squared: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Triplets, Triplets]:
    matrix, floor = first_order_only(primals)
    full = _decompose(matrix, floor, squared)
    left, values, right = top = _cut(full, count)
    values = values[:count]
    onto_left, onto_right = matmul(tangents[0], right), matmul(tangents[0].T, left)
    forward, backward = matmul(full.left.T, onto_left), matmul(full.right.T, onto_right)

    eps = linalg.epsilon(matrix.dtype)
    differences, sums = values - full.values[:, None], values + full.values[:, None]
    # A gap counts relative to the nearer of 0 and 1, since correlations crowd against both.
    apart = xp.abs(differences) > math.sqrt(eps) * sums / 2 * xp.abs(1 - sums / 2) + 64 * eps
    together = (forward + backward) / 2 * xp.where(apart, linalg.safe_reciprocal(differences), 0)
    against = (forward - backward) / 2 * linalg.safe_reciprocal(sums)

    inverse = linalg.safe_reciprocal(values)
    d_left = matmul(full.left, together + against - forward * inverse) + onto_left * inverse
    d_right = matmul(full.right, together - against - backward * inverse) + onto_right * inverse
    d_values = xp.zeros_like(top.values).at[: len(values)].set(xp.diagonal(forward))
    return top, Triplets(d_left, d_values, d_right)


def _decompose(matrix: Array, floor: Array, squared: bool) -> Triplets:
    matrix = linalg.zero_unless_finite(matrix)
    if squared:
        left, values, right = _through_square(matrix)
    else:
        left, values, rows = factorize.svd(matrix)
        right = rows.T
    return Triplets(*(xp.where(values > floor, part, 0) for part in (left, values, right)))


def _through_square(matrix: Array) -> Triplets:
    if matrix.shape[0] > matrix.shape[1]:
        return Triplets(*reversed(_through_square(matrix.T)))
    left = factorize.eigh(-matmul(matrix, matrix.T))[1]
    scaled = matmul(matrix.T, left)
    norms = xp.sqrt(linalg.column_dots(scaled, scaled))
    return Triplets(left, linalg.running_min(norms), scaled * linalg.safe_reciprocal(norms))


def _cut(full: Triplets, count: int) -> Triplets:
    return Triplets(full.left[:, :count], full.values[: count + 1], full.right[:, :count])
