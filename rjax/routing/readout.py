"""Modes as functions that can be evaluated on new rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.feature_maps import Basis, FeatureMap
from rjax.kernels.fitted import FittedKernel
from rjax.numerics.batches import map_batches
from rjax.numerics.checks import Valid
from rjax.numerics.control import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.numerics.shards import RowSplit, find_split, on_shards
from rjax.solvers.modes import Modes


@pytree
class Readout:
    """The scores `basis(rows) @ coefficients − offsets`. A failed fit has NaN offsets."""

    basis: Basis
    coefficients: Array
    offsets: Array

    def __call__(self, rows: Array) -> Array:
        return matmul(self.basis(rows, self.coefficients.dtype), self.coefficients) - self.offsets


def feature_readout(features: FeatureMap, means: Array, coefficients: Array) -> Readout:
    """The functions with `coefficients` on the features, less their means."""
    return Readout(features.basis, features.expand(coefficients), matmul(means, coefficients))


class SolvedPair(NamedTuple):
    modes: Modes
    outer: Readout
    inner: Readout


def score(
    name: str, data: ArrayLike | None, kernel: FittedKernel, *readouts: Readout
) -> list[Array | None]:
    """The scores of one view under each readout, or Nones if the view is not given."""
    if data is None:
        return [None] * len(readouts)
    if readouts[0].offsets.ndim != 1:
        raise ValueError("this result is a batch of results; vmap over it to take scores")
    rows, valid = kernel.accept(name, data)
    return [_score_rows(readout, rows, valid, find_split(rows)) for readout in readouts]


@jax.jit(static_argnums=3)
def _score_rows(readout: Readout, rows: Array, valid: Valid, split: RowSplit | None) -> Array:
    scores = on_shards(lambda _, own, f: map_batches(f, own), split, rows, readout, gives_rows=True)
    return nan_unless(valid & jnp.isfinite(readout.offsets).all(), scores)
