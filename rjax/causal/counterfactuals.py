"""Runs in which one variable really changes: given by the user, or found among the inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from rjax.causal.pairs import Pairing
from rjax.causal.variables import Variable
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model, Run

_TRIES, _CHECKED, _LEAST_MATCHED, _FEW_VALUES = 32, 1024, 0.98, 20


class Counterfactual(NamedTuple):
    """For each sequence, one that differs from it in a variable alone.

    Attributes:
        model, inputs, sequences: What to run. None is the model's own, and the same numbers.
        weight: Scales the effects to a change to the value of an unrelated row, which may be none.
    """

    model: Model
    inputs: Inputs | None = None
    sequences: np.ndarray | None = None
    weight: float = 1.0

    def beside(self, run: Run) -> Run:
        index = run.index if self.sequences is None else self.sequences[run.index]
        rows = run.index if run.model.readout.takes_rows else None
        return self.model.run(index, inputs=self.inputs, rows=rows)


def given(name: str, variable: Variable, model: Model, other: Counterfactual) -> Counterfactual:
    """Weigh a user's counterfactuals. A flip changes a binary variable twice as often."""
    pair = model.inputs, other.inputs or other.model.inputs
    differ = jax.tree.map(np.not_equal, *(jax.tree.leaves(each.arguments) for each in pair))
    is_changed = np.any([each.reshape(len(each), -1).any(1) for each in differ], 0)[model.live]
    if not is_changed.any():
        raise ValueError(f"the counterfactuals for {name!r} are the same as the inputs")
    has_value = model.live if variable.known is None else model.live & variable.known.any(1)
    counts = np.bincount(_codes(variable.values[has_value]))
    alike = np.sum(counts * (counts - 1.0)) / (counts.sum() * (counts.sum() - 1.0))
    return other._replace(weight=(1 - alike) / is_changed.mean())


class Factorial:
    """Inputs that the variables determine, as the pairs of modular addition.

    Attributes:
        codes: By variable, the number of each sequence's value.
    """

    def __init__(self, model: Model, variables: Mapping[str, Variable]) -> None:
        self._model, self._live = model, np.flatnonzero(model.live)
        self.codes = {name: _codes(each.values) for name, each in variables.items()}

    @staticmethod
    def of(model: Model, by_site: Mapping[str, Mapping[str, Variable]]) -> "Factorial | None":
        """Return the table, if its inputs hold a counterfactual for nearly every change."""
        first, *_ = every = list(by_site.values())
        are_whole = (
            v.positions == 1 and v.known is None and v.values is first[n].values
            for e in every
            for n, v in e.items()
        )
        if not first or not all(are_whole):
            return None
        table, live = Factorial(model, first), model.live
        cells = _codes(np.stack(list(table.codes.values()), 1)[live])
        firsts = np.flatnonzero(live)[np.unique(cells, return_index=True)[1]][cells]
        # One quantity with a value for each input is a name for it, whatever the model does.
        is_name = len(first) == 1 and cells.max() >= _FEW_VALUES
        if is_name and next(iter(first.values())).categories is None:
            return None
        generator, rows = np.random.default_rng(0), np.flatnonzero(live)
        bases = generator.choice(rows, _CHECKED)
        for name in first:
            donors = generator.choice(rows, len(bases))
            if table.matches(name, bases, donors, generator)[1] < _LEAST_MATCHED:
                return None
        arrays = jax.tree.leaves(model.inputs.arguments)
        return table if all(_are_same(array, rows, firsts) for array in arrays) else None

    def counterfactual(
        self, name: str, pairing: Pairing, generator: np.random.Generator
    ) -> Counterfactual:
        found, share = self.matches(name, pairing.bases, pairing.donors, generator)
        sequences = np.arange(len(self._model.inputs))
        sequences[pairing.bases] = found
        return Counterfactual(self._model, None, sequences, 1 / share if share else np.nan)

    def matches(
        self, name: str, bases: np.ndarray, donors: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """Return the sequences with the donors' values or other new ones, and the share found."""
        values, model = self.codes[name], self._model
        shapes = [model.lengths, *(site.positions.counts for site in model.sites.values())]
        fixed = _codes(np.stack([*(c for n, c in self.codes.items() if n != name), *shapes], 1))
        keys = fixed * (values.max() + 1) + values
        order = self._live[np.argsort(keys[self._live])]
        found = np.where(is_changed := values[donors] != values[bases], -1, bases)
        for _ in range(_TRIES):
            wanted = keys[bases] - values[bases] + values[donors]
            nearest = order[np.searchsorted(keys[order], wanted).clip(max=len(order) - 1)]
            is_match = (found < 0) & (keys[nearest] == wanted) & (wanted != keys[bases])
            found, donors = np.where(is_match, nearest, found), generator.choice(order, len(bases))
        share = np.sum(found[is_changed] >= 0) / max(is_changed.sum(), 1)
        return np.where(found < 0, bases, found), float(share)


def _are_same(array: np.ndarray, rows: np.ndarray, others: np.ndarray) -> bool:
    """Equal inputs may have been rounded differently, in different batches."""
    reach = 1e-5 * np.abs(array[rows[:_CHECKED]]).max() if array.dtype.kind == "f" else 0
    parts = (slice(start, start + _CHECKED) for start in range(0, len(rows), _CHECKED))
    return all(np.allclose(array[rows[p]], array[others[p]], 0, reach, True) for p in parts)


def _codes(values: np.ndarray) -> np.ndarray:
    axis = None if values.size == len(values) else 0
    return np.unique(values.reshape(len(values), -1), False, True, axis=axis)[1].ravel()
