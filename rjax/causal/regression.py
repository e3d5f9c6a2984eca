"""Kernel ridge regressions that are fitted to each half of some rows, and chosen on the other.

Rows stay on their device. Only matrices as large as the features come to the host.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal.estimates import BLOCKS
from rjax.numerics.devices import Tensor, beside, library_of, product, sum_by, to_host
from rjax.routing.metric import squared_norms

_ROWS_FOR_EACH = 3  # landmark
_RIDGES = 10.0 ** np.arange(-9, 1)  # of the largest eigenvalue
_NULL = 1e-11
_CLEARLY = 2.0  # standard errors
_NEGLIGIBLE = 1e-3  # of the errors to beat


def times(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices, on the device of either."""
    return product(beside(left, right) if isinstance(left, np.ndarray) else left, right)


def by_block(blocks: np.ndarray, values: Tensor) -> np.ndarray:
    return to_host(sum_by(blocks, values, BLOCKS)).astype(float)


def _dots(rows: Tensor, landmarks: Tensor) -> Tensor:
    return product(rows, landmarks.T)


def _distances(rows: Tensor, landmarks: Tensor) -> Tensor:
    return squared_norms(rows)[:, None] + squared_norms(landmarks) - 2 * _dots(rows, landmarks)


def _bumps(distances: Tensor) -> Tensor:
    """A broad RBF, and a little of a narrow one."""
    xp = library_of(distances)
    return xp.exp(distances / -4) + xp.exp(distances * -2) / 4


def _curves(rows: Tensor, landmarks: Tensor) -> Tensor:
    return _bumps(_distances(rows, landmarks)) + _dots(rows, landmarks) / 4


class PartKernel(NamedTuple):
    """A function of the mean, over the parts of a row, of a kernel on each part."""

    inner: Callable[[Tensor, Tensor], Tensor]
    outer: Callable[[Tensor], Tensor]


QUADRATIC = PartKernel(_dots, lambda mean: (1 + mean) ** 2)
ADDITIVE = PartKernel(_curves, lambda mean: mean)
PAIRWISE = PartKernel(_curves, lambda mean: mean**2)
JOINT = PartKernel(_distances, _bumps)


