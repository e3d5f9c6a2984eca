"""Listing words, and shortening names."""

from collections.abc import Sequence

import numpy as np


def all_words(symbols: int, length: int) -> np.ndarray:
    """Every word as a row, in dictionary order."""
    return np.indices((symbols,) * length, np.int32).reshape(length, -1).T


def shortened(names: Sequence[str]) -> list[str]:
    """Names without the dotted parts that all of them start and end with."""
    parts = [str(name).split(".") for name in names]
    for end in (0, -1):
        while len(parts) > 1 and all(len(own) > 1 and own[end] == parts[0][end] for own in parts):
            for own in parts:
                own.pop(end)
    return [".".join(own) for own in parts]
