"""Weighted means and covariances of several blocks of features, accumulated batch by batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from rjax.numerics import linalg
from rjax.numerics.backend import xp
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.numerics.whitening import whitening

# Saved streams hold the names of blocks.
COVARIATES = "the covariates"
_NARROW = 127
_EXPLAINED = 256  # in units of ε: a smaller share of a variance is what subtracting leaves


def missed_block(view: str) -> str:
    return f"{view} missed"


def reference_block(view: str) -> str:
    return f"{view} reference"


@pytree
class Moments:
    """The total weight, each block's mean, and Σ p (a − ā)(b − b̄)ᵀ for chosen pairs of blocks."""

    weight: Array
    means: dict[str, Array]
    products: dict[tuple[str, str], Array]

    def covariance(self, first: str, second: str) -> Array:
        return self.products[first, second] / self.weight

    def partial_covariance(self, first: str, second: str) -> Array:
        """What is left after regressing on the covariates, if any, which must be white."""
        whole = self.covariance(first, second)
        if COVARIATES not in self.means:
            return whole
        along = self.covariance(COVARIATES, first), self.covariance(COVARIATES, second)
        left = whole - matmul(along[0].T, along[1])
        if first != second:
            return left
        alive = xp.diag(left) > _EXPLAINED * linalg.epsilon(left.dtype) * xp.diag(whole)
        return left * (alive[:, None] & alive)

    def with_white_covariates(self) -> "Moments":
        """For moments that hold the covariates' own covariance."""
        if COVARIATES not in self.means:
            return self
        whitener = whitening(self.covariance(COVARIATES, COVARIATES)).matrix
        products = {
            pair: matmul(whitener.T, product) if pair[0] == COVARIATES else product
            for pair, product in self.products.items()
        }
        return Moments(self.weight, self.means, products)


class Centered(NamedTuple):
    """A block's mean, and √p times its centred columns."""

    mean: Array
    columns: Array


def center(block: Array, weights: Array) -> Centered:
    # Measured from one of its own rows, a constant feature is exactly 0.
    origin = linalg.heaviest_row(block, weights)
    columns = block - origin
    shift = matmul(weights * linalg.safe_reciprocal(weights.sum()), columns)
    columns -= shift
    columns *= linalg.safe_sqrt(weights)[:, None]
    return Centered(origin + shift, columns)


def gather(
    blocks: Mapping[str, Centered], weights: Array, pairs: Iterable[tuple[str, str]]
) -> Moments:
    def product(first: str, second: str) -> Array:
        a, b = blocks[first].columns, blocks[second].columns
        if max(a.shape[1], b.shape[1]) <= _NARROW:
            return linalg.long_product(a, b)
        return linalg.cross_product(a) if first == second else matmul(a.T, b)

    means = {name: block.mean for name, block in blocks.items()}
    return Moments(weights.sum(), means, {pair: product(*pair) for pair in pairs})


def union(parts: Sequence[Moments]) -> Moments:
    """Moments of the same rows, for different blocks, as one."""
    means = {name: mean for part in parts for name, mean in part.means.items()}
    products = {pair: total for part in parts for pair, total in part.products.items()}
    return Moments(parts[0].weight, means, products)


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of two sets of rows together, by the update of Chan, Golub and LeVeque.

    All arrays may start with the same further axes.
    """
    weight = first.weight + second.weight
    share = (second.weight * linalg.safe_reciprocal(weight))[..., None]
    step = {name: second.means[name] - mean for name, mean in first.means.items()}
    products = {}
    for (a, b), total in first.products.items():
        products[a, b] = (first.weight[..., None] * share * step[a])[..., None] * step[b][
            ..., None, :
        ]
        products[a, b] += second.products[a, b]
        products[a, b] += total
    means = {name: mean + share * step[name] for name, mean in first.means.items()}
    return Moments(weight, means, products)
