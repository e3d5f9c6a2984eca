"""Cosines between the modes of two routings that share their X, their Y and their rows."""

from typing import NamedTuple

from jax import Array

from rjax.numerics import linalg
from rjax.numerics.linalg import matmul
from rjax.routing.fitted_rows import CenteredScores


class Scored(NamedTuple):
    """A routing's strengths, with the centred scores of its fitted rows."""

    sigma: Array
    tau: Array
    scores: CenteredScores


def outer_overlaps(first: Scored, second: Scored, shares: Array) -> tuple[Array, Array]:
    """Return the cosines u¹ᵀu² and v¹ᵀv² in whitened coordinates, where u² = Z_Xᵀ Z_H w² / σ²."""

    def overlap(outer: Array, inner: Array, strengths: Array) -> Array:
        return matmul(outer.T * shares, inner) * linalg.safe_reciprocal(strengths)

    return (
        overlap(first.scores.u, second.scores.w, second.sigma),
        overlap(first.scores.v, second.scores.w_tilde, second.tau),
    )
