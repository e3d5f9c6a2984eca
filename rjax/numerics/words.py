"""Listing words."""

import numpy as np


def all_words(symbols: int, length: int) -> np.ndarray:
    """Every word as a row, in dictionary order."""
    return np.indices((symbols,) * length, np.int32).reshape(length, -1).T
