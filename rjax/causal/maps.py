"""Maps of layers by positions: where a change in the inputs, or in one variable, is on its way."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rjax.causal.carrying import Carrying, Paired, have_moved
from rjax.causal.changes import STEPS, Changes, along
from rjax.causal.estimates import BLOCKS, Estimate, Extreme, Largest, Sums, extremes_in, shares_of
from rjax.causal.stretches import Stretches
from rjax.causal.variables import Variable
from rjax.numerics.devices import Tensor, beside, library_of
from rjax.numerics.pytree import show
from rjax.sites import edits
from rjax.sites.inputs import Arguments, Inputs
from rjax.sites.model import Model, Run
from rjax.sites.positions import Window

BY_SWAPS = "swaps"
_CHECKED = 3  # layers of a map, spread evenly up to the last


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Map:
    """How much of the change in Y passes through each layer at each stretch of positions.

    Attributes:
        basis: "swaps", if each cell is a `used` of the trace. Otherwise it is g·Δ as a share of the
            change, and this says from the inputs to what.
        shares, low, high: (layers, positions), with the ends of the intervals.
        swapped: For the largest g·Δ of a few layers, the same share by a real swap; else NaN.
    """

    layers: list[str]
    positions: list[str]
    basis: str
    shares: np.ndarray
    low: np.ndarray
    high: np.ndarray
    swapped: np.ndarray
    largest: np.ndarray

    def __post_init__(self) -> None:
        for name in ("shares", "low", "high", "swapped", "largest"):  # `load` gives arrays of JAX
            object.__setattr__(self, name, np.asarray(getattr(self, name)))

    def __repr__(self) -> str:
        return show("Map", layers=self.layers, positions=self.positions, shares=self.shares)

    def share(self, layer: int, position: int) -> Estimate:
        return Estimate(*(each[layer, position] for each in (self.shares, self.low, self.high)))

    def examples(self, layer: int, position: int) -> list[Extreme]:
        return extremes_in(self.largest[layer, position])

    def table(self) -> list[dict[str, Any]]:
        """The cells as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `layer` and `position`, with its `share`, the `_low` and `_high` end of
            that, and `swapped`.
        """
        return [
            {"layer": self.layers[row], "position": self.positions[column]}
            | self.share(row, column).columns("share")
            | {"swapped": float(self.swapped[row, column])}
            for row, column in np.ndindex(self.shares.shape)
        ]


def map_of_swaps(used: Mapping[str, Estimate]) -> Map:
    """Arrange the figures of sites such as "h.5@subject"."""
    cells = {tuple(name.rsplit("@", 1)): each for name, each in used.items() if "@" in name}
    layers, positions = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    figures = [[cells.get((layer, at), Estimate()) for at in positions] for layer in layers]
    shares, low, high = np.array([[(e, e.low, e.high) for e in row] for row in figures]).transpose(
        2, 0, 1
    )
    nothing = np.zeros((len(layers), len(positions), 0, 3))
    return Map(layers, positions, BY_SWAPS, shares, low, high, shares * np.nan, nothing)


def by_gradients(
    changes: Changes,
    stretches: Stretches,
    paired: Paired,
    sides: tuple[np.ndarray, np.ndarray],
    basis: str,
    level: float,
) -> dict[str | None, Map]:
    """Return the map of whole states under None, and of what each variable carries of them.

    The regression is fitted to the first of the `sides`, and the second is mapped.
    """
    model, sums, (fitted, scored) = changes.model, changes.sums, sides
    layers, panels = [n for n in model.sites if n not in model.entries], [None, *paired.variables]
    carrying, blocks = Carrying(paired, stretches, sums), np.zeros(len(changes.units), int)
    blocks[scored] = np.unique(changes.units[scored], return_inverse=True)[1] % BLOCKS

    def design(run: Run, other: Run, layer: str) -> tuple[np.ndarray, Tensor]:
        change = other.rows(layer) - run.rows(layer)
        return carrying.design(run.window_of(layer), have_moved(change, run.rows(layer))), change

    def parts(run: Run, other: Run, layer: str) -> list[Tensor]:
        change = other.rows(layer) - run.rows(layer)
        return [
            change,
            *(carrying.predicted(layer, *design(run, other, layer)) if panels[1:] else ()),
        ]

    def regressed(index: np.ndarray) -> Sums:
        (run, other, _), found = changes.runs(index, layers), Sums()
        for layer in layers:
            carrying.add(found, layer, *design(run, other, layer))
        return found

    def estimates(index: np.ndarray) -> Sums:
        (run, other, direction), found = changes.runs(index, list(model.sites)), Sums()
        found.add("whole", along(direction, other.y, run.y), run.y_window.real, blocks[index])
        for layer, gradient in changes.gradients(run, other, direction, layers, STEPS).items():
            xp, window = library_of(gradient), run.window_of(layer)
            for panel, part in zip(panels, parts(run, other, layer), strict=True):
                cells = xp.sum(gradient * part, axis=-1, keepdims=True) * beside(
                    stretches.at(window), part
                )
                found.add((panel, layer), cells, window.real, blocks[index])
                found.merge(
                    Sums({(panel, layer, "largest"): Largest.of(cells, index, window.places)})
                )
        return found

    def swaps(index: np.ndarray) -> Sums:
        (run, other, direction), found = changes.runs(index, layers), Sums()
        for panel, layer, column in checked:
            window = run.window_of(layer)
            chosen, y = stretches.at(window)[..., column, None], run.y
            if chosen.any():
                part = parts(run, other, layer)[panels.index(panel)]
                edit, start = (
                    edits.add(part * beside(chosen, part)),
                    window.columns[chosen[..., 0] > 0].min(),
                )
                y = run.edited({layer: edit}, start=int(start)).finite_y(" after a swap")
            found.add(
                (panel, layer, column), along(direction, y, run.y), run.y_window.real, blocks[index]
            )
        return found

    if paired.variables:
        changes.add("Regressing on the variables", fitted, regressed)
    changes.add("Mapping by gradients", scored, estimates)
    if not (whole := sums.total("whole")):
        return {}
    cells = {
        panel: shares_of(
            np.stack([sums.by_block((panel, n)) for n in layers], 1),
            sums.by_block("whole")[:, None, None],
            level,
        )
        for panel in panels
    }
    rows = np.unique((np.arange(1, _CHECKED + 1) * len(layers) - 1) // _CHECKED)
    checked = [(p, layers[r], int(np.abs(cells[p][0][r]).argmax())) for p in panels for r in rows]
    changes.add("Checking the map by swaps", scored, swaps)

    def map_of(panel: str | None) -> Map:
        shares, margins = cells[panel]
        swapped = shares * np.nan
        for key in (key for key in checked if key[0] == panel):
            swapped[layers.index(key[1]), key[2]] = sums.total(key) / whole
        largest = np.array(
            [
                Largest(*sums.totals[panel, n, "largest"]).on_host(len(scored) / whole)
                for n in layers
            ]
        )
        return Map(
            layers,
            stretches.names,
            basis,
            shares,
            shares - margins,
            shares + margins,
            swapped,
            largest,
        )

    return {panel: map_of(panel) for panel in panels}


def at_all_tokens(model: Model) -> Model | None:
    """Return the model with its layers at all positions, where those are its tokens'."""
    if (tokens := model.inputs.tokens) is None or tokens.shape[1] < 2:
        return None
    sites = {
        site.layer: site._replace(positions=grid.whole)
        for site in model.sites.values()
        if not (grid := site.positions.grid).is_decoder
        and grid.mask.shape[1:] in ((tokens.shape[1],), (tokens.shape[1] + 1,))
    }
    first = next(iter(sites.values()), None)
    shared = {
        name: site for name, site in sites.items() if first and site.positions is first.positions
    }
    return dataclasses.replace(model, sites=shared) if shared else None


