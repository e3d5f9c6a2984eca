"""`used` without counterfactuals, from the swaps of held-out pairs.

1. A mean swap of v shows what the network does with v after the site.
2. What the mean swap of all variables leaves of the real swap is regressed on them, as
   g(v′) − g(v). That shows what it did with v before.
3. Δy for v is the sum of both. It is fitted twice, on disjoint rows, and `used` is the mean of
   ⟨Δy₁, Δy₂⟩, in which the noise of the fits cancels.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal.estimates import BLOCKS, FEWEST_BLOCKS, Estimate, jackknife, student
from rjax.causal.mean_swaps import CONTRASTS
from rjax.causal.pairs import Sample
from rjax.causal.regression import ADDITIVE, JOINT, PAIRWISE, QUADRATIC, Design, Features, chosen
from rjax.causal.variables import Variable
from rjax.sites.positions import Positions

SKETCH = 128  # a wider Δy is reduced to this many signed sums, for g
_KERNELS = None, QUADRATIC, ADDITIVE, PAIRWISE, JOINT
_WIDEST = 1024  # columns of variables that g is fitted on
_FEWEST_BLOCKS_FOR_G, _ROUNDING = 8, 1e-8


def contrast_of(blocks: np.ndarray) -> np.ndarray:
    """Return which error of W each block tries."""
    return blocks // 2 % len(CONTRASTS)


class OwnSwaps(NamedTuple):
    """A variable's mean swaps, for each sampled row of Y.

    Attributes:
        changes: (2, rows, columns), Δy for each fit of W.
        product: Their inner product, before they were sketched.
        response: How the first changes when an error is added to W.
    """

    changes: np.ndarray
    product: np.ndarray
    response: np.ndarray


class Regressors:
    """The variables of base and donor at the `sample`'s rows of Y, for sites at some `positions`."""

    def __init__(
        self,
        variables: Mapping[str, Variable],
        positions: Positions,
        sample: Sample,
        seen: Mapping[str, np.ndarray],
    ) -> None:
        self.blocks, self._owners, self.weights = sample.blocks, [], {}
        self._bases, self._donors, self._designs = [], [], {}
        for name, variable in variables.items():
            base, donor = sample.values_of(variable, positions)
            self.weights[name] = _weights(base, donor, seen[name])
            for part, other in zip(*map(variable.parts, (base, donor)), strict=True):
                self._add(name, part, other)
        if not sample.positions.is_single:
            self._add(None, sample.places(), sample.places())

    def designs(self) -> Iterator[Design]:
        """Those of g, the simplest first."""
        for number, kernel in enumerate(_KERNELS):
            if number not in self._designs:
                features = Features(self._bases, kernel)
                steps = features.replacing(dict(enumerate(self._donors))) - features.of_rows
                self._designs[number] = features, Design(steps, self.blocks)
            yield self._designs[number][1]

    @property
    def can_be_fitted(self) -> bool:
        is_narrow = sum(part.shape[1] for part in self._bases) <= _WIDEST
        return is_narrow and len(np.unique(self.blocks)) >= _FEWEST_BLOCKS_FOR_G

    def design(self, number: int) -> Design:
        return self._designs[number][1]

    def steps(self, number: int, names: Sequence[str]) -> np.ndarray:
        """Return the change in a design's features when only these variables are the donor's."""
        features = self._designs[number][0]
        new = {n: self._donors[n] for n, owner in enumerate(self._owners) if owner in names}
        return features.replacing(new) - features.of_rows

    def _add(self, owner: str | None, base: np.ndarray, donor: np.ndarray) -> None:
        mean, deviation = base.mean(0), math.sqrt(base.var(0).sum()) or 1
        self._owners.append(owner)
        self._bases.append((base - mean) / deviation)
        self._donors.append((donor - mean) / deviation)


