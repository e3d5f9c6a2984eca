"""Kernel ridge regressions that are fitted to each half of some rows, and chosen on the other."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal.estimates import BLOCKS

_LANDMARKS, _ROWS_FOR_EACH = 256, 3
_RIDGES = 10.0 ** np.arange(-9, 1)  # of the largest eigenvalue
_NULL = 1e-11
_CLEARLY = 2.0  # standard errors
_NEGLIGIBLE = 1e-3  # of the targets' squares


def _distances(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    return np.sum(rows**2, 1)[:, None] + np.sum(landmarks**2, 1) - 2 * rows @ landmarks.T


def _dots(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    return rows @ landmarks.T


def _curves(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """A line, a broad RBF and a little of a narrow one."""
    broad = np.exp(-_distances(rows, landmarks) / 4)
    return broad + (np.square(np.square(np.square(broad))) + _dots(rows, landmarks)) / 4


class Kernel(NamedTuple):
    """A function of the mean, over the parts of a row, of a kernel on each part."""

    inner: Callable[[np.ndarray, np.ndarray], np.ndarray]
    outer: Callable[[np.ndarray], np.ndarray]


QUADRATIC = Kernel(_dots, lambda mean: np.square(1 + mean))
ADDITIVE = Kernel(_curves, lambda mean: mean)
PAIRWISE = Kernel(_curves, np.square)
JOINT = Kernel(_distances, lambda mean: np.exp(-mean / 4) + np.exp(-mean) / 4)


class Features:
    """Nyström's features for rows whose `parts` each have a variance of about 1. None is linear."""

    def __init__(self, parts: Sequence[np.ndarray], kernel: Kernel | None) -> None:
        self._parts, self._kernel = parts, kernel
        if kernel is not None:
            sums = sum(part @ np.cos(np.arange(part.shape[1]) + n) for n, part in enumerate(parts))
            distinct = np.unique(sums, return_index=True)[1]
            count = min(_LANDMARKS, len(parts[0]) // _ROWS_FOR_EACH + 1)
            chosen = np.random.default_rng(0).permutation(distinct)[:count]
            self._landmarks = [part[chosen] for part in parts]
            self._total = sum(map(kernel.inner, parts, self._landmarks))
            values, vectors = np.linalg.eigh(
                kernel.outer(np.asarray(self._total)[chosen] / len(parts))
            )
            kept = values > _NULL * values[-1]
            self._whitener = vectors[:, kept] / np.sqrt(values[kept])

    @functools.cached_property
    def of_rows(self) -> np.ndarray:
        return self.replacing({})

    def replacing(self, new: dict[int, np.ndarray]) -> np.ndarray:
        """Return the features of the rows with some of their parts replaced."""
        if self._kernel is None:
            return np.hstack([new.get(n, part) for n, part in enumerate(self._parts)])
        (inner, outer), total = self._kernel, self._total
        for n, part in new.items():
            total = (
                total + inner(part, self._landmarks[n]) - inner(self._parts[n], self._landmarks[n])
            )
        return outer(np.asarray(total) / len(self._parts)) @ self._whitener


class Design:
    """The rows of a regression, in independent `blocks`. Even and odd blocks are its two halves."""

    def __init__(self, rows: np.ndarray, blocks: np.ndarray) -> None:
        self.rows, self.blocks = rows, blocks
        self.halves = blocks % 2 == 0, blocks % 2 == 1
        self._spectra = []
        for half in self.halves:
            values, vectors = np.linalg.eigh(rows[half].T @ rows[half])
            kept = values > _NULL * values[-1]
            self._spectra.append((values[kept], vectors[:, kept]))

    def errors(self, targets: np.ndarray) -> np.ndarray:
        """Return (ridges, blocks) of squared errors, where each half has its own `targets`."""
        found = np.zeros((len(_RIDGES), len(self.rows)))
        for (values, vectors), half, target in zip(
            self._spectra, self.halves, targets, strict=True
        ):
            cross, others = (
                vectors.T @ (self.rows[half].T @ target[half]),
                self.rows[~half] @ vectors,
            )
            for errors, ridge in zip(found, _RIDGES * values.max(initial=0), strict=True):
                predicted = others @ (cross / (values + ridge)[:, None])
                errors[~half] = np.sum((target[~half] - predicted) ** 2, 1)
        return np.array([np.bincount(self.blocks, errors, BLOCKS) for errors in found])

    def inverse(self, half: int, ridge: float) -> np.ndarray:
        """Return what stands for (XᵀX)⁻¹. It fits its own residuals again, so it shrinks less."""
        values, vectors = self._spectra[half]
        left = 1 / (1 + values / (ridge * values.max(initial=0)))
        return vectors * ((1 - left**2) / values) @ vectors.T


class Choice(NamedTuple):
    """The place of a design among the candidates, its ridge, and its error in each block."""

    number: int
    ridge: float
    errors: np.ndarray


def chosen(designs: Iterable[Design], targets: np.ndarray, blocks: np.ndarray) -> Choice | None:
    """Return the first design that is about as good as any, if it clearly does better than 0."""
    squares = np.sum(targets**2, 2)[1 - blocks % 2, np.arange(len(blocks))]
    nothing, found = np.bincount(blocks, squares, BLOCKS), []
    slack, is_filled = _NEGLIGIBLE * nothing.sum(), np.bincount(blocks, minlength=BLOCKS) > 0

    def noise(gains: np.ndarray) -> float:
        return float(np.sqrt(is_filled.sum()) * gains[is_filled].std(ddof=1))

    for number, design in enumerate(designs):
        errors = design.errors(targets)
        best = int(errors.sum(1).argmin())
        found.append(Choice(number, _RIDGES[best], errors[best]))
        if errors[best].sum() <= slack:
            break
    least = min((each.errors for each in found), key=np.sum)
    if (nothing - least).sum() <= _CLEARLY * noise(nothing - least):
        return None
    return next(c for c in found if (c.errors - least).sum() <= max(slack, noise(c.errors - least)))
