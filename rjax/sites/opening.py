"""From what a user names, to a `Model`: its sites, its Y, and the size of its batches."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.inputs.arguments import require_count
from rjax.numerics import devices
from rjax.sites.adapter import Layout, ModuleAdapter, Survey
from rjax.sites.axes import EXAMPLES, Axes, Shape
from rjax.sites.inputs import Batch, Inputs, first_of
from rjax.sites.model import Model, Site
from rjax.sites.names import OUTPUT, address_of, matching, require_offered
from rjax.sites.outputs import OfRows, Output, Readout, output_axes
from rjax.sites.positions import At, Grid, Positions, SeveralAt, is_word

# Positions in a batch. A CPU is no quicker beyond what fills its products, or this many bytes.
_MOST_ON_DEVICE, _MOST_ON_CPU, _ENOUGH_ON_CPU, _CPU_BYTES = 65536, 4096, 512, 2**28
_STATE_COPIES, _OUTPUT_COPIES = 4, 5


class Choice(NamedTuple):
    """What is asked of a model, as for `trace`.

    Attributes:
        logits: Whether Y is logits. None leaves that to the model.
        heads: Whether every attention head is a site too.
        entries: Whether to find the layers that embed the tokens.
    """

    layers: str | Sequence[str] | None = None
    y: str | Callable[..., Any] | OfRows | None = None
    at: SeveralAt = "all"
    y_at: At | None = None
    logits: bool | None = None
    batch_size: int | None = None
    heads: bool = False
    entries: bool = False


def opened(adapter: ModuleAdapter, given: Inputs, choice: Choice) -> Model:
    """Learn from a small example which layers a model has, their axes, and those of its output."""
    inputs = adapter.prepared(given)
    survey = adapter.survey(inputs.example().arguments)
    asked, readout = _layers(survey, choice.layers), _readout(survey, choice.y)
    heads = [head for head in _calls(survey, survey.heads) if choice.heads and head not in asked]
    # A user's y may need whole sequences, so on the short example a layer stands in for it.
    layers, probed = [*asked, *heads], readout if readout.function is None else Readout(asked[0])
    entries = _calls(survey, survey.entries) if choice.entries and inputs.tokens is not None else []
    layout = adapter.layout(inputs.example(), [*dict.fromkeys(layers + entries)], probed)
    if inputs.any_length and not _scales(layout, layers, inputs.example()):
        inputs = inputs.but(any_length=False)
        layout = adapter.layout(inputs.example(), [*dict.fromkeys(layers + entries)], probed)

    grids = _Grids(adapter, inputs, inputs.example())
    sites = {}
    for layer in asked:
        sites |= _sites(layer, layout, grids, choice)
    for head in heads:
        with contextlib.suppress(ValueError):  # it was not asked for by name, and has no such rows
            sites |= _sites(head, layout, grids, choice)
    entry_sites = {}
    for entry in entries:
        if isinstance(found := layout.layers[entry], Axes):
            with contextlib.suppress(ValueError):  # its positions are not the tokens'
                axes, grid = grids.of(entry, found)
                entry_sites[f"{entry}@entry"] = Site(entry, axes, grid.whole)
    y = _y(adapter, layout.output, readout, sites, grids, choice)

    lengths = np.full(len(inputs), grids.longest)
    if inputs.any_length and readout.function is None:
        lengths = inputs.extents + (inputs.decoder_mask.shape[1] if inputs.has_decoder else 0)
    added = [name for name, site in sites.items() if site.layer in heads]
    model = Model(
        adapter, inputs, sites, *y, lengths, batch_positions=0, heads=added, entries=entry_sites
    )
    if choice.batch_size is None:
        each = inputs.example().arguments.first.shape[1] if inputs.any_length else lengths.max()
        model.batch_positions = _batch_positions(model, survey.saved_bytes / EXAMPLES / each)
    else:
        model.batch_positions = require_count("batch_size", choice.batch_size) * lengths.max()
    return model


def _sites(layer: str, layout: Layout, grids: "_Grids", choice: Choice) -> dict[str, Site]:
    """Return a layer's site at each of the chosen positions."""
    if isinstance(found := layout.layers[layer], ValueError):
        raise found
    axes, grid = grids.of(layer, found)
    if grid.is_decoder and not choice.layers and not grids.takes(grid, choice.at):
        return {}  # the positions are the encoder's
    chosen = grids.chosen(grid, choice.at)
    return {layer + ending: Site(layer, axes, positions) for ending, positions in chosen.items()}


