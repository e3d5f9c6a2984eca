"""Named variables at a site's rows: as columns for a probe, and as an algorithm gets them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rjax.inputs.arguments import require_concrete
from rjax.inputs.tables import plain
from rjax.numerics.devices import take_rows
from rjax.sites.model import Model
from rjax.sites.positions import Positions, Window, at_columns

_FEWEST_COUNTED, _MOST_CATEGORIES = 4, 1024  # the regressions take the cube of that


@dataclasses.dataclass(frozen=True)
class Variable:
    """Values for each sequence, or for each of its positions.

    Attributes:
        positions: How many of those each sequence has values for, which may be 1.
        categories: If they are integers, booleans or text, those of each column.
        known: If some values are missing, which are not: (sequences, positions).
        usual: The mean of the known ones' columns, which stands in for the others.
    """

    values: np.ndarray
    positions: int
    categories: list[np.ndarray] | None
    known: np.ndarray | None = None
    usual: np.ndarray | None = None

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
        if self.usual is not None:
            table = np.where(self.is_known(window)[..., None], table, self.usual)
        return np.where(window.real[..., None], table, 0.0).astype(float)

    def is_known(self, window: Window) -> np.ndarray:
        """Return which rows of a batch are real, and have a value."""
        if self.known is None:
            return window.real
        places = window.places * (self.positions > 1)
        return window.real & np.take_along_axis(self.known[window.index], places, 1)

    def seen(self, positions: Positions, index: np.ndarray) -> np.ndarray:
        """Return which of its categories these sequences have."""
        window = positions.window(index, trimmed=False)
        table = self._table(window)
        table = at_columns(table, window.places * (self.positions > 1))[self.is_known(window)]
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
    arrays = {name: given_values(name, values, model) for name, values in given.items()}
    shared = dict.fromkeys(site.positions for site in model.sites.values())
    found = {
        positions: {
            name: checked_variable(name, values, positions) for name, values in arrays.items()
        }
        for positions in shared
    }
    for name in arrays:
        tables = [_real_rows(each[name], positions)[1] for positions, each in found.items()]
        if all((table == table[0]).all() for table in tables):
            raise ValueError(f"the variable {name!r} is constant, so there is nothing to swap")
    for variables in found.values():
        require_few_categories(variables)
    return {name: found[site.positions] for name, site in model.sites.items()}


def require_few_categories(variables: Mapping[str, Variable]) -> None:
    if (count := sum(v.width for v in variables.values() if v.categories)) > _MOST_CATEGORIES:
        raise ValueError(
            f"the variables have {count:,} categories in all, and may have "
            f"{_MOST_CATEGORIES:,}; trace them one at a time, or merge the rare ones"
        )


def given_values(name: Any, given: Any, model: Model) -> np.ndarray:
    if not isinstance(name, str):
        raise ValueError(f"variables must be named by text, not {name!r}")
    if isinstance(given, Mapping):
        raise ValueError(
            f"the variable {name!r} is a dict, not an array; if these are a Linen module's "
            "variables, pass model.bind(variables) as the model"
        )
    given = model.inputs.passed_to(given) if callable(given) else given
    require_concrete("a swap", given)
    if np.ma.is_masked(given):
        return given
    return np.asarray(
        plain(f"the variable {name!r}", np.ma.getdata(given) if np.ma.isMA(given) else given)
    )


def checked_variable(name: str, values: np.ndarray, positions: Positions) -> Variable:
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
    size, missing, known = positions.grid.size if axes > 1 else 1, np.ma.getmask(values), None
    if missing is not np.ma.nomask:
        known = np.count_nonzero(np.reshape(missing, (len(values), size, -1)), 2) == 0
        values = np.asarray(values)
    variable = Variable(values, size, None, known)
    if size > 1 and positions.is_single:
        picked = np.arange(len(values)), positions.places[:, 0]
        flat = values.reshape(len(values), -1, *values.shape[axes:])
        variable = Variable(
            flat[picked], 1, None, None if known is None else known[picked][:, None]
        )
    numbers, table = _real_rows(variable, positions)
    if not len(table):
        raise ValueError(f"{subject} has no values at these positions")
    if values.dtype.kind not in "iubU":
        if not (finite := np.isfinite(table).all(1)).all():
            raise ValueError(f"{subject} has NaN or infinity in row {numbers[~finite][0]}")
        categories, usual = None, table.mean(0)
    else:
        counted = [np.unique(column, return_counts=True) for column in table.T]
        categories = [each for each, _ in counted]
        usual = np.concatenate([counts for _, counts in counted]) / len(table)
    if categories and len(usual) > (most := min(_MOST_CATEGORIES, len(table) // 2)):
        raise ValueError(
            f"{subject} has {len(usual):,} categories, and {len(table):,} rows allow {most:,}; "
            "pass floats if it is a quantity"
        )
    if variable.known is None:
        return dataclasses.replace(variable, categories=categories)
    # Missing values may be anything, and padding is not missing.
    is_whole = (
        len(table) == (positions.real if variable.positions > 1 else positions.counts > 0).sum()
    )
    known, usual = (None, None) if is_whole else (variable.known, usual)
    return dataclasses.replace(variable, categories=categories, known=known, usual=usual)


def _real_rows(variable: Variable, positions: Positions) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat numbers of a variable's rows that count, and their values."""
    numbers = np.flatnonzero(positions.counts)
    if variable.positions > 1:
        numbers = (
            positions.real.nonzero()[0] * variable.positions + positions.places[positions.real]
        )
    numbers = numbers if variable.known is None else numbers[variable.known.ravel()[numbers]]
    return numbers, variable.values.reshape(len(variable.values) * variable.positions, -1)[numbers]
