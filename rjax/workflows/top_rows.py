"""The rows of a streamed file that score highest and lowest on each mode."""

import numpy as np

from rjax.numerics.linalg import host_matmul
from rjax.report.content import TOP_ROWS, Extremes
from rjax.routing.results import Routing
from rjax.routing.streaming.batches import Rows
from rjax.workflows.dataset import as_text
from rjax.workflows.examples import CONTEXT_ROWS, Labeling, extremes
from rjax.workflows.file_rows import FileRows


class TopRows:
    """Keeps the rows that are among some mode's most extreme so far.

    Scores are taken less their fit to the covariates, as found on the `sample`.
    """

    def __init__(self, routing: Routing, sample: Rows) -> None:
        self.encoder_modes, self.seen = len(routing.sigma), 0
        self.places = np.zeros(0, np.int64)
        self.scores = np.zeros((0, sum(routing.R.shape)))
        if "covariates" in sample:
            self.center = sample["covariates"].mean(0, dtype=np.float64)
            scores = _inner(vars(routing.scores(h=sample["h"])))
            self.slopes = np.linalg.lstsq(sample["covariates"] - self.center, scores, 1e-7)[0]

    def add(self, places: np.ndarray, scored: Rows, covariates: np.ndarray | None) -> None:
        scores = _inner(scored)
        if covariates is not None:
            scores = scores - host_matmul(covariates - self.center, self.slopes)
        self.seen += len(places)
        places, scores = np.append(self.places, places), np.vstack([self.scores, scores])
        kept = slice(None)
        if len(places) > 2 * TOP_ROWS:
            order = np.argpartition(scores, [TOP_ROWS, -TOP_ROWS], axis=0)
            kept = np.union1d(order[:TOP_ROWS], order[-TOP_ROWS:])
        self.places, self.scores = places[kept], scores[kept]

    def extremes(self, rows: FileRows) -> tuple[list[Extremes], list[Extremes]]:
        """For the encoder's modes, and for the decoder's."""
        found = extremes(self.scores, self._labeling(rows), self.places, self.seen)
        return found[: self.encoder_modes], found[self.encoder_modes :]

    def _labeling(self, rows: FileRows) -> Labeling:
        if rows.settings.labels is None:
            return Labeling(rows.row_shape, None, False)
        wanted = np.unique(np.maximum(self.places[:, None] - np.arange(CONTEXT_ROWS + 1), 0))
        parts, start = [], 0
        for block in rows.blocks(rows.settings.labels, checked=False):
            first, last = np.searchsorted(wanted, [start, start + len(block)])
            if first < last:
                parts.append(block[wanted[first:last] - start, 0])
            start += len(block)
        labels = as_text(np.concatenate(parts))
        pieces = bool(np.strings.startswith(labels, " ").any())
        return Labeling(rows.row_shape, lambda at: labels[np.searchsorted(wanted, at)], pieces)


def _inner(scored: Rows) -> np.ndarray:
    return np.hstack([scored["w"], scored["w_tilde"]], dtype=np.float64)