class Features:
    """Nyström's features for rows whose `parts` each have a variance of about 1. None is linear.

    The landmarks are the first of the `candidates`, which number some of the rows.
    """

    def __init__(
        self, parts: Sequence[Tensor], kernel: PartKernel | None, candidates: np.ndarray
    ) -> None:
        self._parts, self._kernel = parts, kernel
        if kernel is not None:
            chosen = beside(candidates[: len(parts[0]) // _ROWS_FOR_EACH + 1], parts[0])
            self._landmarks = [part[chosen] for part in parts]
            self._total: Tensor = sum(map(kernel.inner, parts, self._landmarks))
            gram = to_host(kernel.outer(self._total[chosen] / len(parts)))
            values, vectors = _eigenpairs(gram)
            self._whitener = vectors / np.sqrt(values)

    @functools.cached_property
    def of_rows(self) -> Tensor:
        return self.replacing({})

    def replacing(self, new: dict[int, Tensor]) -> Tensor:
        """Return the features of the rows with some of their parts replaced."""
        if self._kernel is None:
            return np.hstack([new.get(n, part) for n, part in enumerate(self._parts)])
        (inner, outer), total, landmarks = self._kernel, self._total, self._landmarks
        if len(new) == len(self._parts):
            total = sum(inner(part, landmarks[n]) for n, part in new.items())
        else:
            for n, part in new.items():
                total = total + inner(part, landmarks[n]) - inner(self._parts[n], landmarks[n])
        return product(outer(total / len(self._parts)), self._whitener)


class Halves:
    """The rows of a regression, in independent `blocks`. Even and odd blocks are its two halves."""

    def __init__(self, rows: Tensor, blocks: np.ndarray) -> None:
        self.rows, self.blocks = rows, blocks
        self.halves = [np.flatnonzero(blocks % 2 == side) for side in (0, 1)]
        self.parts = [self.half_of(rows, side) for side in (0, 1)]
        self.spectra = [_eigenpairs(to_host(product(part.T, part))) for part in self.parts]

    def half_of(self, rows: Tensor, side: int) -> Tensor:
        return rows[beside(self.halves[side], rows)]

    def errors(self, targets: Sequence[Tensor]) -> np.ndarray:
        """Return (ridges, blocks) of squared errors, where each half has its own `targets`."""
        found = np.zeros((len(_RIDGES), BLOCKS))
        for side, (values, vectors) in enumerate(self.spectra):
            seen, unseen = (self.half_of(targets[side], each) for each in (side, 1 - side))
            cross = times(vectors.T, times(self.parts[side].T, seen))
            scores = beside(product(self.parts[1 - side], vectors), cross)
            for errors, ridge in zip(found, _RIDGES * values.max(initial=0), strict=True):
                missed = unseen - product(scores, cross / beside(values[:, None] + ridge, cross))
                errors += by_block(self.blocks[self.halves[1 - side]], squared_norms(missed))
        return found


class Fits:
    """A regression of each half's own `targets` on the design of this `number`.

    It is fitted to its own residuals again, for `rounds` in all, so that the ridge shrinks it less.
    Then it is scaled by `weight`.

    Attributes:
        residuals: Those of each half's fit, on all the rows.
        errors: In each block, the squared error of the other half's fit.
    """

    def __init__(
        self,
        number: int,
        design: Halves,
        targets: Sequence[Tensor],
        ridge: float,
        weight: float = 1,
        rounds: int = 2,
    ) -> None:
        self.number, self._design, self._given = number, design, (targets, ridge, weight)
        self._inverses = []
        for values, vectors in design.spectra:
            left = 1 / (1 + values / (ridge * values.max(initial=0)))
            self._inverses.append(vectors * (weight * (1 - left**rounds) / values) @ vectors.T)
        self.coefficients = self.for_targets(targets)
        pairs = zip(targets, self.coefficients, strict=True)
        self.residuals = [target - times(design.rows, fit) for target, fit in pairs]
        self.errors = errors_across(self.residuals, design.blocks)

    def for_targets(self, targets: Sequence[Tensor]) -> list[Tensor]:
        """Return each half's coefficients."""
        design = self._design
        return [
            times(inverse, times(design.parts[side].T, design.half_of(targets[side], side)))
            for side, inverse in enumerate(self._inverses)
        ]

    def pulls(self, gradients: Sequence[Tensor]) -> Tensor:
        """From a figure's gradients in each half's coefficients, return those in the targets."""
        return sum(
            times(self._design.rows * (self._design.blocks % 2 == side)[:, None], times(inverse, g))
            for side, (inverse, g) in enumerate(zip(self._inverses, gradients, strict=True))
        )

    def shrunk(self) -> "Fits":
        """Return the plain ridge regression."""
        return Fits(self.number, self._design, *self._given, rounds=1)


def errors_across(residuals: Sequence[Tensor], blocks: np.ndarray) -> np.ndarray:
    """Sum in each block the squared residuals of the other half's fit."""
    even, odd = (by_block(blocks, squared_norms(each)) for each in residuals)
    return np.where(np.arange(BLOCKS) % 2, even, odd)


def chosen(
    designs: Iterable[Halves], targets: Sequence[Tensor], to_beat: np.ndarray
) -> Fits | None:
    """Fit the first design that is about as good as any, if it clearly beats those errors."""
    slack, count, found = _NEGLIGIBLE * to_beat.sum(), np.count_nonzero(to_beat), []

    def noise(gains: np.ndarray) -> float:
        return float(np.sqrt(count) * gains[to_beat > 0].std(ddof=1))

    for design in designs:
        errors = design.errors(targets)
        best = errors.sum(1).argmin()
        found.append((design, _RIDGES[best], errors[best]))
        if errors[best].sum() <= slack:
            break
    least = min((errors for *_, errors in found), key=np.sum)
    if count < 2 or (to_beat - least).sum() <= _CLEARLY * noise(to_beat - least):
        return None
    return next(
        Fits(number, design, targets, ridge)
        for number, (design, ridge, errors) in enumerate(found)
        if (errors - least).sum() <= max(slack, noise(errors - least))
    )


def _eigenpairs(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return those that are not rounding."""
    values, vectors = np.linalg.eigh(gram.astype(float))
    kept = values > max(_NULL, 10 * np.finfo(gram.dtype).eps) * values.max(initial=0)
    return values[kept], vectors[:, kept]
