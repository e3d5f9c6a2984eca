"""Matching the modes of two fits: by order and sign, and by a rotation within tied blocks."""

from jax import Array

from rjax.numerics import factorize, linalg
from rjax.numerics.backend import scatter, xp
from rjax.numerics.derivatives import nan_unless, stop_gradient
from rjax.numerics.linalg import cheapest_pairs, matmul


def alignment(overlaps: Array, blocks: Array, other_blocks: Array) -> Array:
    """The map Q nearest to `overlaps` that mixes only tied modes. Carries no gradient.

    Entry [i, j] of `overlaps` is between mode i of one fit and mode j of the other.
    """
    finite, dtype = xp.isfinite(overlaps).all(), overlaps.dtype
    overlaps = linalg.zero_unless_finite(stop_gradient(overlaps))
    tied, other_tied = ((b[:, None] == b).astype(dtype) for b in (blocks, other_blocks))
    # Shared out over whole blocks, the match does not depend on how either was rotated.
    mass = matmul(tied, matmul(overlaps**2, other_tied))
    partners = cheapest_pairs(-mass / xp.minimum(tied.sum(1)[:, None], other_tied.sum(1)))
    matched = scatter(xp.zeros_like(overlaps), partners, 1)

    linked = xp.sign(matmul(tied, matmul(matched, other_tied)))
    for _ in range(len(blocks).bit_length()):
        linked = xp.sign(matmul(linked, matmul(linked.T, linked)))
    # The nudge gives a partner to a mode that overlaps nothing.
    nudged = linked * overlaps + 256 * linalg.epsilon(dtype) * matched
    left, _, right = factorize.svd(nudged)
    return nan_unless(finite, linked * matmul(left, right))


def carry(routing: Array, inputs: Array, outputs: Array) -> Array:
    """A matrix between one fit's modes, in those of another."""
    return matmul(inputs, matmul(routing, outputs.T))