def _y(
    adapter: ModuleAdapter,
    output: Output,
    readout: Readout,
    sites: Mapping[str, Site],
    grids: "_Grids",
    choice: Choice,
) -> tuple[Readout, Positions, Positions, int, bool]:
    """Return how Y is read, at which positions, its rows, its width, and whether it is logits."""
    shapes = {site.axes.positions for site in sites.values()}
    if readout.function is not None:
        grids.example = first_of(grids.inputs.batch(grids.inputs.examples()), EXAMPLES - 1)
        output = adapter.layout(grids.example, (), readout).output
        shapes = {site.positions.grid.mask.shape[1:] for site in sites.values()}
    shapes |= {grids.example_length} - {()}
    of_rows, logits = readout.of_rows, choice.logits
    logits = output.is_softmax and of_rows is None if logits is None else logits
    axes = output.axes or output_axes(output, len(grids.example.rows), shapes, logits=logits)
    axes, grid = grids.of("the decoder's output", axes)
    usual = "all" if output.spans_positions else default_y_at(choice.at)
    read = grid.at(usual if choice.y_at is None else choice.y_at, "y_at")
    rows = grids.single.whole if of_rows and of_rows.pools else read
    width = (of_rows and of_rows.width) or axes.width
    return dataclasses.replace(readout, axes=axes), read, rows, width, logits


def _layers(survey: Survey, given: str | Sequence[str] | None) -> list[str]:
    patterns = [given] if isinstance(given, str) else given
    if not (layers := _matching(patterns, survey) if patterns else _calls(survey, survey.blocks)):
        raise ValueError(
            f"the model has no numbered blocks; name layers among {', '.join(survey.calls)}"
        )
    return layers


def _calls(survey: Survey, names: Sequence[str]) -> list[str]:
    """Return layers by name, with one for each call of those that run several times."""
    counts = survey.calls
    return [n + f"[{call}]" * (counts[n] > 1) for n in names for call in range(counts[n])]


def _matching(patterns: Sequence[str], survey: Survey) -> list[str]:
    require_offered(patterns, list(survey.calls), survey.refused)
    found = matching(patterns, list(survey.calls))
    for key in found:
        if (calls := survey.calls.get(key, 1)) > 1:
            raise ValueError(f"{key!r} is called {calls} times; pick one call, as '{key}[0]'")
    return found


def _readout(survey: Survey, y: object) -> Readout:
    if isinstance(y, OfRows):
        return Readout(of_rows=y)
    if y is None or callable(y):
        return Readout(function=y)
    if not isinstance(y, str):
        raise ValueError(f"y must be a layer's name or a function of the output, not {y!r}")
    first, *others = [y] if address_of(y).name is None else _matching([y], survey)
    if others:
        raise ValueError(f"y must be one layer, but {y!r} matches {first} and {others[0]}")
    return Readout(first or OUTPUT)


def default_y_at(at: SeveralAt) -> At:
    """Positions inside a text are read at its end."""
    return "all" if is_word(at, "all") else "first" if is_word(at, "first") else "last"


def _scales(layout: Layout, layers: Sequence[str], example: Batch) -> bool:
    """Return whether every layer has one row for each token, at whatever length."""
    arrays = (example.arguments.kwargs.get(n) for n in ("input_ids", "decoder_input_ids"))
    lengths = {array.shape[1] for array in arrays if array is not None}
    for axes in (
        a for a in (*map(layout.layers.get, layers), layout.output.axes) if isinstance(a, Axes)
    ):
        for length in lengths:
            axes = axes.along(length)
        if (
            len(axes.positions) > 1
            or {*axes.positions} - lengths
            or {*axes.features} & lengths - {1}
        ):
            return False
    return True