def unrelated(
    model: Model, variables: Mapping[str, Variable], sides: tuple[np.ndarray, np.ndarray]
) -> tuple[Inputs, np.ndarray, Paired]:
    """Pair sequences of like length on each side, and stretch each one's tokens onto the other.

    Returns:
        Those counterfactuals, a number for each pair, and the variables in both.
    """
    inputs, positions = model.inputs, next(iter(model.sites.values())).positions
    partners = everyone = np.arange(len(inputs))
    partners = partners.copy()
    for side in sides:
        order = side[np.argsort(positions.counts[side], stable=True)][len(side) % 2 :]
        partners[order] = order.reshape(-1, 2)[:, ::-1].ravel()
    window, tokens = positions.window(everyone, trimmed=False), inputs.arguments.first
    extra = positions.grid.size - tokens.shape[1]  # a start token of the model's own
    sources, real = window.sources(partners), window.real & (window.places >= extra)
    matched = np.zeros(positions.grid.mask.shape, int)
    matched[window.real.nonzero()[0], window.places[window.real]] = window.places.ravel()[sources][
        window.real
    ]
    rows, places, others = real.nonzero()[0], window.places[real], tokens.copy()
    others[rows, places - extra] = tokens[partners[rows], (matched[rows, places] - extra).clip(0)]

    def replaced(array: np.ndarray) -> np.ndarray:
        return others if array is tokens else array

    def after(batch: Window) -> Window:
        places = np.take_along_axis(matched[batch.index], batch.places, 1)
        return dataclasses.replace(batch, index=partners[batch.index], places=places)

    args, kwargs = inputs.arguments
    arguments = Arguments(tuple(map(replaced, args)), {n: replaced(a) for n, a in kwargs.items()})
    return inputs.but(arguments=arguments), np.minimum(everyone, partners), Paired(variables, after)
