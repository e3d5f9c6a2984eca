"""Named variables, and how to read each from a layer and write it there, in closed form."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.inputs.arguments import require_concrete
from rjax.inputs.categories import MOST_CATEGORIES
from rjax.inputs.tables import plain
from rjax.numerics import backend, factorize
from rjax.solvers import moments
from rjax.solvers.moments import Moments

ALIKE = 0.95  # the share of some direction of a variable that the others explain
_SAME, _NULL = 0.9999, 1e-10
_RIDGES = np.logspace(-7, 4, 23)


@dataclasses.dataclass(frozen=True)
class Variable:
    """Values for each row of H, or with `axes` 1 for each sequence.

    Attributes:
        categories: If they are integers, booleans or text, those of each column.
    """

    values: np.ndarray
    axes: int
    categories: list[np.ndarray] | None

    def given(self, index: np.ndarray, positions: int) -> np.ndarray:
        """The values of some sequences, in their own shape, without positions that were not run."""
        return self.values[index, :positions] if self.axes == 2 else self.values[index]

    def columns(self, index: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Floats for the rows of these sequences, whose positions are `real`; 0 for padding."""
        table = self.given(index, real.shape[1])
        table = table.reshape(len(index), real.shape[1] if self.axes > 1 else 1, -1)
        if self.categories is not None:
            parts = [table[..., i, None] == own for i, own in enumerate(self.categories)]
            table = np.concatenate(parts, -1)
        return np.where(real[..., None], table, 0.0).astype(float).reshape(real.size, -1)


def checked_variables(variables: Any, real: np.ndarray) -> dict[str, Variable]:
    """`real` has the shape of the rows of H, and is False for padding."""
    if not hasattr(variables, "items"):
        raise ValueError(
            f"variables must be a dict from names to values, not {type(variables).__name__}"
        )
    found = {}
    for name, given in variables.items():
        if not isinstance(name, str):
            raise ValueError(f"variables must be named by text, not {name!r}")
        found[name] = _checked(f"the variable {name!r}", given, real)
    return found


