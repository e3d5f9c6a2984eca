"""The maps of a trace: from its own swaps, or from the best pairs of inputs that it has."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rjax.causal import maps
from rjax.causal.carrying import Paired, paired_variables
from rjax.causal.changes import Changes
from rjax.causal.experiment import Experiment
from rjax.causal.maps import Map
from rjax.causal.stretches import Stretches, changed_tokens
from rjax.causal.traces import LayerTrace
from rjax.causal.variables import variables_by_site
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model

_FITTED_TIMES = 4  # as many positions as are mapped


class Counterfactuals(NamedTuple):
    """Those that a trace was given.

    Attributes:
        values: For some variables, their values in the inputs and in `against`.
        by_variable: Inputs in which only that one differs.
    """

    against: Inputs | None
    values: Mapping[str, tuple[Any, Any]]
    by_variable: Mapping[str, Inputs]


def of_swaps(layers: Mapping[str, LayerTrace]) -> dict[str | None, Map]:
    """Return maps if the layers were swapped at several positions."""
    if len({name.rpartition("@")[2] for name in layers if "@" in name}) < 2:
        return {}
    found: dict[str | None, Map] = {
        None: maps.map_of_swaps({n: each.used for n, each in layers.items()})
    }
    for variable in next(iter(layers.values())).effects.used:
        found[variable] = maps.map_of_swaps(
            {n: each.effects.used[variable] for n, each in layers.items()}
        )
    return found


def of_gradients(
    experiment: Experiment,
    variables: Mapping[str, Any],
    given: Counterfactuals,
    scored: np.ndarray,
    changes_for: Callable[[str, Model, Inputs, np.ndarray], Changes],
    level: float,
) -> dict[str | None, Map]:
    """Map a variable by its own counterfactuals, or else by `against` or unrelated inputs."""
    if (model := maps.at_all_tokens(experiment.model)) is None:
        return {}
    grid, fitted = next(iter(model.sites.values())).positions.grid, experiment.fitted
    room = _FITTED_TIMES * model.lengths[scored].sum()
    sides = fitted[: np.searchsorted(np.cumsum(model.lengths[fitted]), room) + 2], scored

    def mapped(
        basis: str, against: Inputs, paired: Paired, groups: np.ndarray = experiment.units
    ) -> dict:
        stretches = Stretches.of(grid, changed_tokens(grid, model.inputs, against))
        changes = changes_for(f"map {basis}", model, against, groups)
        return maps.by_gradients(changes, stretches, paired, sides, basis, level)

    found, carried = {}, {n: v for n, v in given.values.items() if n not in given.by_variable}
    left = {n: v for n, v in variables.items() if n not in carried and n not in given.by_variable}
    if left or (given.against is None and not given.by_variable):
        named = next(iter(variables_by_site(left, model).values()))
        against, pairs, paired = maps.unrelated(model, named, sides)
        found |= mapped("unrelated inputs", against, paired, pairs)
    if given.against is not None:
        found |= mapped(
            "the counterfactuals", given.against, paired_variables(carried, model, grid)
        )
    for name, against in given.by_variable.items():
        only = mapped(f"counterfactuals for {name}", against, paired_variables({}, model, grid))
        found |= {name: only[None]} if only else {}
    return {name: found[name] for name in (None, *variables) if name in found}