class _Grids:
    """Finds the grid of each layer's positions, from their sizes in an `example`."""

    def __init__(self, adapter: ModuleAdapter, inputs: Inputs, example: Batch) -> None:
        self._adapter, self.inputs, self.example = adapter, inputs, example
        mask = inputs.mask
        mask = np.ones(len(inputs), bool) if mask is None else mask
        self._live = np.count_nonzero(mask.reshape(len(mask), -1), 1) > 0
        self.single = Grid(self._live)
        self._known: dict[tuple[bool, Shape], Grid] = {(False, ()): self.single}
        self._chosen: dict[Grid, dict[str, Positions]] = {}

    @property
    def longest(self) -> int:
        """The most positions that the input, or any layer so far, has."""
        return max(math.prod(self.input_length), *(grid.size for grid in self._known.values()))

    @property
    def input_length(self) -> Shape:
        return () if (tokens := self.inputs.tokens) is None else tokens.shape[1:]

    @property
    def example_length(self) -> Shape:
        return self.example.arguments.first.shape[1:] if self.input_length else ()

    def of(self, layer: str, axes: Axes) -> tuple[Axes, Grid]:
        """Return a layer's grid, and its axes with those beside the tokens' taken for features."""
        inputs, tokens = self.inputs, self.example_length
        if inputs.has_decoder:
            decoded = self.example.arguments.kwargs["decoder_input_ids"].shape[1:]
            if axes.along(*decoded).positions == decoded and (
                decoded != tokens or "decoder" in layer
            ):
                mask = inputs.decoder_mask & self._live[:, None]
                return axes.along(*decoded), self._known.setdefault(
                    (True, ()), Grid(mask, is_decoder=True)
                )
        axes = axes.along(*tokens) if tokens else axes
        shape = self.input_length if tokens and axes.positions == tokens else axes.positions
        if (False, shape) not in self._known:
            columns = inputs.columns if shape == self.input_length else None
            self._known[False, shape] = Grid(self._mask_for(layer, shape), columns)
        return axes, self._known[False, shape]

    def takes(self, grid: Grid, at: SeveralAt) -> bool:
        try:
            return bool(self.chosen(grid, at))
        except ValueError:
            return False

    def chosen(self, grid: Grid, at: SeveralAt) -> dict[str, Positions]:
        """Return the positions that `at` stands for, by the ending that each adds to a name."""
        if grid not in self._chosen:
            several = grid.each() if is_word(at, "each") else at
            if not isinstance(several, Mapping):
                self._chosen[grid] = {"": grid.at(several)}  # pyright: ignore[reportArgumentType]
            elif not several:
                raise ValueError("at must name one or more positions, and is an empty dict")
            else:
                named = {f"@{name}": grid.at(each) for name, each in several.items()}
                self._chosen[grid] = named if grid.size > 1 else {"": grid.whole}
        return self._chosen[grid]

    def _mask_for(self, layer: str, shape: Shape) -> np.ndarray:
        mask, whole = self.inputs.mask, (len(self._live), *shape)
        if mask is not None and mask.shape == whole:
            return mask
        if mask is None or math.prod(shape) == 1 or mask[self._live].all():
            return np.broadcast_to(self._live.reshape(-1, *[1] * len(shape)), whole)
        if mask.ndim == 2 and shape == (mask.shape[1] + 1,):  # a start token of the model's own
            return np.hstack([self._live[:, None], mask])
        frames = self._adapter.downsampled(mask.reshape(len(mask), -1).sum(1))
        if frames is None or len(shape) != 1:
            raise ValueError(
                f"mask must have shape {whole}, as the positions of {layer!r} do, not {mask.shape}"
            )
        return np.arange(shape[0]) < frames[:, None]


def _batch_positions(model: Model, saved_bytes: float) -> int:
    """Return as many positions as half of the fullest device's free memory holds."""
    longest, layers = model.lengths.max(), {s.layer: s.width for s in model.sites.values()}
    y_share = model.y_read.real.shape[1] / longest if model.readout.function is None else 1
    assert model.readout.axes is not None
    numbers = _STATE_COPIES * sum(layers.values())
    numbers += _OUTPUT_COPIES * y_share * model.readout.axes.width
    each = saved_bytes + 4 * numbers
    places = {str(p.device): p for p in map(model.adapter.place_of, layers)}.values()
    totals = 8 * sum(site.width**2 for site in model.sites.values()) / len(places)
    fitting = (min(map(devices.free_bytes_beside, places)) - totals) / 2 / (each / len(places))
    if all(map(devices.is_on_cpu, places)):
        return max(1, int(min(fitting, _MOST_ON_CPU, max(_ENOUGH_ON_CPU, _CPU_BYTES / each))))
    return max(1, int(min(fitting, _MOST_ON_DEVICE)))
