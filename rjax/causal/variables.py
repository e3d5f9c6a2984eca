"""Named variables at a site's rows: as columns for a probe, and as an algorithm gets them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rjax.inputs.arguments import require_concrete
from rjax.inputs.categories import MOST_CATEGORIES
from rjax.inputs.tables import plain
from rjax.numerics.devices import take_rows
from rjax.sites.model import Model
from rjax.sites.positions import Positions, Window, at_columns

_FEWEST_COUNTED = 4


@dataclasses.dataclass(frozen=True)
class Variable:
    """Values for each sequence, or for each of its positions.

    Attributes:
        positions: How many of those each sequence has values for, which may be 1.
        categories: If they are integers, booleans or text, those of each column.
    """

    values: np.ndarray
    positions: int
    categories: list[np.ndarray] | None

    @property
    def width(self) -> int:
        columns = self.values[0].size // self.positions
        return columns if self.categories is None else sum(map(len, self.categories))

    @property
    def as_count(self) -> np.ndarray | None:
        """If it is one column of many integers, the map from its one-hot columns to that number."""
        if (
            self.categories is None
            or len(self.categories) > 1
            or self.values.dtype.kind not in "iu"
        ):
            return None
        return self.categories[0][:, None] * 1.0 if self.width >= _FEWEST_COUNTED else None

    def parts(self, columns: np.ndarray) -> list[np.ndarray]:
        """Return its columns, and if it may be a count, that number too."""
        if self.as_count is None:
            return [columns]
        return [columns, columns.reshape(len(columns), -1, self.width) @ self.as_count[:, 0]]

    def columns(self, window: Window) -> np.ndarray:
        """Return floats for the rows of a batch, with categories one-hot and padding 0."""
        table = self._table(window)
        table = table if self.positions == 1 else at_columns(table, window.places)
        if self.categories is not None:
            parts = [table[..., i, None] == known for i, known in enumerate(self.categories)]
            table = np.concatenate(parts, -1)
        return np.where(window.real[..., None], table, 0.0).astype(float)

    def seen(self, positions: Positions, index: np.ndarray) -> np.ndarray:
        """Return which of its categories these sequences have."""
        window = positions.window(index, trimmed=False)
        table = self._table(window)
        table = (
            table[:, 0] if self.positions == 1 else at_columns(table, window.places)[window.real]
        )
        return np.concatenate(
            [np.isin(c, table[:, i]) for i, c in enumerate(self.categories or ())]
        )

    def given(self, window: Window, partners: np.ndarray | None = None) -> np.ndarray:
        """Return a batch's values in the shape given, with its rows' from any `partners`."""
        if partners is None or self.positions == 1:
            return self.values[window.index if partners is None else window.index[partners]]
        table = self._table(window)
        taken = take_rows(at_columns(table, window.places), window.sources(partners))
        table[window.real.nonzero()[0], window.places[window.real]] = taken[window.real]
        return table.reshape(len(table), *self.values.shape[1:])

    def _table(self, window: Window) -> np.ndarray:
        return self.values[window.index].reshape(
            -1, self.positions, self.values[0].size // self.positions
        )


def variables_by_site(given: Any, model: Model) -> dict[str, dict[str, Variable]]:
    """Check the variables against each site's rows. A value may be a function of the inputs."""
    if not hasattr(given, "items"):
        raise ValueError(
            f"variables must be a dict from names to values, not {type(given).__name__}"
        )
    arrays = {name: _values(name, values, model) for name, values in given.items()}
    shared = dict.fromkeys(site.positions for site in model.sites.values())
    found = {
        positions: {name: _checked(name, values, positions) for name, values in arrays.items()}
        for positions in shared
    }
    for name in arrays:
        tables = [_real_rows(each[name], positions)[1] for positions, each in found.items()]
        if all((table == table[0]).all() for table in tables):
            raise ValueError(f"the variable {name!r} is constant, so there is nothing to swap")
    return {name: found[site.positions] for name, site in model.sites.items()}


def _values(name: Any, given: Any, model: Model) -> np.ndarray:
    if not isinstance(name, str):
        raise ValueError(f"variables must be named by text, not {name!r}")
    if isinstance(given, Mapping):
        raise ValueError(
            f"the variable {name!r} is a dict, not an array; if these are a Linen module's "
            "variables, pass model.bind(variables) as the model"
        )
    given = model.inputs.passed_to(given) if callable(given) else given
    require_concrete("a swap", given)
    return np.asarray(plain(f"the variable {name!r}", given))


def _checked(name: str, values: np.ndarray, positions: Positions) -> Variable:
    subject, shape = f"the variable {name!r}", positions.grid.mask.shape
    axes = len(shape) if values.shape[: len(shape)] == shape else 1
    # One position more or less is a slip, rather than a vector for each sequence.
    lengths = shape[1:2] + values.shape[1:2]
    is_shifted = len(lengths) == 2 and min(lengths) > 2 and np.ptp(lengths) == 1
    if values.shape[:1] != shape[:1] or values.ndim > axes + 1 or is_shifted or not values.size:
        rows, pooled = " × ".join(map(str, shape)), " or for each sequence" * (len(shape) > 1)
        raise ValueError(
            f"{subject} has shape {values.shape}, but needs a value or a vector for each of the "
            f"{rows} rows of h{pooled}"
        )
    variable = Variable(values, positions.grid.size if axes > 1 else 1, None)
    if axes > 1 and positions.is_single and positions.grid.size > 1:
        flat = values.reshape(len(values), -1, *values.shape[axes:])
        variable = Variable(flat[np.arange(len(flat)), positions.places[:, 0]], 1, None)
    numbers, table = _real_rows(variable, positions)
    if values.dtype.kind not in "iubU":
        if not (finite := np.isfinite(table).all(1)).all():
            raise ValueError(f"{subject} has NaN or infinity in row {numbers[~finite][0]}")
        return variable
    categories = [np.unique(column) for column in table.T]
    if (count := sum(map(len, categories))) > (most := min(MOST_CATEGORIES, len(table) // 2)):
        raise ValueError(
            f"{subject} has {count:,} categories, and {len(table):,} rows allow {most:,}; "
            "pass floats if it is a quantity"
        )
    return dataclasses.replace(variable, categories=categories)


def _real_rows(variable: Variable, positions: Positions) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat numbers of a variable's rows that count, and their values."""
    numbers = np.flatnonzero(positions.counts)
    if variable.positions > 1:
        numbers = (
            positions.real.nonzero()[0] * variable.positions + positions.places[positions.real]
        )
    return numbers, variable.values.reshape(len(variable.values) * variable.positions, -1)[numbers]
