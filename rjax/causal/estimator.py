"""`used` without counterfactuals, from the swaps of held-out pairs.

1. A mean swap of v shows what the network does with v after the site.
2. What the mean swap of all variables leaves of the real swap is regressed on them, as
   g(v′) − g(v). That shows what it did with v before.
3. Δy for v is the sum of both. It is fitted twice, on disjoint rows, and `used` is the mean of
   ⟨Δy₁, Δy₂⟩, in which the noise of the fits cancels.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal.estimates import BLOCKS, FEWEST_BLOCKS, Estimate, jackknife, student
from rjax.causal.mean_swaps import CONTRASTS
from rjax.causal.pairs import Sample
from rjax.causal.regression import (
    ADDITIVE,
    JOINT,
    PAIRWISE,
    QUADRATIC,
    Features,
    Fits,
    Halves,
    by_block,
    chosen,
    errors_across,
    times,
)
from rjax.causal.variables import Variable
from rjax.numerics.devices import Tensor, library_of
from rjax.routing.metric import squared_norms
from rjax.sites.positions import Positions

SKETCH = 128  # a wider Δy is reduced to this many signed sums, for g
_KERNELS = None, QUADRATIC, ADDITIVE, PAIRWISE, JOINT
_WIDEST, _LANDMARKS = 1024, 256  # the most columns of variables, and of features, for g
_FEWEST_BLOCKS_FOR_G, _ROUNDING, _MUCH_LESS = 8, 1e-8, 0.9
_PLANTED, _LEAST_FOUND = 16, 0.1
_SECOND_OPINION = 0.1  # its ridge


def contrast_of(blocks: np.ndarray) -> np.ndarray:
    """Return which error of W each block tries."""
    return blocks // 2 % len(CONTRASTS)


class OwnSwaps(NamedTuple):
    """A variable's mean swaps, for each sampled row of Y.

    Attributes:
        changes: Δy for each fit of W.
        product: Their inner product, before they were sketched.
        response: How the first changes when an error is added to W.
    """

    changes: Sequence[Tensor]
    product: Tensor
    response: Tensor


class Regressors:
    """The variables of base and donor at the `sample`'s rows of Y, for sites at some `positions`.

    Attributes:
        planted: By variable, the Δy of a made-up effect, and then what each fit of W would see.
        known: By variable, the rows where base and donor have a value.
    """

    def __init__(
        self,
        variables: Mapping[str, Variable],
        positions: Positions,
        sample: Sample,
        seen: Mapping[str, np.ndarray],
    ) -> None:
        self.blocks, self._owners, self.planted = sample.blocks, [], {}
        self.known: dict[str, np.ndarray] = {}
        self._bases, self._donors, self._designs = [], [], {}
        for name, variable in variables.items():
            base, donor = sample.values_of(variable, positions)
            self.known[name] = known = sample.both_known(variable, positions)
            self.planted[name] = _planted((donor - base) * known[:, None], seen[name])
            for part, other in zip(*map(variable.parts, (base, donor)), strict=True):
                self._add(name, part, other)
        if not sample.positions.is_single:
            self._add(None, sample.places(), sample.places())
        mixed = np.hstack(self._bases) @ np.cos(np.arange(sum(b.shape[1] for b in self._bases)))
        distinct = np.unique(mixed.round(9), return_index=True)[1]
        self._landmarks = np.random.default_rng(0).permutation(distinct)[:_LANDMARKS]

    def designs(self) -> Iterator[Halves]:
        """Those of g, the simplest first."""
        for number, kernel in enumerate(_KERNELS):
            if number not in self._designs:
                features = Features(self._bases, kernel, self._landmarks)
                steps = features.replacing(dict(enumerate(self._donors))) - features.of_rows
                self._designs[number] = features, Halves(steps, self.blocks)
            yield self._designs[number][1]

    @property
    def can_be_fitted(self) -> bool:
        is_narrow = sum(part.shape[1] for part in self._bases) <= _WIDEST
        return is_narrow and len(np.unique(self.blocks)) >= _FEWEST_BLOCKS_FOR_G

    def steps(self, number: int, names: Sequence[str]) -> np.ndarray:
        """Return the change in a design's features when only these variables are the donor's."""
        features = self._designs[number][0]
        new = {n: self._donors[n] for n, owner in enumerate(self._owners) if owner in names}
        return (features.replacing(new) - features.of_rows) * self.known[names[0]][:, None]

    def _add(self, owner: str | None, base: np.ndarray, donor: np.ndarray) -> None:
        mean, deviation = base.mean(0), math.sqrt(base.var(0).sum()) or 1
        self._owners.append(owner)
        self._bases.append((base - mean) / deviation)
        self._donors.append((donor - mean) / deviation)


class _Way(NamedTuple):
    """Δy as the mean swap, if it is `with_means`, plus any `fits` of g."""

    with_means: bool
    fits: Fits | None


class _Terms(NamedTuple):
    """Both fits of Δy, their products by block, and how much of those was not sketched."""

    changes: Sequence[Tensor]
    products: np.ndarray
    exact: float


class Estimator:
    """The estimator at one site.

    Args:
        unrelated: For each row, ‖Δy‖² if the input is the donor's.
        whole: Δy if the site is.
        rests: What each fit's mean swap of all the variables leaves of that.
        share: The pairs' share of all the sequences that were fitted or swapped.
    """

    def __init__(
        self,
        regressors: Regressors,
        unrelated: Tensor,
        whole: Tensor,
        rests: Sequence[Tensor],
        share: float,
    ) -> None:
        self._regressors, self._blocks = regressors, regressors.blocks
        self._unrelated, self._whole = self._summed(unrelated), self._summed(squared_norms(whole))
        self._is_sketched = whole.shape[1] == SKETCH
        # The best way to Δy comes first. How far the others are from it shows its bias.
        self._ways, self._errors = [_Way(True, None)], errors_across(rests, self._blocks)
        if self._errors.sum() <= _ROUNDING * self._unrelated.sum() or not regressors.can_be_fitted:
            return
        # If nothing more is left, a linear g is a second opinion on W, and is averaged with it.
        fits = Fits(0, next(regressors.designs()), rests, _SECOND_OPINION, share)
        to_beat = min(fits.errors, self._errors, key=np.sum)
        fits = chosen(regressors.designs(), rests, to_beat) or fits
        self._ways = [_Way(True, fits)]
        # In a curved layer a mean swap leaves the states that occur, and g may do better alone.
        alone = chosen(regressors.designs(), [whole, whole], to_beat) if fits.number else None
        if alone is not None and alone.errors.sum() < _MUCH_LESS * fits.errors.sum():
            self._ways.insert(0, _Way(False, fits := alone))
        self._ways.append(self._ways[0]._replace(fits=(shrunk := fits.shrunk())))
        self._errors = min(fits.errors, shrunk.errors, to_beat, key=np.sum)

    def unexplained(self, level: float) -> Estimate:
        """Return the share of the site's effect that each fit misses on the other half."""
        return jackknife(np.divide, np.array([self._errors, self._whole]), level).within(0, 1)

    def of(self, names: Sequence[str], swaps: OwnSwaps, level: float) -> tuple[Estimate, Estimate]:
        """Return `used` and `control` for the first of these variables, which moves the others."""
        steps_for = functools.cache(functools.partial(self._regressors.steps, names=names))
        found = _share_found(self._ways[0], self._regressors.planted[names[0]], steps_for)
        is_seen, found = found >= _LEAST_FOUND, found * self._regressors.known[names[0]].mean()
        if not is_seen or not (total := found * self._unrelated.sum()):
            return Estimate(), Estimate()
        best, *others = (self._terms(way, swaps, steps_for) for way in self._ways)
        apart, used = best.changes[0] - best.changes[1], best.products.sum() / total
        noise = np.array([self._summed(squared_norms(apart)) / 4, found * self._unrelated])
        control = jackknife(np.divide, noise, level).within(0, math.inf)
        if (count := len(filled := np.unique(self._blocks))) < FEWEST_BLOCKS:
            return Estimate(max(used, 0)), control

        # To first order: each row's own term, and how its target pulls on g.
        (with_means, fits), scores = self._ways[0], best.products - used * found * self._unrelated
        pulls = 0 * apart
        if fits is not None:
            pulls = fits.pulls([times(steps_for(fits.number).T, c) for c in best.changes[::-1]])
            scores = scores + self._summed(_dot(pulls, fits.residuals[0] + fits.residuals[1])) / 2
        by_rows = count * scores[filled].var(ddof=1) / total**2
        responses = self._summed(_dot(swaps.response, best.changes[0] + best.changes[1] - pulls))
        by_w = with_means * self._squared_by_contrast(responses) / total**2
        by_sketch = self._is_sketched * 2 / SKETCH * (used - best.exact / total) ** 2
        by_way = sum((other.products.sum() / total - used) ** 2 for other in others) / 2
        variance = by_rows + by_w + by_sketch + by_way
        spent = by_rows**2 / (count - 1) + by_w**2 / len(CONTRASTS)
        margin = student(level, variance**2 / spent if spent else count) * math.sqrt(variance)
        return _around_a_square(used, margin), control

    def _terms(self, way: _Way, swaps: OwnSwaps, steps_for: Callable[[int], np.ndarray]) -> _Terms:
        changes = means = [change * float(way.with_means) for change in swaps.changes]
        if (fits := way.fits) is not None:
            pairs = zip(means, fits.coefficients, strict=True)
            changes = [mean + times(steps_for(fits.number), fit) for mean, fit in pairs]
        products, sketched = (self._summed(_dot(*each)) for each in (changes, means))
        # The exact product replaces the sketched one, as far as g has not cancelled it.
        kept = np.clip(products.sum() / (sketched.sum() or 1), 0, 1) * way.with_means
        exact = kept * self._summed(swaps.product)
        return _Terms(changes, products + exact - kept * sketched, float(exact.sum()))

    def _squared_by_contrast(self, sums: np.ndarray) -> float:
        """Return the mean square of the total if all blocks had tried the same error of W.

        Products of different blocks leave out the noise of the rows.
        """
        contrasts, sizes = contrast_of(np.arange(BLOCKS)), np.bincount(self._blocks, None, BLOCKS)
        above, below = (np.sum(np.bincount(contrasts, each) ** 2) for each in (sums, sizes))
        if below > 1.5 * (sizes @ sizes):
            above, below = above - sums @ sums, below - sizes @ sizes
        return max(0.0, above / below * sizes.sum() ** 2)

    def _summed(self, values: Tensor) -> np.ndarray:
        return by_block(self._blocks, values)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return library_of(first).sum(first * second, axis=1)


