"""Weighted means and covariances of several blocks of features, accumulated batch by batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.linalg import matmul, tiles
from rjax.numerics.pytree import pytree

_EXPLAINED = 256  # in units of ε: a smaller share of a variance is what subtracting leaves


@pytree
class Moments:
    """The total weight, each block's mean, and Σ p (a − ā)(b − b̄)ᵀ for chosen pairs of blocks."""

    weight: Array
    means: dict[str, Array]
    products: dict[tuple[str, str], Array]

    def covariance(self, first: str, second: str) -> Array:
        return self.products[first, second] / self.weight


class Centered(NamedTuple):
    """A block's mean, and √p times its centred columns, whole and in tiles."""

    mean: Array
    columns: Array
    tiles: list[Array]


def center(block: Array, weights: Array) -> Centered:
    # Measured from one of its own rows, a constant feature is exactly 0. A product picks that row,
    # because XLA fuses an index into the subtraction, which then runs ten times more slowly.
    heaviest = (jnp.arange(len(weights)) == jnp.argmax(weights)).astype(block.dtype)
    origin = lax.stop_gradient(matmul(heaviest, block))
    moved = block - origin
    shift = matmul(weights * linalg.safe_reciprocal(weights.sum()), moved)
    columns = linalg.safe_sqrt(weights)[:, None] * (moved - shift)
    return Centered(origin + shift, columns, [columns[:, a:b] for a, b in tiles(len(shift))])


def _product(first: Centered, second: Centered) -> Array:
    if first is not second:
        return matmul(first.columns.T, second.columns)
    # XLA has no symmetric product, so each tile off the diagonal is computed once and mirrored.
    count = range(len(first.tiles))
    upper = {(i, j): matmul(first.tiles[i].T, first.tiles[j]) for i in count for j in count[i:]}
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in count] for i in count])


def batch_moments(
    blocks: Mapping[str, Array], weights: Array, pairs: Sequence[tuple[str, str]]
) -> Moments:
    return gather({name: center(block, weights) for name, block in blocks.items()}, weights, pairs)


def gather(
    centered: Mapping[str, Centered], weights: Array, pairs: Sequence[tuple[str, str]]
) -> Moments:
    products = {(a, b): _product(centered[a], centered[b]) for a, b in pairs}
    return Moments(weights.sum(), {name: block.mean for name, block in centered.items()}, products)


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of two sets of rows together, by the update of Chan, Golub and LeVeque."""
    weight = first.weight + second.weight
    share = second.weight * linalg.safe_reciprocal(weight)
    step = {name: second.means[name] - mean for name, mean in first.means.items()}
    products = {
        (a, b): total + second.products[a, b] + jnp.outer(first.weight * share * step[a], step[b])
        for (a, b), total in first.products.items()
    }
    means = {name: mean + share * step[name] for name, mean in first.means.items()}
    return Moments(weight, means, products)


def given(moments: Moments, block: str) -> Moments:
    """The moments of what is left after regressing on `block`, whose covariance is I."""
    products = dict(moments.products)
    for (a, b), total in moments.products.items():
        if block in (a, b):
            continue
        left = total - matmul(moments.covariance(block, a).T, moments.products[block, b])
        if a == b:
            alive = jnp.diag(left) > _EXPLAINED * linalg.epsilon(left.dtype) * jnp.diag(total)
            left = left * (alive[:, None] & alive)
        products[a, b] = left
    return Moments(moments.weight, moments.means, products)
