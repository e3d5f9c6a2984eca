"""What a change carries: Δ = Σ W_v Δv + the rest, with a W for each stretch of positions."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.estimates import Sums
from rjax.causal.probes import ALIKE
from rjax.causal.stretches import Stretches
from rjax.causal.variables import Variable, checked_variable, given_values, require_few_categories
from rjax.numerics.devices import Tensor, beside, library_of, product, to_host
from rjax.sites.model import Model
from rjax.sites.positions import Grid, Window

REST = "the rest"
_NULL, _ROUNDING = 1e-8, 1e-9


class Paired(NamedTuple):
    """Variables, and the map from some rows of the inputs to where their counterfactuals' are."""

    variables: Mapping[str, Variable]
    after: Callable[[Window], Window]


def paired_variables(given: Any, model: Model, grid: Grid) -> Paired:
    """Check a dict of (values, values in against), and give both the same categories."""
    if not isinstance(given, Mapping):
        raise ValueError(f"variables must be a dict, not {type(given).__name__}")
    twice, found = Grid(np.concatenate([grid.mask] * 2)).whole, {}
    for name, pair in given.items():
        if name == REST or not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"variables[{name!r}] must be a pair, (values, values in against), and have "
                f"another name than {REST!r}"
            )
        old, new = (given_values(name, each, model) for each in pair)
        if old.shape != new.shape or (old.dtype.kind == "U") != (new.dtype.kind == "U"):
            raise ValueError(
                f"the variable {name!r} is {old.dtype} of shape {old.shape}, and in against "
                f"{new.dtype} of shape {new.shape}"
            )
        if old.shape[:1] != grid.mask.shape[:1]:
            raise ValueError(
                f"the variable {name!r} has shape {old.shape}, for {len(grid.mask)} pairs"
            )
        is_masked = np.ma.is_masked(old) or np.ma.is_masked(new)
        both = (np.ma if is_masked else np).concatenate([old, new])
        found[name] = checked_variable(name, both, twice)
    require_few_categories(found)
    return Paired(found, lambda rows: dataclasses.replace(rows, index=rows.index + len(grid.mask)))


class Carrying:
    """The regression of some layers' changes on those of the variables, with totals in `sums`."""

    def __init__(self, paired: Paired, stretches: Stretches, sums: Sums) -> None:
        (self._variables, self._after), self._stretches, self._sums = paired, stretches, sums
        self._owners = np.repeat(list(self._variables), [v.width for v in self._variables.values()])
        self._fitted = functools.cache(self._fit)

    def steps(self, window: Window) -> np.ndarray:
        """Return Δv for the rows of a batch, which is 0 where either value is missing."""
        found, after = [], self._after(window)
        for variable in self._variables.values():
            known = variable.is_known(window) & variable.is_known(after)
            found.append((variable.columns(after) - variable.columns(window)) * known[..., None])
        return np.concatenate(found, -1)

    def design(self, window: Window, moved: np.ndarray) -> np.ndarray:
        """Return Δv in the columns of each row's stretch, for the rows that have `moved`."""
        return (self._stretches.at(window) * moved[..., None])[..., None] * self.steps(window)[
            :, :, None
        ]

    @staticmethod
    def add(sums: Sums, layer: Hashable, design: np.ndarray, changes: Tensor) -> None:
        """Add a batch of one layer's changes, (sequences, positions, width), to new `sums`."""
        design, rows = design.reshape(-1, *design.shape[2:]), changes.reshape(-1, changes.shape[-1])
        cross = product(beside(design.reshape(len(design), -1).T, rows), rows)
        gram = design.transpose(1, 2, 0) @ design.transpose(1, 0, 2)
        sums.merge(Sums({(layer, "gram"): gram, (layer, "cross"): cross}))

    def predicted(self, layer: Hashable, design: np.ndarray, like: Tensor) -> list[Tensor]:
        """Return W_v Δv for each variable."""
        fitted = beside(self._fitted(layer), like)
        flat, owners = design.reshape(*design.shape[:2], -1), np.tile(self._owners, design.shape[2])
        columns = (np.flatnonzero(owners == name) for name in self._variables)
        return [product(beside(flat[..., c], like), fitted[beside(c, like)]) for c in columns]

    def doubts(self, window: Window) -> tuple[list[tuple[str, ...]], list[str]]:
        """Return the groups of variables that change together in these pairs, and advice."""
        steps = self.steps(window)[window.real]
        gram, names = steps.T @ steps, list(self._variables)
        still = [name for name in names if not gram.diagonal()[self._owners == name].any()]

        def are_alike(first: str, others: Sequence[str]) -> bool:
            ours, theirs = (_whitener(gram, np.isin(self._owners, n)) for n in ([first], others))
            return bool(np.linalg.svdvals(ours.T @ gram @ theirs).max(initial=0) ** 2 > ALIKE)

        tied = [name for name in names if are_alike(name, [n for n in names if n != name])]
        groups: list[tuple[str, ...]] = [
            p for p in itertools.combinations(tied, 2) if are_alike(p[0], p[1:])
        ]
        if set(tied) - {name for pair in groups for name in pair}:
            groups.append(tuple(tied if tied[1:] else names))
        advice = [
            f"The variable {name!r} changes in no pair, so nothing carries it." for name in still
        ]
        advice += [
            f"The variables {', '.join(map(repr, group))} change together, so only the sum of "
            "their shares means anything. Bring pairs in which one changes alone."
            for group in groups
        ]
        return groups, advice

    def _fit(self, layer: Hashable) -> Tensor:
        gram, cross = self._sums.totals[layer, "gram"], self._sums.totals[layer, "cross"]
        # Each variable is whitened alone, so that two which change together share equally.
        solvers = []
        for each in gram:
            basis = np.hstack([_whitener(each, self._owners == name) for name in self._variables])
            solvers.append(
                basis @ np.linalg.pinv(basis.T @ each @ basis, _NULL, hermitian=True) @ basis.T
            )
        cross = cross.reshape(len(gram), len(self._owners), -1)
        return product(beside(np.array(solvers), cross), cross).reshape(-1, cross.shape[-1])


def have_moved(changes: Tensor, rows: Tensor) -> np.ndarray:
    """Return which rows differ by more than rounding. In a causal model, early ones do not."""
    xp = library_of(rows)
    return to_host(xp.sum(changes * changes, axis=-1) > _ROUNDING * xp.sum(rows * rows, axis=-1))


def _whitener(gram: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the map from all columns to white coordinates of the span of some."""
    places = np.flatnonzero(chosen & (gram.diagonal() > 0))
    scales = gram.diagonal()[places] ** -0.5
    values, vectors = np.linalg.eigh(gram[np.ix_(places, places)] * scales * scales[:, None])
    found = np.zeros((len(gram), np.count_nonzero(kept := values > _NULL)))
    found[places] = scales[:, None] * vectors[:, kept] / np.sqrt(values[kept])
    return found
