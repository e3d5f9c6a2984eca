"""The rows that score highest and lowest on each mode, kept batch by batch on any device."""

from typing import NamedTuple

import numpy as np

from rjax.numerics.devices import Tensor, beside, library_of


class Extremes(NamedTuple):
    """For the high end and then the low one, the rows in order from that end: (2, count, modes).

    Attributes:
        distances: Their scores, negated at the low end; −∞ where the rows are too few.
        places: The numbers that the caller gave them.
    """

    distances: Tensor
    places: Tensor


def with_rows(kept: Extremes | None, scores: Tensor, places: np.ndarray, count: int) -> Extremes:
    """Add rows of (rows, modes). A place of −1 marks padding. In a tie, the earlier row stays."""
    xp = library_of(scores)
    numbers = beside(places[None, :, None], scores)
    distances = xp.where(numbers >= 0, xp.stack([scores, -scores]), -np.inf)
    found = distances, xp.broadcast_to(numbers, distances.shape)
    if kept is not None:
        found = [
            xp.concat([beside(old, new), new], axis=1) for old, new in zip(kept, found, strict=True)
        ]
    order = xp.argsort(-found[0], axis=1, stable=True)[:, :count]
    return Extremes(*(xp.take_along_axis(each, order, axis=1) for each in found))
