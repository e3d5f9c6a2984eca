"""The mean swap, h ← h + W (v′ − v), where W regresses a layer on the variables by position."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rjax.causal.variables import Variable
from rjax.numerics.devices import Tensor, beside, in_float64, library_of, product, take_rows
from rjax.sites.model import Site
from rjax.sites.positions import Window
from rjax.sites.totals import NARROW

FOLDS = 8
# Hadamard's signs. Each row splits the folds into two halves, independently of the other rows.
CONTRASTS = 1 - 2 * (np.bitwise_count(np.arange(1, FOLDS)[:, None] & np.arange(FOLDS)) % 2).astype(
    int
)
_MOST_STRETCHES, _MOST_COLUMNS = 32, 1024
# The rows that each column needs in a stretch: if a variable is a whole sequence's, and if none is.
_ROWS_FOR_EACH = 16, 128
_NULL = 1e-10


class MeanSwaps:
    """Totals for each fold of the fitted sequences and each stretch of positions, in `state`.

    The first and the last position are stretches of their own, and in short sequences all are.
    """

    def __init__(
        self,
        site: Site,
        variables: Mapping[str, Variable],
        fitted: np.ndarray,
        state: dict[str, Any],
    ) -> None:
        self._variables, self._state = variables, state
        self._owners = np.repeat(list(variables), [each.width for each in variables.values()])
        counts, columns = site.positions.counts, len(self._owners) + 1
        needed = _ROWS_FOR_EACH[all(each.positions > 1 for each in variables.values())]
        most = min(
            _MOST_STRETCHES, _MOST_COLUMNS // columns, counts[fitted].sum() // (needed * columns)
        )
        longest = int(counts.max())
        self._stretches = longest if longest <= most else int(most) if most > 2 else 1

    def add(self, rows: Tensor, window: Window, fitted: np.ndarray, folds: np.ndarray) -> None:
        """Add a batch. A first token that is not `fitted` does no harm in a stretch of its own."""
        state, real = self._state, window.real if self._stretches > 1 else fitted
        if not real.any():
            return
        rows = in_float64(rows) if rows.shape[-1] <= NARROW else rows
        columns = self.columns(window)
        # Measured from one of its own rows, a large mean costs no digits.
        first = tuple(map(int, np.argwhere(real)[0]))
        rows = rows - beside(state.setdefault("origin", rows[first] + 0), rows)
        columns = columns - state.setdefault("start", columns[first].copy())
        design = np.concatenate([real[..., None], columns * real[..., None]], -1)
        stretches, shape = self._stretch_of(window), (self._stretches, design.shape[-1], -1)
        for fold in np.unique(folds).tolist():
            members = np.flatnonzero(folds == fold)
            spread = self._spread(design[members], stretches[members])
            flat = rows[beside(members, rows)].reshape(len(spread), -1)
            gram = spread.T @ design[members].reshape(len(spread), -1)
            cross = product(beside(spread.T, flat), flat).reshape(shape)
            state[f"gram {fold}"] = gram.reshape(shape) + state.get(f"gram {fold}", 0)
            earlier = state.get(f"cross {fold}")
            state[f"cross {fold}"] = cross if earlier is None else cross + beside(earlier, cross)

    def fitted(self, names: Sequence[str], folds: np.ndarray | None = None) -> Tensor:
        """Return W from some folds or all, for a regression on these variables alone."""
        gram, cross = self._summed(np.ones(FOLDS) if folds is None else folds)
        return product(beside(_solver(gram, np.isin(self._owners, names)), cross), cross)

    @functools.cached_property
    def halves(self) -> list[Tensor]:
        """Two fits of W on disjoint rows."""
        return [self.fitted(list(self._variables), sign == CONTRASTS[0]) for sign in (1, -1)]

    @functools.cached_property
    def errors(self) -> list[Tensor]:
        """For each contrast, a draw of how far a fit to all the rows is from the truth."""
        gram, cross = self._summed(np.ones(FOLDS))
        solver = _solver(gram, np.ones(len(self._owners), bool))
        means = np.eye(1, gram.shape[1]) - gram[:, :1, 1:] @ solver
        whole = np.concatenate([means / gram[:, :1, :1].clip(1), solver], 1)
        return [
            product(beside(solver, cross), theirs)
            - product(beside(solver @ squares @ whole, cross), cross)
            for squares, theirs in map(self._summed, CONTRASTS)
        ]

    def steps(
        self, window: Window, sources: np.ndarray, names: Sequence[str], *, only_known: bool = False
    ) -> np.ndarray:
        """Return v′ − v for these variables, in the columns of each row's stretch.

        With `only_known`, it is 0 where base or donor has no value for the first of them.
        """
        columns = self.columns(window) * np.isin(self._owners, names)
        steps, known = (
            take_rows(columns, sources) - columns,
            self._variables[names[0]].is_known(window),
        )
        if only_known:
            steps *= (known & known.ravel()[sources])[..., None]
        spread = self._spread(steps, self._stretch_of(window))
        return spread.reshape(*sources.shape, -1)

    def columns(self, window: Window) -> np.ndarray:
        return np.concatenate([each.columns(window) for each in self._variables.values()], -1)

    def _stretch_of(self, window: Window) -> np.ndarray:
        last, ranks = window.real.sum(1, keepdims=True) - 1, np.arange(window.real.shape[1])
        inner = 1 + (ranks - 1) * (self._stretches - 2) // np.maximum(last - 1, 1)
        return np.where(ranks >= last, self._stretches - 1, inner * (ranks > 0)).clip(
            0, self._stretches - 1
        )

    def _spread(self, columns: np.ndarray, stretches: np.ndarray) -> np.ndarray:
        spread = np.zeros((stretches.size, self._stretches, columns.shape[-1]))
        spread[np.arange(stretches.size), stretches.ravel()] = columns.reshape(stretches.size, -1)
        return spread.reshape(stretches.size, -1)

    def _summed(self, weights: np.ndarray) -> tuple[np.ndarray, Tensor]:
        filled = [fold for fold in range(FOLDS) if f"gram {fold}" in self._state]
        gram, cross = ([self._state[f"{kind} {n}"] for n in filled] for kind in ("gram", "cross"))
        like = next((each for each in cross if not isinstance(each, np.ndarray)), cross[0])
        weighted = (float(weights[n]) * beside(c, like) for n, c in zip(filled, cross, strict=True))
        return np.tensordot(weights[filled] * 1.0, gram, 1), sum(weighted)


def change_by(steps: np.ndarray, coefficients: Tensor, like: Tensor) -> Tensor:
    """Return W (v′ − v), beside a site's rows."""
    return product(beside(steps, like), coefficients.reshape(-1, like.shape[-1]))


def change_by_each(
    steps: np.ndarray, coefficients: Sequence[Tensor], choices: np.ndarray, like: Tensor
) -> Tensor:
    """Return W (v′ − v), with each sequence's own choice of W."""
    numbers = np.unique(choices)
    parts = [change_by(steps[choices == n], coefficients[n], like) for n in numbers]
    order = np.argsort(np.argsort(choices, stable=True))
    return library_of(like).concat(parts)[beside(order, like)]


def _solver(gram: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the map from sums of (1, v) times H to W, which is 0 for a class that is not seen."""
    means = gram[:, 1:, :1] / gram[:, :1, :1].clip(1)
    centered = gram[:, 1:, 1:] - means * gram[:, :1, 1:]
    variances, squares = (np.diagonal(each, 0, 1, 2) for each in (centered, gram[:, 1:, 1:]))
    varies = chosen & (variances > _NULL * squares)
    scales = varies / np.sqrt(np.where(varies, variances, 1))
    scales = scales[:, :, None] * scales[:, None]
    inverse = np.linalg.pinv(centered * scales, _NULL, hermitian=True) * scales
    return np.concatenate([-inverse @ means, inverse], 2)
