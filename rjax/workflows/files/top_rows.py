"""The rows that score highest and lowest on each mode of H."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rjax.numerics.linalg import host_matmul
from rjax.report.content import TOP_ROWS, Example, Extremes
from rjax.routing.results import Routing
from rjax.stats import extremes

_SHOWN = 6
_CONTEXT_ROWS, _CONTEXT_CHARACTERS = 3, 18


class TopRows:
    """Keeps the rows that are among some mode's most extreme so far.

    Scores are taken less their fit to the covariates, as found on a sample of H.
    """

    def __init__(
        self, routing: Routing, h: Any = None, covariates: np.ndarray | None = None
    ) -> None:
        self.routing, self.seen = routing, 0
        self.kept: extremes.Extremes | None = None
        if covariates is not None:
            self.center, scores = covariates.mean(0, dtype=np.float64), self._score(h)
            self.slopes = np.linalg.lstsq(covariates - self.center, scores, 1e-7)[0]

    def add(self, h: np.ndarray, covariates: np.ndarray | None = None, places: Any = None) -> None:
        """`places` are where the rows lie in their file; by default, next in turn."""
        scores = self._score(h)
        if covariates is not None:
            scores -= host_matmul(covariates - self.center, self.slopes)
        places = self.seen + np.arange(len(h)) if places is None else np.asarray(places)
        self.kept = extremes.with_rows(self.kept, scores, places, TOP_ROWS)
        self.seen += len(h)

    def extremes(
        self, row_shape: tuple[int, ...], read_labels: Callable[[np.ndarray], np.ndarray | None]
    ) -> tuple[list[Extremes], list[Extremes]]:
        """For the encoder's modes, and the decoder's. A label is shown once, with its count."""
        assert self.kept is not None
        distances, places = self.kept
        wanted = np.unique(np.maximum(places[..., None] - np.arange(_CONTEXT_ROWS + 1), 0))
        texts = read_labels(wanted)
        labels = {} if texts is None else dict(zip(wanted.tolist(), texts.tolist(), strict=True))
        # Pieces of running text carry their own spaces; words and ids need some between them.
        gap = "" if any(label.startswith(" ") for label in labels.values()) else " "

        def example(row: int, score: float, count: int) -> Example:
            index = [int(i) for i in np.unravel_index(row, row_shape)]
            place, context = f"row {', '.join(map(str, index))}", ""
            if labels and len(index) > 1:
                before = range(row - min(index[-1], _CONTEXT_ROWS), row)
                context = "".join(labels[each] + gap for each in before)
            if len(context) > _CONTEXT_CHARACTERS:
                context = "…" + context[1 - _CONTEXT_CHARACTERS :]
            return Example(labels.get(row, place), context, place, score, count)

        def top(mode: int, end: int) -> list[Example]:
            rows, scores = places[end, : self.seen // 4, mode].tolist(), distances[end, :, mode]
            _, firsts, counts = np.unique(
                [labels.get(r, r) for r in rows], True, return_counts=True
            )
            shown = sorted(zip(firsts.tolist(), counts.tolist(), strict=True))[:_SHOWN]
            return [
                example(rows[i], float(-scores[i] if end else scores[i]), count)
                for i, count in shown
            ]

        found = [Extremes(top(mode, 0), top(mode, 1)) for mode in range(places.shape[2])]
        return found[: len(self.routing.sigma)], found[len(self.routing.sigma) :]

    def _score(self, h: np.ndarray) -> np.ndarray:
        scores = self.routing.scores(h=h)
        return np.hstack([np.asarray(scores.w), np.asarray(scores.w_tilde)], dtype=np.float64)
