"""How to read each variable from a layer and write it there, in closed form."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rjax.causal.directions import Direction
from rjax.causal.mean_swaps import MeanSwaps
from rjax.causal.variables import Variable
from rjax.numerics import backend, factorize
from rjax.numerics.devices import Tensor, beside, in_float64, product
from rjax.routing.metric import squared_norms
from rjax.sites.edits import Subspace
from rjax.sites.positions import Window
from rjax.sites.totals import Totals
from rjax.stats.regression import best_ridges

ALIKE = 0.95  # the share of some direction of a variable that the others explain
_SAME, _NULL, _ROUNDING = 0.9999, 1e-10, 1e-7
_UNREAD = 1e-6
_LOUD, _WIDE = 4, 64  # in a layer this wide, no usual row has so many times the mean length
_CHANCE, _COMPONENTS, _REMEMBERED = 0.05, 16, 4


class ProbeTotals:
    """The covariances of one site with its variables, batch by batch.

    Args:
        folds: For each sequence, its fold of the `means`.
        distinct: The share of the fitted sequences that repeat no other.

    Attributes:
        totals: Those of the block "h", and of "v" with it. A trace adds its own blocks to them.
        incomplete: For each variable with missing values, those on the rows that have one.
    """

    def __init__(
        self,
        variables: Mapping[str, Variable],
        means: MeanSwaps,
        folds: np.ndarray,
        distinct: float,
        state: dict[str, Any],
        *,
        precise: bool,
    ) -> None:
        self.variables, self.means, self._folds, self.distinct = variables, means, folds, distinct
        # The variables' own covariance stays on the host, where float64 shows its null directions.
        self.joint = Totals(state.setdefault("variables", {}), precise=True)
        self.totals = Totals(state.setdefault("rows", {}), precise=precise)
        self.incomplete = {
            name: Totals(state.setdefault(f"known {name}", {}), precise=precise)
            for name, variable in variables.items()
            if variable.known is not None
        }

    def add(self, rows: Tensor, window: Window, real: np.ndarray, **others: Tensor) -> None:
        """Add a site's rows, with any `others` whose covariance with them is wanted too."""
        if self.variables:
            columns = self.means.columns(window)
            self.joint.add({"v": columns}, real, [("v", "v")])
            self.means.add(rows, window, real, self._folds[window.index])
            # Centred before they leave float64, in case their mean is large.
            origin = self.joint.state.get(("v", "origin"), 0)
            others["v"] = beside(columns - origin, in_float64(rows[:0]))
        for name, totals in self.incomplete.items():
            variable = self.variables[name]
            blocks = {
                "h": rows,
                "v": beside(variable.columns(window) - variable.usual, others["v"]),
            }
            totals.add(
                blocks, real & variable.is_known(window), [("h", "h"), ("v", "h"), ("v", "v")]
            )
        blocks = {"h": rows, **others}
        self.totals.add(blocks, real, [(name, "h") for name in blocks])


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
        counts: The variables of integers that are read much better as a number than as classes.
        components: The map from H to its top principal components, once it is standardised.
        spread: If it was kept, a root of the covariance of H, with a row for each direction.
    """

    def __init__(self, given: ProbeTotals, *, keep_spread: bool) -> None:
        totals, self.means, self._variables = given.totals, given.means, given.variables
        self._center, means = totals.mean("h"), given.joint.mean("v")
        cross, joint = totals.covariance("v", "h").T, given.joint.covariance("v", "v")
        deviations, values, vectors = _standard_eigenpairs(
            totals.covariance("h", "h"), self._center
        )
        basis = vectors * _reciprocal(deviations)[:, None]
        self._size = math.sqrt(self._center @ self._center + deviations @ deviations)
        self.components = basis[:, -_COMPONENTS:]
        self.spread = (vectors * np.sqrt(values)).T * deviations if keep_spread else np.zeros(0)

        self._whiteners: dict[tuple[str, ...], np.ndarray] = {}
        self.reads, self.constant, self.counts, self._offsets = {}, set[str](), set[str](), {}
        ends = np.cumsum([0, *(each.width for each in self._variables.values())])
        sources = list(map(slice, ends, ends[1:]))
        for (name, variable), part in zip(self._variables.items(), sources, strict=True):
            moments, rows, spectrum = (cross[:, part], joint[part, part]), totals, (values, basis)
            shifts = np.zeros(len(basis)), np.zeros(variable.width)
            if name in given.incomplete and (rows := given.incomplete[name]).count:
                moments = rows.covariance("v", "h").T, rows.covariance("v", "v")
                scales, *pairs = _standard_eigenpairs(rows.covariance("h", "h"), self._center)
                spectrum = pairs[0], pairs[1] * _reciprocal(scales)[:, None]
                shifts = (
                    rows.mean("h") - self._center,
                    rows.mean("v") + variable.usual - means[part],
                )
            self._fit(name, *spectrum, *moments, max(rows.count, 2) * given.distinct)
            self._offsets[name] = self._recoded(name, shifts[1]) - shifts[0] @ self.reads[name]

        def recoded(columns: np.ndarray) -> np.ndarray:
            named = zip(self._variables, sources, strict=True)
            return np.concatenate([self._recoded(n, columns[..., part]) for n, part in named], -1)

        self._cross, self._joint, self._means = (
            recoded(cross),
            recoded(recoded(joint).T),
            recoded(means),
        )
        ends = np.cumsum([0, *(read.shape[1] for read in self.reads.values())])
        self._places = {
            n: np.arange(a, b) for n, a, b in zip(self.reads, ends, ends[1:], strict=False)
        }

    def _fit(
        self,
        name: str,
        values: np.ndarray,
        basis: np.ndarray,
        cross: np.ndarray,
        variances: np.ndarray,
        rows: float,
    ) -> None:
        count, along = _rows_that_count(values, int(np.sum(basis.any(1))), rows), basis.T @ cross
        read, score = _ridge(values, along, np.trace(variances), count)
        if (number := self._variables[name].as_count) is not None:
            other, rival = _ridge(
                values, along @ number, np.sum(number.T @ variances @ number), count
            )
            if rival > 2 * max(score, 0) + _CHANCE:
                read = other
                self.counts.add(name)
        self.reads[name] = basis @ read
        self.constant |= set() if np.trace(variances) > 0 else {name}

    def centered(self, name: str, columns: np.ndarray) -> np.ndarray:
        """Return what a variable's probe aims at, from its columns."""
        return self._recoded(name, columns) - self._means[self._places[name]]

    def scores(self, rows: Tensor, coefficients: np.ndarray) -> Tensor:
        return product(rows - beside(self._center, rows), coefficients)

    def errors(self, name: str, rows: Tensor, window: Window) -> tuple[Tensor, np.ndarray]:
        """Return for each row the squared error of the probe, and that of the mean."""
        wanted = self.centered(name, self._variables[name].columns(window))
        read = self.scores(rows, self.reads[name])
        return squared_norms(beside(wanted - self._offsets[name], read) - read), squared_norms(
            wanted
        )

    def companions(self, name: str, among: Sequence[str]) -> list[str]:
        """Return the others that a variable cannot change without."""
        fixed = [other for other in among if other != name]
        while self._shared(name, fixed) > _SAME:
            fixed.remove(max(fixed, key=lambda other: self._shared(name, [other])))
        return [other for other in among if other != name and other not in fixed]

    def swap(self, name: str, among: Sequence[str]) -> Subspace:
        """Return the swap of what a variable's probe reads, with all but its companions fixed."""
        moved = name, *self.companions(name, among)
        places, rest = self._places[name], self._whitener([n for n in among if n not in moved])
        along = self._joint[places] @ rest
        cross = self._cross[:, places] - self._cross @ rest @ along.T
        whitener = self._whitener([name])[places]
        left = np.eye(whitener.shape[1]) - whitener.T @ along @ along.T @ whitener
        write = whitener @ np.linalg.pinv(left, _NULL) @ (cross @ whitener).T
        return Subspace(self.reads[name], write)

    def direction(self, name: str, among: Sequence[str], spares_loud: bool) -> Direction:
        places, (read, write) = self._places[name], self.swap(name, among)
        scales = np.sqrt(np.diag(self._joint)[places].clip(0))

        def undoing(write: np.ndarray) -> np.ndarray:
            """Return the probe, scaled so that it reads back just what is written."""
            standard = read * _reciprocal(scales)
            return standard @ np.linalg.pinv(scales[:, None] * write @ standard, _UNREAD) * scales

        alone, categories = self.swap(name, [name]).write, self._variables[name].categories
        return Direction(
            undoing(write),
            write,
            self._center,
            self._means[places],
            None if categories is None or name in self.counts else [c.tolist() for c in categories],
            (undoing(alone), alone),
            _LOUD * self._size if spares_loud and len(read) >= _WIDE else math.inf,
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

    def _recoded(self, name: str, columns: np.ndarray) -> np.ndarray:
        number = self._variables[name].as_count
        return columns @ number if name in self.counts and number is not None else columns

    def _of(self, names: Sequence[str]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(self._places[name] for name in names)])

    def _whitener(self, names: Sequence[str]) -> np.ndarray:
        """Return the map from all variables' columns to white coordinates of these ones' span."""
        if (key := tuple(names)) not in self._whiteners:
            self._whiteners = dict(list(self._whiteners.items())[-_REMEMBERED:])
            self._whiteners[key] = self._whitened(names)
        return self._whiteners[key]

    def _whitened(self, names: Sequence[str]) -> np.ndarray:
        places = self._of(names)
        joint = self._joint[np.ix_(places, places)]
        deviations, values, vectors = _standard_eigenpairs(joint, self._means[places])
        found = np.zeros((len(self._joint), np.count_nonzero(kept := values > _NULL)))
        found[places] = _reciprocal(deviations)[:, None] * vectors[:, kept] / np.sqrt(values[kept])
        return found

    def _shared(self, name: str, others: Sequence[str]) -> float:
        """Return the top squared canonical correlation of a variable with others."""
        cross = self._whitener([name]).T @ self._joint @ self._whitener(others)
        return float(np.linalg.norm(cross, 2) ** 2) if cross.size else 0.0


