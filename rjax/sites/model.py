"""A model with its inputs and its sites: run it, read its rows, edit them, and differentiate.

    run = model.run(sequences, gradients=True)
    gradients = run.vjp(cotangent)
    moved = run.edited({site: swap(donor)}).y

Rows are (sequences, positions, width), in the model's own library and on its device.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rjax.numerics import devices
from rjax.numerics.devices import Tensor, as_floats, kept_where, library_of, to_host
from rjax.sites.adapter import Adapter, Edit, Pass
from rjax.sites.answers import continuations, summed
from rjax.sites.axes import Axes
from rjax.sites.inputs import Batch, Between, Inputs
from rjax.sites.names import OUTPUT
from rjax.sites.outputs import Readout
from rjax.sites.positions import Positions, Window

T = TypeVar("T")


class Site(NamedTuple):
    """A layer, or a part of one such as a head, at some positions."""

    layer: str
    axes: Axes
    positions: Positions

    @property
    def width(self) -> int:
        return self.axes.width


class Part(NamedTuple):
    """Batch `number` of `batches`: the places `start` to `stop` in an order, and what to run."""

    start: int
    stop: int
    sequences: np.ndarray
    number: int
    batches: int


@dataclasses.dataclass(eq=False)
class Model:
    """A network, the inputs that it is run on, and the sites that are asked about.

    Attributes:
        y_read: The positions at which the output is read.
        y_rows: The rows of Y: the same, unless they are pooled.
        logits: Whether Y is logits, by the user's word or the model's.
        lengths: The positions that each sequence takes up in a batch.
        batch_positions: The most in a batch. It falls when the device runs out of memory.
        guessed_padding: How many rows were taken for padding, with no mask to say so.
        heads: The sites that are attention heads, and were added to those that were asked for.
        entries: If they were asked for, the first layers, in which tokens may become vectors.
    """

    adapter: Adapter
    inputs: Inputs
    sites: dict[str, Site]
    readout: Readout
    y_read: Positions
    y_rows: Positions
    y_width: int
    logits: bool
    lengths: np.ndarray
    batch_positions: int
    guessed_padding: int = 0
    heads: Sequence[str] = ()
    entries: Mapping[str, Site] = dataclasses.field(default_factory=dict)

    @property
    def trims(self) -> bool:
        """Whether a batch is cut to its longest sequence. A user's y sees all its columns."""
        return self.inputs.any_length and self.readout.function is None

    @property
    def live(self) -> np.ndarray:
        """Which sequences have rows, in Y and at every site."""
        shared = {self.y_read, *(site.positions for site in self.sites.values())}
        return np.all([positions.counts > 0 for positions in shared], 0)

    def run(
        self,
        index: np.ndarray,
        read: Sequence[str] | None = None,
        *,
        gradients: bool = False,
        inputs: Inputs | Between | None = None,
        rows: np.ndarray | None = None,
    ) -> "Run":
        """Run some sequences, reading these sites or all.

        Other `inputs` must line up with the model's own. `rows` are the numbers that y gets.
        """
        source = inputs if isinstance(inputs, Inputs) else self.inputs
        batch = self.batch(index, inputs)._replace(rows=index if rows is None else rows)
        names = list(self.sites if read is None else read)
        layers = list(dict.fromkeys(self.sites[name].layer for name in names))
        capacity = int(np.clip(self.batch_positions // self.lengths.max(), 2, len(self.inputs)))
        passes = [
            self.adapter.run(each, layers, readout, gradients, capacity)
            for each, readout in continuations(batch, self.readout)
        ]
        window = functools.cache(lambda at: self._window(at, index, source))
        return Run(self, index, names, summed(passes), window)

    def batch(self, index: np.ndarray, inputs: Inputs | Between | None = None) -> Batch:
        """Cut out some sequences of the inputs or of others, with where their Y is read."""
        source = inputs if isinstance(inputs, Inputs) else self.inputs
        length = int(source.extents[index].max()) if self.trims else None
        window, of_rows = self._window(self.y_read, index, source), self.readout.of_rows
        if self.readout.function is not None:
            window = dataclasses.replace(window, columns=window.places)
        elif source.matches is not None and of_rows and of_rows.pools and not of_rows.answers:
            real = np.arange(length or 0) < source.extents[index, None]  # all its own tokens
            window = dataclasses.replace(window, columns=real.cumsum(1) - 1, real=real)
        grid = self.y_read.grid
        computed = grid.size if length is None or grid.is_decoder or grid.size == 1 else length
        is_whole = window.is_leading and window.real.shape[1] == computed
        batch = (inputs or self.inputs).batch(index, length)
        return batch._replace(
            columns=None if self.inputs.columns is None else self.inputs.columns[index],
            y_columns=None if is_whole else window.columns,
            y_real=window.real,
        )

    def in_batches(
        self,
        order: np.ndarray,
        step: Callable[[Part], T],
        *,
        start: int = 0,
        donors: np.ndarray | None = None,
    ) -> Iterator[tuple[Part, T]]:
        """Call `step` on the sequences in turn. A batch that runs out of memory is tried smaller.

        Each sequence's batch also holds its entry of `donors`.
        """
        while start < len(order):
            parts = list(self._parts(order, donors, start))
            done = sum(1 for _ in self._parts(order[:start], donors, 0))
            for number, (stop, sequences) in enumerate(parts, done + 1):
                part = Part(start, stop, sequences, number, done + len(parts))
                try:
                    found = step(part)
                except (RuntimeError, MemoryError) as error:
                    if not devices.is_out_of_memory(error):
                        raise
                    self._shrink(part, error)
                    break
                yield part, found
                del found  # so that it is freed before the next batch runs
                start = stop

    def carries_all(self, name: str, others: Inputs | None = None) -> bool:
        """Return whether swapping a site is known to be the same as swapping the whole input."""
        is_stretched = others is not None and others.matches is not None
        if is_stretched or (self.readout.of_rows is not None and self.readout.of_rows.answers):
            return False
        site = self.sites[name]
        is_whole = self.inputs.any_length and site.positions.real.sum() == self.inputs.extents.sum()
        is_output = self.readout.source == OUTPUT
        return bool(is_whole) and is_output and self.adapter.carries_all(site.layer)

    def finite(self, y: Tensor, real: np.ndarray, when: str = "") -> Tensor:
        """Return Y, having checked its `real` rows. Masked logits may be −∞."""
        xp = library_of(y)
        ends = (xp.max if self.logits else xp.sum)(y, axis=-1)
        if not to_host(xp.all(xp.isfinite(kept_where(real, ends)))):
            raise ValueError(
                f"the output has NaN or infinity{when}; check downstream, or the model"
            )
        return y

    def only(self, names: Iterable[str]) -> "Model":
        return dataclasses.replace(self, sites={name: self.sites[name] for name in names})

    def longest_first(self, index: np.ndarray) -> np.ndarray:
        """Order sequences so that batches hold little padding."""
        return index[np.argsort(-self.lengths[index], stable=True)]

    def _window(self, positions: Positions, index: np.ndarray, inputs: Inputs) -> Window:
        window, grid = positions.window(index, trimmed=self.trims), positions.grid
        if inputs.matches is None or grid.is_decoder or grid.size == 1:
            return window
        columns = np.take_along_axis(inputs.matches[index], window.columns, 1)
        return dataclasses.replace(window, columns=columns)

    def _parts(
        self, order: np.ndarray, donors: np.ndarray | None, start: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        while start < len(order):
            most = self.batch_positions // int(self.lengths[order[start]])
            stop = min(len(order), start + max(1, most))
            while True:
                sequences = order[start:stop]
                if donors is not None:
                    sequences = np.append(sequences, np.setdiff1d(donors[start:stop], sequences))
                room = self.batch_positions // int(self.lengths[sequences].max())
                if len(sequences) <= max(room, 1 if donors is None else 2) or stop == start + 1:
                    break
                stop = max(start + 1, stop - max(1, (len(sequences) - room) // 2))
            yield stop, sequences
            start = stop

    def _shrink(self, part: Part, error: Exception) -> None:
        longest = int(self.lengths[part.sequences].max())
        if part.stop == part.start + 1 or self.batch_positions <= longest:
            raise MemoryError(
                f"the device has too little memory for a batch of {len(part.sequences)}, with "
                f"{longest:,} positions each; take shorter ones, fewer layers or half precision"
            ) from error
        self.batch_positions = len(part.sequences) * longest // 2


@dataclasses.dataclass(eq=False)
class Run:
    """One pass over some sequences, in which the sites `names` were read."""

    model: Model
    index: np.ndarray
    names: Sequence[str]
    _passed: Pass
    window: Callable[[Positions], Window]
    _rows: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def y(self) -> Tensor:
        """(sequences, rows, width). Where `y_window` is not real, it may hold anything."""
        return self._passed.y

    @property
    def y_window(self) -> Window:
        return self.window(self.model.y_rows)

    def window_of(self, name: str) -> Window:
        return self.window(self.model.sites[name].positions)

    def rows(self, name: str) -> Tensor:
        """Return a site's rows, which are 0 in padding."""
        if name not in self._rows:
            rows = self._as_rows(name, self._passed.values[self.model.sites[name].layer])
            self._rows[name] = self._finite(f"the layer {name!r}", rows)
        return self._rows[name]

    def vjp(self, cotangent: Tensor) -> dict[str, Tensor]:
        """Return the gradient of ⟨cotangent, y⟩ in each site's rows."""
        by_layer, sites = self._passed.vjp(cotangent), self.model.sites
        return {
            name: self._finite(
                f"the gradient of y in the layer {name!r}",
                self._as_rows(name, by_layer[sites[name].layer]),
            )
            for name in self.names
        }

    def edited(
        self, edits: Mapping[str, Edit], *, gradients: Sequence[str] = (), start: int = 0
    ) -> "Run":
        """Run again with edits to sites that were read. `vjp` then gives the `gradients`.

        The edits leave any columns before `start` as they are.
        """
        by_layer: dict[str, list[str]] = {}
        for name in edits:
            by_layer.setdefault(self.model.sites[name].layer, []).append(name)

        def edit(names: list[str], value: Tensor) -> Tensor:
            axes = self.model.sites[names[0]].axes
            rows = axes.rows(value, len(self.index))
            for name in names:
                new = edits[name](as_floats(self.window_of(name).picked(rows)))
                rows = self.window_of(name).put(new, rows)
            return axes.restored(rows, value)

        start = max(start, min(int(w.columns[w.real].min()) for w in map(self.window_of, edits)))
        whole = {layer: functools.partial(edit, names) for layer, names in by_layer.items()}
        layers = list(dict.fromkeys(self.model.sites[name].layer for name in gradients))
        passed = self._passed.edited(whole, layers, start)
        return Run(self.model, self.index, gradients, passed, self.window)

    def finite_y(self, when: str = "") -> Tensor:
        return self.model.finite(self.y, self.y_window.real, when)

    def _as_rows(self, name: str, value: Tensor) -> Tensor:
        window = self.window_of(name)
        rows = self.model.sites[name].axes.rows(value, len(self.index))
        return kept_where(window.real, as_floats(window.picked(rows)))

    def _finite(self, subject: str, rows: Tensor) -> Tensor:
        xp = library_of(rows)
        if not to_host(xp.all(finite := xp.isfinite(xp.sum(rows, axis=(1, 2))))):
            sequence = self.index[to_host(finite).argmin()]
            raise ValueError(f"{subject} has NaN or infinity in sequence {sequence}")
        return rows
