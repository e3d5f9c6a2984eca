"""What a stream carries from batch to batch."""

import numpy as np
from jax import Array

from rjax.kernels.fitted import FittedKernel
from rjax.numerics.control import is_traced
from rjax.numerics.pytree import pytree, static
from rjax.routing.featurizer import Featurizer
from rjax.routing.methods import Method
from rjax.routing.problem import ViewOptions
from rjax.routing.streaming.drift import Baseline
from rjax.routing.streaming.totals import Count, Totals


@pytree
class Choices:
    """The options that were given."""

    views: dict[str, ViewOptions]
    method: Method | None
    seed: Array | np.ndarray


@pytree
class Frame:
    """What was fitted to the sample, and then frozen. `anchors` are one row of each view."""

    kernels: dict[str, FittedKernel]
    featurizer: Featurizer
    anchors: dict[str, Array]
    fourier_errors: dict[str, Array | None]
    covariates: FittedKernel | None
    method: Method
    forms: tuple[str, ...] = static()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.kernels["h"].dtype)


@pytree
class Tally:
    """Sums over the rows so far. `present` counts those of positive weight.

    `varies` says in which columns any differed from the anchor; `valid`, that no value was bad.
    """

    totals: Totals
    rows: Count
    present: Count
    varies: dict[str, Array]
    valid: Array

    def joined(self, other: "Tally") -> "Tally":
        return Tally(
            self.totals.plus(other.totals.moments, other.totals.unit),
            self.rows + other.rows,
            self.present + other.present,
            {name: flag | other.varies[name] for name, flag in self.varies.items()},
            self.valid & other.valid,
        )


@pytree
class State:
    """A stream so far: frozen feature maps, and the moments of the rows that were added.

    It is an immutable pytree whose size does not depend on the number of rows.
    """

    tally: Tally
    frame: Frame
    choices: Choices
    baselines: dict[str, Baseline]

    def __repr__(self) -> str:
        rows = self.tally.rows.low
        known = isinstance(rows, Array) and not is_traced(rows) and not rows.ndim
        return f"State(rows={self.rows if known else rows}, method={self.frame.method})"

    @property
    def rows(self) -> int:
        """The number of rows that were added, whatever their weight. For a concrete state."""
        return int(self.tally.rows)
