"""Weighted means and covariances of several blocks of features, accumulated batch by batch."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree

_SYMMETRIC_BLOCK = 256
_EXPLAINED = 256  # in units of ε: a smaller share of a variance is what subtracting leaves


@pytree
class Moments:
    """The total weight, each block's mean, and Σ p (a − ā)(b − b̄)ᵀ for chosen pairs of blocks."""

    weight: Array
    means: dict[str, Array]
    products: dict[tuple[str, str], Array]

    def covariance(self, first: str, second: str) -> Array:
        return self.products[first, second] / self.weight


def batch_moments(
    blocks: Mapping[str, Array], weights: Array, pairs: Sequence[tuple[str, str]]
) -> Moments:
    weight = weights.sum()
    share = weights * linalg.safe_reciprocal(weight)
    root, anchor = linalg.safe_sqrt(weights)[:, None], jnp.argmax(weights)
    means, centred = {}, {}
    for name, block in blocks.items():
        # Measured from one of its own rows, a constant feature is exactly 0.
        origin = lax.stop_gradient(block[anchor])
        shift = matmul(share, block - origin)
        means[name], centred[name] = origin + shift, root * (block - origin - shift)
    products = {
        (a, b): _own_product(centred[a]) if a == b else matmul(centred[a].T, centred[b])
        for a, b in pairs
    }
    return Moments(weight, means, products)


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of two sets of rows together, by the update of Chan, Golub and LeVeque."""
    weight = first.weight + second.weight
    share = second.weight * linalg.safe_reciprocal(weight)
    step = {name: second.means[name] - mean for name, mean in first.means.items()}
    products = {
        (a, b): product + second.products[a, b] + jnp.outer(first.weight * share * step[a], step[b])
        for (a, b), product in first.products.items()
    }
    means = {name: mean + share * step[name] for name, mean in first.means.items()}
    return Moments(weight, means, products)


def given(moments: Moments, block: str) -> Moments:
    """The moments of what is left after regressing on `block`, whose covariance is I."""
    products = dict(moments.products)
    for (a, b), product in moments.products.items():
        if block in (a, b):
            continue
        left = product - matmul(moments.covariance(block, a).T, moments.products[block, b])
        if a == b:
            alive = jnp.diag(left) > _EXPLAINED * linalg.epsilon(left.dtype) * jnp.diag(product)
            left = left * (alive[:, None] & alive)
        products[a, b] = left
    return Moments(moments.weight, moments.means, products)


def _own_product(block: Array) -> Array:
    """BᵀB by halves, computing the off-diagonal block once: XLA has no symmetric product."""
    if block.shape[1] <= _SYMMETRIC_BLOCK:
        return matmul(block.T, block)
    left, right = jnp.split(block, [block.shape[1] // 2], axis=1)
    corner = matmul(left.T, right)
    return jnp.block([[_own_product(left), corner], [corner.T, _own_product(right)]])