def _rows_that_count(values: np.ndarray, width: int, rows: float) -> float:
    """Where most rows add a direction to H, the rest are repeats, which any fit would predict."""
    rank = int(np.sum(values > _ROUNDING * values[-1]))
    return min(rows, rank + 1) if rows / 2 < rank < width - 2 else rows


def _ridge(
    values: np.ndarray, cross: np.ndarray, variance: float, count: float
) -> tuple[np.ndarray, float]:
    """Return the coefficients on H's eigenvectors, and R² by generalised cross-validation."""
    squares = np.sum(cross**2, 1, keepdims=True)
    with backend.host():
        (ridge,) = np.asarray(best_ridges(values, squares, variance, count))  # pyright: ignore[reportArgumentType]
    error = variance - (values + 2 * ridge) / (values + ridge) ** 2 @ squares[:, 0]
    spare = max(1 - (1 + np.sum(values / (values + ridge))) / count, 1 / count)
    return cross / (values + ridge)[:, None], 1 - error / spare**2 / (variance or 1)


def _standard_eigenpairs(covariance: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the deviations, 0 for a rounded constant; and the correlations' eigenpairs."""
    deviations = np.sqrt(np.maximum(np.diag(covariance), 0))
    deviations *= deviations > 2.0**-23 * np.abs(means)
    inverse = _reciprocal(deviations)
    values, vectors = np.linalg.eigh(inverse[:, None] * covariance * inverse)
    return deviations, np.maximum(values, 0), vectors


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return 1 / np.where(values == 0, math.inf, values)
