"""How to read each variable from a layer and write it there, in closed form."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rjax.causal.variables import Variable
from rjax.numerics import backend, factorize
from rjax.numerics.devices import Tensor, beside, in_float64, library_of, product
from rjax.sites.edits import Subspace
from rjax.sites.positions import Window
from rjax.sites.totals import Totals
from rjax.stats.regression import best_ridges

ALIKE = 0.95  # the share of some direction of a variable that the others explain
_SAME, _NULL = 0.9999, 1e-10


class ProbeTotals:
    """The covariances of one site with its variables, batch by batch.

    Attributes:
        totals: Those of the block "h", and of "v" with it. A trace adds its own blocks to them.
    """

    def __init__(
        self, variables: Mapping[str, Variable], state: dict[str, Any] | None = None
    ) -> None:
        # The variables' own covariance stays on the host, where float64 shows its null directions.
        self._variables, kept = variables, {} if state is None else state
        self._joint = Totals(kept.setdefault("variables", {}), precise=True)
        self.totals = Totals(kept.setdefault("rows", {}), precise=state is None)

    def add(self, rows: Tensor, window: Window, real: np.ndarray, **others: Tensor) -> None:
        """Add a site's rows, with any `others` whose covariance with them is wanted too."""
        if self._variables:
            columns = np.concatenate([v.columns(window) for v in self._variables.values()], -1)
            self._joint.add({"v": columns}, real, [("v", "v")])
            # Centred before they leave float64, in case their mean is large.
            origin = self._joint.state.get(("v", "origin"), 0)
            others["v"] = beside(columns - origin, in_float64(rows[:0]))
        blocks = {"h": rows, **others}
        self.totals.add(blocks, real, [(name, "h") for name in blocks])

    def solved(self, *, keep_spread: bool) -> "Probes":
        widths = {name: variable.width for name, variable in self._variables.items()}
        return Probes(self.totals, self._joint, widths, keep_spread)


def projection_on(reads: np.ndarray, covariance: np.ndarray) -> Subspace:
    """Return the swap of these functions of H, which writes each as H moves with it."""
    reads = reads * _reciprocal(np.sqrt(np.sum(reads * (covariance @ reads), 0)))
    patterns = covariance @ reads
    return Subspace(reads, np.linalg.pinv(reads.T @ patterns, _NULL, hermitian=True) @ patterns.T)


def leading_components(covariance: np.ndarray, count: int) -> np.ndarray:
    with backend.host():
        return np.asarray(factorize.top_eigenpairs(covariance, count)[1])  # pyright: ignore[reportArgumentType]


class Probes:
    """Ridge regressions from a layer to each variable, and from the variables back to it.

    Attributes:
        reads: By variable, the coefficients on H.
        constant: The variables that did not vary.
        spread: If it was kept, a root of the covariance of H, with a row for each direction.
    """

    def __init__(
        self, totals: Totals, joint: Totals, widths: Mapping[str, int], keep_spread: bool
    ) -> None:
        ends = np.cumsum([0, *widths.values()])
        self._places = {n: np.arange(a, b) for n, a, b in zip(widths, ends, ends[1:], strict=False)}
        self._means = {"h": totals.mean("h"), "v": joint.mean("v")}
        self._cross, self._joint = totals.covariance("v", "h").T, joint.covariance("v", "v")
        deviations, values, vectors = _standard_eigenpairs(
            totals.covariance("h", "h"), self._means["h"]
        )
        basis = vectors * _reciprocal(deviations)[:, None]
        self.spread = (vectors * np.sqrt(values)).T * deviations if keep_spread else np.zeros(0)
        self.reads, self.constant = {}, set[str]()
        for name, places in self._places.items():
            cross, variance = basis.T @ self._cross[:, places], self._joint[places, places].sum()
            self.constant |= set() if variance else {name}
            squares = np.sum(cross**2, 1, keepdims=True)
            with backend.host():
                (ridge,) = best_ridges(values, squares, variance, totals.count)  # pyright: ignore[reportArgumentType]
            self.reads[name] = basis @ (cross / (values + ridge)[:, None])

    def errors(self, name: str, rows: Tensor, columns: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return for each row the squared error of the probe, and that of the mean."""
        centered = columns - self._means["v"][self._places[name]]
        read = product(rows - beside(self._means["h"], rows), self.reads[name])
        return library_of(rows).sum((beside(centered, read) - read) ** 2, axis=-1), np.sum(
            centered**2, -1
        )

    def swap(self, name: str, among: Sequence[str]) -> Subspace:
        """Return a variable's swap, with the others held fixed but any it cannot move without."""
        others = [other for other in among if other != name]
        while self._shared(name, others) > _SAME:
            others.remove(max(others, key=lambda other: self._shared(name, [other])))
        places, rest = self._places[name], self._whitener(others)
        along = self._joint[places] @ rest
        cross = self._cross[:, places] - self._cross @ rest @ along.T
        whitener = self._whitener([name])[places]
        left = np.eye(whitener.shape[1]) - whitener.T @ along @ along.T @ whitener
        return Subspace(
            self.reads[name], whitener @ np.linalg.pinv(left, _NULL) @ (cross @ whitener).T
        )

    def together(self, names: Sequence[str]) -> Subspace:
        """Return the swap of all these variables at once."""
        whitener = self._whitener(names)
        write = (whitener @ (self._cross @ whitener).T)[self._of(names)]
        return Subspace(np.hstack([self.reads[name] for name in names]), write)

    def alike(self, names: Sequence[str]) -> tuple[tuple[str, ...], ...]:
        """Return the pairs that are too alike; and as one group, any that the others add up to."""
        tied = tuple(n for n in names if self._shared(n, [m for m in names if m != n]) > ALIKE)
        pairs = [p for p in itertools.combinations(tied, 2) if self._shared(p[0], p[1:]) > ALIKE]
        if set(tied) <= {name for pair in pairs for name in pair}:
            return tuple(pairs)
        return *pairs, tied if len(tied) > 1 else tuple(names)

    def _of(self, names: Sequence[str]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(self._places[name] for name in names)])

    def _whitener(self, names: Sequence[str]) -> np.ndarray:
        """Return the map from all variables' columns to white coordinates of these ones' span."""
        places = self._of(names)
        joint = self._joint[np.ix_(places, places)]
        deviations, values, vectors = _standard_eigenpairs(joint, self._means["v"][places])
        found = np.zeros((len(self._joint), np.count_nonzero(kept := values > _NULL)))
        found[places] = _reciprocal(deviations)[:, None] * vectors[:, kept] / np.sqrt(values[kept])
        return found

    def _shared(self, name: str, others: Sequence[str]) -> float:
        """Return the top squared canonical correlation of a variable with others."""
        cross = self._whitener([name]).T @ self._joint @ self._whitener(others)
        return float(np.linalg.norm(cross, 2) ** 2) if cross.size else 0.0


def _standard_eigenpairs(covariance: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the deviations, 0 for a rounded constant; and the correlations' eigenpairs."""
    deviations = np.sqrt(np.maximum(np.diag(covariance), 0))
    deviations *= deviations > 2.0**-23 * np.abs(means)
    inverse = _reciprocal(deviations)
    values, vectors = np.linalg.eigh(inverse[:, None] * covariance * inverse)
    return deviations, np.maximum(values, 0), vectors


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return 1 / np.where(values == 0, math.inf, values)