class Usage:
    """The estimator at one site.

    Args:
        unrelated, whole: For each row, ‖Δy‖² if the input is the donor's, and if the site is.
        rests: (2, rows, columns), what each fit's mean swap of all variables leaves of the latter.
    """

    def __init__(
        self,
        regressors: Regressors,
        unrelated: np.ndarray,
        whole: np.ndarray,
        rests: np.ndarray,
        level: float,
    ) -> None:
        self._regressors, self._blocks, self._level = regressors, regressors.blocks, level
        self._unrelated, self._whole, self._residuals = unrelated, whole, rests
        is_left = np.sum(rests**2) > _ROUNDING * unrelated.sum() and regressors.can_be_fitted
        self._choice = chosen(regressors.designs(), rests, self._blocks) if is_left else None
        if self._choice is not None:
            design = regressors.design(self._choice.number)
            self._inverses = [design.inverse(half, self._choice.ridge) for half in (0, 1)]
            sides = zip(self._inverses, design.halves, rests, strict=True)
            self._fits = np.array([m @ (design.rows[h].T @ rest[h]) for m, h, rest in sides])
            self._residuals = rests - design.rows @ self._fits

    def unexplained(self) -> Estimate:
        """Return the share of the site's effect that each fit fails to predict on the other half."""
        errors = np.sum(self._residuals**2, 2)[1 - self._blocks % 2, np.arange(len(self._blocks))]
        errors = self._by_block(errors) if self._choice is None else self._choice.errors
        parts = np.array([errors, self._by_block(self._whole)])
        return jackknife(np.divide, parts, self._level).within(0, 1)

    def of(self, names: Sequence[str], swaps: OwnSwaps) -> tuple[Estimate, Estimate]:
        """Return `used` and `control` for the first of these variables, which moves the others."""
        weights, total = self._regressors.weights[names[0]], self._unrelated.sum()
        changes, pulls = swaps.changes, np.zeros_like(swaps.response)
        if self._choice is not None:
            design, steps = (
                self._regressors.design(self._choice.number),
                self._regressors.steps(self._choice.number, names),
            )
            changes = changes + steps @ self._fits
            # How the estimate moves with each row's target.
            for half, inverse, other in zip(
                design.halves, self._inverses, changes[::-1], strict=True
            ):
                pulls[half] = design.rows[half] @ (inverse @ (steps.T @ (weights[:, None] * other)))
        sketched, own_part = (weights * _dot(*each) for each in (changes, swaps.changes))
        # The exact product replaces the sketched one, as far as g has not cancelled it.
        kept = np.clip(sketched.sum() / (own_part.sum() or 1), 0, 1)
        terms = sketched + kept * (weights * swaps.product - own_part)
        control = self._ratio(weights * _dot(*[changes[0] - changes[1]] * 2) / 4, self._unrelated)
        if not total or not weights.any():
            return Estimate(), Estimate()
        used, count = terms.sum() / total, len(np.unique(self._blocks))
        if count < FEWEST_BLOCKS:
            return Estimate(max(used, 0)), control

        scores = terms - used * self._unrelated + _dot(pulls, self._residuals.mean(0))
        by_rows = count * self._by_block(scores)[np.unique(self._blocks)].var(ddof=1) / total**2
        by_fit = self._variance_from_w(
            _dot(swaps.response, weights[:, None] * changes.mean(0) - pulls / 2)
        )
        is_sketched = not np.allclose(swaps.product * weights, own_part, 1e-3, _ROUNDING * total)
        by_sketch = (
            is_sketched * 2 / SKETCH * (used - kept * (weights @ swaps.product) / total) ** 2
        )
        variance = by_rows + by_fit + by_sketch
        spent = by_rows**2 / (count - 1) + by_fit**2 / len(CONTRASTS)
        margin = student(self._level, variance**2 / spent if spent else count) * math.sqrt(variance)
        return _around_a_square(used, margin), control.within(0, math.inf)

    def _variance_from_w(self, responses: np.ndarray) -> float:
        """Products of different blocks with the same error leave out the noise of the rows."""
        contrasts = contrast_of(np.arange(BLOCKS))
        sums, sizes = self._by_block(responses), self._by_block(np.ones(len(responses)))
        squares = [np.sum(np.bincount(contrasts, each) ** 2) for each in (sums, sizes)]
        if squares[1] > 1.5 * (sizes @ sizes):
            squares = [squares[0] - sums @ sums, squares[1] - sizes @ sizes]
        return max(0.0, 4 * squares[0] / squares[1] / self._unrelated.mean() ** 2)

    def _by_block(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._blocks, values, BLOCKS)

    def _ratio(self, above: np.ndarray, below: np.ndarray) -> Estimate:
        return jackknife(
            np.divide, np.array([self._by_block(above), self._by_block(below)]), self._level
        )


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)


def _weights(base: np.ndarray, donor: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Changes between classes that both fits of W have seen stand for all the changes."""
    is_changed = (base != donor).any(1)
    is_known = is_changed & ~((base != donor) & ~np.resize(seen, base.shape[1])).any(1)
    if base.shape[1] > len(seen):  # means over many rows, of which few are new
        return np.ones(len(base))
    return np.where(
        is_changed, is_known * is_changed.sum() / max(is_known.sum(), 1), is_known.any() * 1.0
    )


def _around_a_square(value: float, margin: float) -> Estimate:
    """The error of a square grows with it, so the interval reaches further up than down."""
    shift = margin**2 / (4 * max(value, margin)) if margin else 0
    return Estimate(
        max(value, 0),
        max(value - margin + shift * (value > margin), 0),
        max(value, 0) + margin + shift,
    )