def _checked(name: str, given: Any, real: np.ndarray) -> Variable:
    require_concrete("a swap", given)
    values = np.asarray(plain(name, given))
    axes = real.ndim if values.shape[: real.ndim] == real.shape else 1
    # One position more or less is a slip, rather than a vector for each sequence.
    lengths = real.shape[1:2] + values.shape[1:2]
    is_shifted = len(lengths) == 2 and min(lengths) > 2 and np.ptp(lengths) == 1
    if (
        values.shape[:1] != real.shape[:1]
        or values.ndim > axes + 1
        or is_shifted
        or not values.size
    ):
        rows, pooled = " × ".join(map(str, real.shape)), " or for each sequence" * (real.ndim > 1)
        raise ValueError(
            f"{name} has shape {values.shape}, but needs a value or a vector for each of the "
            f"{rows} rows of h{pooled}"
        )
    counted = real.reshape(*real.shape[:axes], -1).any(-1).ravel()
    table, categories = values.reshape(len(counted), -1)[counted], None
    if values.dtype.kind in "iubU":
        categories = [np.unique(column) for column in table.T]
        if (count := sum(map(len, categories))) > (most := min(MOST_CATEGORIES, len(table) // 2)):
            raise ValueError(
                f"{name} has {count:,} categories, and {len(table):,} rows allow {most:,}; "
                "pass floats if it is a quantity"
            )
    elif not (finite := np.isfinite(table).all(1)).all():
        raise ValueError(f"{name} has NaN or infinity in row {np.flatnonzero(counted)[~finite][0]}")
    if (table == table[0]).all():
        raise ValueError(f"{name} is constant, so there is nothing to swap")
    return Variable(values, axes, categories)


def joint_moments(states: np.ndarray, columns: Sequence[np.ndarray], real: np.ndarray) -> Moments:
    """Of the real rows of one batch, in float64."""
    weights = np.ones(np.count_nonzero(real))
    views = {"h": states[real].astype(float), "v": np.hstack([states[:, :0], *columns])[real]}
    blocks = {name: moments.center(view, weights) for name, view in views.items()}  # pyright: ignore[reportArgumentType]
    return moments.gather(blocks, weights, [("h", "h"), ("h", "v"), ("v", "v")])  # pyright: ignore[reportArgumentType]


class Swap(NamedTuple):
    """h ← h + (h′ − h) `read` `write`."""

    read: np.ndarray
    write: np.ndarray


def projection_on(reads: np.ndarray, covariance: np.ndarray) -> Swap:
    """The swap of these functions of H, which writes each as H moves with it."""
    reads = reads * _reciprocal(np.sqrt(np.sum(reads * (covariance @ reads), 0)))
    patterns = covariance @ reads
    return Swap(reads, np.linalg.pinv(reads.T @ patterns, _NULL, hermitian=True) @ patterns.T)


def leading_components(covariance: np.ndarray, count: int) -> np.ndarray:
    with backend.host():
        return np.asarray(factorize.top_eigenpairs(covariance, count)[1])  # pyright: ignore[reportArgumentType]


class Probes:
    """Ridge regressions from a layer to each variable, and from the variables back to it.

    Attributes:
        reads: By variable, the coefficients on H.
        spread: A root of the covariance of H, with a row for each direction.
    """

    def __init__(self, sums: Moments, widths: Mapping[str, int]) -> None:
        ends = np.cumsum([0, *widths.values()])
        self._places = {n: np.arange(a, b) for n, a, b in zip(widths, ends, ends[1:], strict=False)}
        self._means = {name: np.asarray(mean) for name, mean in sums.means.items()}
        own, self._cross, self._joint = (
            np.asarray(sums.covariance(*pair)) for pair in ("hh", "hv", "vv")
        )
        deviations, values, vectors = _standard_eigenpairs(own, self._means["h"])
        basis = vectors * _reciprocal(deviations)[:, None]
        self.spread = (vectors * np.sqrt(values)).T * deviations
        self.reads = {}
        for name, places in self._places.items():
            cross, variance = basis.T @ self._cross[:, places], self._joint[places, places].sum()
            if not variance:
                raise ValueError(f"the variable {name!r} is constant on the fitted rows")
            ridge = _best_ridge(values, np.sum(cross**2, 1), variance, float(sums.weight))
            self.reads[name] = basis @ (cross / (values + ridge)[:, None])

    def errors(self, name: str, states: np.ndarray, columns: np.ndarray) -> tuple[Any, Any]:
        """For each row, the squared error of the probe and that of the mean."""
        centered = columns - self._means["v"][self._places[name]]
        left = centered - (states - self._means["h"]) @ self.reads[name]
        return np.sum(left**2, 1), np.sum(centered**2, 1)

    def swap(self, name: str, among: Sequence[str]) -> Swap:
        """With the others held fixed, but for any that the variable cannot move without."""
        others = [other for other in among if other != name]
        while self._shared(name, others) > _SAME:
            others.remove(max(others, key=lambda other: self._shared(name, [other])))
        own, rest = self._places[name], self._whitener(others)
        along = self._joint[own] @ rest
        cross = self._cross[:, own] - self._cross @ rest @ along.T
        whitener = self._whitener([name])[own]
        left = np.eye(whitener.shape[1]) - whitener.T @ along @ along.T @ whitener
        return Swap(self.reads[name], whitener @ np.linalg.pinv(left, _NULL) @ (cross @ whitener).T)

    def together(self, names: Sequence[str]) -> Swap:
        """All the variables at once."""
        whitener = self._whitener(names)
        write = (whitener @ (self._cross @ whitener).T)[self._of(names)]
        return Swap(np.hstack([self.reads[name] for name in names]), write)

    def alike(self, names: Sequence[str]) -> tuple[tuple[str, ...], ...]:
        """The pairs that are too alike; and as one group, any more that the others add up to."""
        tied = tuple(n for n in names if self._shared(n, [m for m in names if m != n]) > ALIKE)
        pairs = [p for p in itertools.combinations(tied, 2) if self._shared(p[0], p[1:]) > ALIKE]
        if set(tied) <= {name for pair in pairs for name in pair}:
            return tuple(pairs)
        return *pairs, tied if len(tied) > 1 else tuple(names)

    def _of(self, names: Sequence[str]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(self._places[name] for name in names)])

    def _whitener(self, names: Sequence[str]) -> np.ndarray:
        """From all the variables' columns, to white coordinates of the span of these."""
        places = self._of(names)
        own = self._joint[np.ix_(places, places)]
        deviations, values, vectors = _standard_eigenpairs(own, self._means["v"][places])
        found = np.zeros((len(self._joint), np.count_nonzero(kept := values > _NULL)))
        found[places] = _reciprocal(deviations)[:, None] * vectors[:, kept] / np.sqrt(values[kept])
        return found

    def _shared(self, name: str, others: Sequence[str]) -> float:
        """The top squared canonical correlation of a variable with others."""
        cross = self._whitener([name]).T @ self._joint @ self._whitener(others)
        return float(np.linalg.norm(cross, 2) ** 2) if cross.size else 0.0


def _standard_eigenpairs(covariance: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, ...]:
    """The deviations, with 0 for float32's rounding of a constant; and the correlations' pairs."""
    deviations = np.sqrt(np.maximum(np.diag(covariance), 0))
    deviations *= deviations > 2.0**-23 * np.abs(means)
    inverse = _reciprocal(deviations)
    values, vectors = np.linalg.eigh(inverse[:, None] * covariance * inverse)
    return deviations, np.maximum(values, 0), vectors


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return 1 / np.where(values == 0, math.inf, values)


def _best_ridge(values: np.ndarray, squares: np.ndarray, variance: float, rows: float) -> float:
    """By generalised cross-validation, from the squared covariance along each eigenvector."""
    ridges = _RIDGES[:, None]
    errors = variance - ((values + 2 * ridges) / (values + ridges) ** 2) @ squares
    spare = rows - 1 - (values / (values + ridges)).sum(1)
    scores = (np.maximum(errors, 0) + _NULL * variance) / np.maximum(spare, 1) ** 2
    return _RIDGES[np.where(spare > 1, scores, math.inf).argmin() if spare[-1] > 1 else -1]