def _planted(steps: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Give each class a random effect. A fit takes one that it has not `seen` for the mean."""
    codes = np.random.default_rng(0).normal(size=(seen.shape[1], _PLANTED))
    means = seen @ codes / seen.sum(1, keepdims=True).clip(1)
    known = [codes, *np.where(seen[..., None], codes, means[:, None])]
    return steps @ np.tile(known, (1, steps.shape[1] // seen.shape[1], 1))


def _share_found(way: _Way, planted: np.ndarray, steps_for: Callable[[int], np.ndarray]) -> float:
    """Return how much of a planted effect is found, though some classes are too rare to fit."""
    truth, changes = planted[0], planted[1:] * way.with_means
    if (planted[1:] == truth).all():
        return 1.0 * truth.any()
    if way.fits is not None:
        changes = changes + steps_for(way.fits.number) @ np.array(
            way.fits.for_targets([*truth - changes])
        )
    return float(_dot(*changes).sum() / (squared_norms(truth).sum() or 1))


def _around_a_square(value: float, margin: float) -> Estimate:
    """The error of a square grows with it, so the interval reaches further up than down."""
    shift = margin**2 / (4 * max(value, margin)) if margin else 0
    return Estimate(
        max(value, 0),
        max(value - margin + shift * (value > margin), 0),
        max(value, 0) + margin + shift,
    )
