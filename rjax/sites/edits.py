"""Edits: functions from a site's rows, (sequences, positions, width), to new ones."""

from typing import NamedTuple

import numpy as np

from rjax.numerics.devices import Tensor, beside, product
from rjax.sites.adapter import Edit


def add(change: Tensor) -> Edit:
    return lambda rows: rows + beside(change, rows)


def swap(donor: Tensor) -> Edit:
    return lambda rows: beside(donor, rows)


class Subspace(NamedTuple):
    """The part of a layer that a swap takes from the donor: h ← h + (h′ − h) `read` `write`."""

    read: np.ndarray
    write: np.ndarray

    def change(self, differences: Tensor) -> Tensor:
        return product(product(differences, self.read), self.write)
