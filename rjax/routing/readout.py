"""Modes as functions of a row, which score any rows."""

from jax import Array

from rjax.inputs.arguments import Valid
from rjax.kernels.feature_maps import Basis
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.pytree import pytree
from rjax.numerics.sharding import RowSplit, find_split, on_shards


@pytree
class Readout:
    """The scores `basis(rows) @ coefficients − offsets`. A failed fit has NaN offsets."""

    basis: Basis
    coefficients: Array
    offsets: Array

    def __call__(self, rows: Array) -> Array:
        values = self.basis(rows, self.coefficients.dtype)
        return linalg.matmul(values, self.coefficients) - self.offsets

    def score(self, rows: Array, valid: Valid = True) -> Array:
        """The same in batches, on whichever devices hold the rows."""
        return _score_rows(self, rows, valid, find_split(rows))


@compiled(3)
def _score_rows(readout: Readout, rows: Array, valid: Valid, split: RowSplit | None) -> Array:
    scores = on_shards(lambda _, own, f: map_batches(f, own), split, rows, readout, gives_rows=True)
    return nan_unless(valid & xp.isfinite(readout.offsets).all(), scores)
