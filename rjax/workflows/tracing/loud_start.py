"""Language models keep huge activations in their first token, which would take over any fit."""

import dataclasses

import numpy as np

from rjax.numerics.devices import to_host
from rjax.sites.model import Model, Part

_LOUD = 4  # times the usual distance from the other rows' median
_COMPARED = 8  # positions of each example


def loud_sites(model: Model) -> frozenset[str]:
    """Return the sites to fit without first tokens: if any is loud there, all that have others.

    A classifier that reads the first token keeps it.
    """
    if model.y_read.grid.size == 1 and not model.adapter.is_causal:
        return frozenset()
    mixed = {}
    for name, site in model.sites.items():
        positions, grid = site.positions, site.positions.grid
        is_start = positions.real & (positions.places == grid.whole.places[:, :1])
        if grid.mask.ndim == 2 and 0 < is_start.sum() <= positions.real.sum() / 2:
            mixed[name] = site._replace(positions=grid.whole)
    if not mixed:
        return frozenset()
    whole = dataclasses.replace(model, sites=mixed)

    def starts(part: Part) -> list[tuple[np.ndarray, np.ndarray]]:
        run, first = whole.run(part.sequences), (slice(None), slice(_COMPARED))
        return [(to_host(run.rows(name)[first]), run.window_of(name).real[first]) for name in mixed]

    batches = whole.in_batches(model.inputs.examples(_COMPARED)[:2], starts)
    is_loud = all(any(_is_loud(*site) for site in sites) for _, sites in batches)
    return frozenset(mixed if is_loud else ())


def _is_loud(rows: np.ndarray, real: np.ndarray) -> bool:
    others = rows[:, 1:][real[:, 1:]]
    if len(others) < _LOUD:
        return False
    middle = np.median(others, 0)
    usual = max(np.median(np.linalg.norm(each, axis=1)) for each in (others - middle, others))
    return bool(np.linalg.norm(rows[:, 0] - middle, axis=1).min() > _LOUD * usual)
