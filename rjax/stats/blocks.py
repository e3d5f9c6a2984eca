"""The mass of σRτ between blocks of functions of X and blocks of functions of Y."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rjax.numerics import factorize, linalg
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.fitted_rows import CenteredScores


@pytree
class BlockMass:
    """The shares of a routing that lie in and between blocks of functions, each from 0 to 1.

    Attributes:
        shares: [a, b] is the share of (σRτ)² that goes from input block a to output block b.
        encoder, decoder: The share of each uⱼ, and of each vₖ, that lies in each block.
        overlap: The largest cosine between two blocks of one side. Above 0, mass counts twice.
    """

    shares: Float[Array, "inputs outputs"]
    encoder: Float[Array, "k1 inputs"]
    decoder: Float[Array, "k2 outputs"]
    overlap: Float[Array, ""]

    __repr__ = showing("shares", "overlap")


@jax.jit
def mass_in_blocks(
    scores: CenteredScores, paths: Array, inputs: Array, outputs: Array, shares: Array
) -> BlockMass:
    """Split the squared `paths` between the blocks of an input basis and an output basis.

    Bases are (N, blocks, width), with columns that are orthonormal under `shares`, or zero.
    """
    root = linalg.safe_sqrt(shares)[:, None]
    u, v = root * scores.u, root * scores.v
    first, second = (root * basis.reshape(len(basis), -1) for basis in (inputs, outputs))
    on_first, on_second = matmul(first.T, u), matmul(second.T, v)
    between = matmul(matmul(on_first, paths), on_second.T)
    between = between.reshape(*inputs.shape[1:], *outputs.shape[1:])
    total = jnp.sum(matmul(matmul(u.T, u), paths) * matmul(paths, matmul(v.T, v)))

    def purity(coordinates: Array, modes: Array, blocks: int) -> Array:
        inside = (coordinates**2).reshape(blocks, -1, modes.shape[1]).sum(1)
        return (inside * linalg.safe_reciprocal((modes**2).sum(0))).T

    return BlockMass(
        (between**2).sum((1, 3)) * linalg.safe_reciprocal(total),
        purity(on_first, u, inputs.shape[1]),
        purity(on_second, v, outputs.shape[1]),
        jnp.maximum(_overlap(first, inputs.shape[1]), _overlap(second, outputs.shape[1])),
    )


def _overlap(columns: Array, blocks: int) -> Array:
    width = columns.shape[1] // blocks
    cosines = matmul(columns.T, columns).reshape(blocks, width, blocks, width).swapaxes(1, 2)
    cosines = linalg.zero_unless_finite(jax.lax.stop_gradient(cosines))
    largest = factorize.singular_values(cosines)[..., 0]
    return jnp.where(jnp.eye(blocks, dtype=bool), 0, largest).max()
