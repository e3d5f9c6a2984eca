"""What a swap needs of a network, and that for one given as arrays and functions."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rjax.inputs.arguments import parameters_of, require_concrete
from rjax.inputs.downstream import as_states, called, checked_downstream, linearized, output_axes
from rjax.inputs.rows import checked_rows
from rjax.inputs.views import NUMBERS

_SORTED_TOGETHER = 64


class Run(Protocol):
    """A network on some sequences. Rows are flat, with padding in its place.

    Attributes:
        positions: How many of each sequence were run. Any later ones are padding.
        states: By layer, (sequences × positions, width).
    """

    positions: int
    states: dict[str, np.ndarray]

    @property
    def y(self) -> np.ndarray:
        """(sequences × positions, columns), or (sequences, columns)."""
        ...

    @property
    def y_shape(self) -> tuple[int, ...]: ...

    def changed(self, layer: str, change: np.ndarray) -> np.ndarray:
        """Y, with this added to a layer."""
        ...

    def y_for(self, partners: np.ndarray) -> np.ndarray | None:
        """Y from each sequence's partner, if each reads its Y in a way of its own."""
        ...

    def linearized(self, layer: str, change: np.ndarray) -> tuple[np.ndarray, Callable[..., Any]]:
        """That Y, and the function from its cotangent to that of the change."""
        ...


class Network(NamedTuple):
    """Flat rows count as sequences of one position.

    Attributes:
        run: Takes the numbers of some sequences.
        real: In the shape of the rows of H, False for padding.
        summary: A row for each sequence, by which repeats and alike neighbours show.
        lengths, batch: In a run, the sequences times their greatest length stay under `batch`.
    """

    run: Callable[[np.ndarray], Any]
    layers: tuple[str, ...]
    real: np.ndarray
    summary: np.ndarray
    lengths: np.ndarray
    batch: int

    def parts(self, index: np.ndarray) -> list[np.ndarray]:
        """Batches of these sequences. Among a few at a time, like lengths go together."""
        lengths, budget, found = self.lengths, self.batch, []
        window = max(_SORTED_TOGETHER, 4 * budget // int(lengths.mean()))
        for start in range(0, len(index), window):
            rest = index[start : start + window]
            rest = rest[np.argsort(-lengths[rest], stable=True)]
            while len(rest):
                part, rest = np.split(rest, [max(1, budget // lengths[rest[0]])])
                found.append(part)
        return found

    def counted(self, index: np.ndarray, run: Run) -> np.ndarray:
        """Which rows of a run's Y are real."""
        real = self.real[index].reshape(len(index), -1)[:, : run.positions]
        return np.ones(len(index), bool) if run.y_shape[0] == len(index) else real.ravel()


def from_arrays(h: Any, downstream: Any, mask: Any, *, logits: bool) -> Network:
    """`h` and `downstream` are one layer, named "h", or dicts with the same keys."""
    if isinstance(h, Mapping) != isinstance(downstream, Mapping) or (
        isinstance(h, Mapping) and (not h or h.keys() != downstream.keys())
    ):
        raise ValueError("for several layers, h and downstream must be dicts with the same keys")
    require_concrete("a swap", (h, mask))
    given = h if isinstance(h, Mapping) else {"h": h}
    functions = downstream if isinstance(h, Mapping) else {"h": downstream}
    names = {layer: f"h[{layer!r}]" if isinstance(h, Mapping) else "h" for layer in given}
    views = {names[layer]: view for layer, view in given.items()}
    layout = checked_rows(views, dict.fromkeys(views, NUMBERS), mask=mask, to_fit=False).layout
    assert layout is not None
    real = np.ones(layout.size, bool) if layout.mask is None else np.asarray(layout.mask)
    real = real.reshape(layout.shape)
    layers = {name: _Layer(given[name], functions[name], real, logits) for name in given}
    first = next(iter(layers.values())).flat(np.arange(len(real)))
    summary = first.reshape(len(real), -1, first.shape[1]).sum(1)
    sizes = np.ones(len(real), int), len(real)
    return Network(lambda index: _Run(layers, index), tuple(given), real, summary, *sizes)


class _Layer:
    def __init__(self, h: Any, downstream: Any, real: np.ndarray, logits: bool) -> None:
        self.whole, self.real, self.logits = np.asarray(as_states(h)), real, logits
        self.downstream, self.given = checked_downstream(downstream), h
        self.each_y: tuple[int, int] | None = None  # the rows and columns for one sequence
        self.takes_rows = "rows" in parameters_of(downstream)

    def flat(self, index: np.ndarray) -> np.ndarray:
        real = self.real[index].reshape(-1, 1)
        return np.where(real, self.whole[index].reshape(len(real), -1), 0)

    def call(self, index: np.ndarray, change: Any) -> tuple[Callable[..., Any], np.ndarray, Any]:
        """The function, its argument, and where these sequences are in that."""
        own = self.whole[index]
        own = own if change is None else own + change.reshape(own.shape).astype(own.dtype)
        if self.takes_rows:
            return (lambda states: self.downstream(states, rows=index)), own, slice(None)
        whole = self.whole.copy()
        whole[index] = own
        return self.downstream, whole, index

    def outputs(self, y: Any, count: int, places: Any) -> np.ndarray:
        require_concrete("a swap", y)
        axes = output_axes(y, (count, *self.real.shape[1:]), logits=self.logits)
        self.each_y = math.prod(y.shape[1:axes]), math.prod(y.shape[axes:])
        return flat_outputs(np.asarray(y)[places], axes)


class _Run:
    def __init__(self, layers: Mapping[str, _Layer], index: np.ndarray) -> None:
        self._layers, self._index = layers, index
        self.states = {name: layer.flat(index) for name, layer in layers.items()}
        self._first = next(iter(layers.values()))
        self.positions = self._first.real[0].size

    @property
    def y_shape(self) -> tuple[int, ...]:
        """Known from any earlier run, so that a fit spends no pass on it."""
        each = self._first.each_y
        return self.y.shape if each is None else (len(self._index) * each[0], each[1])

    @functools.cached_property
    def y(self) -> np.ndarray:
        first, *others = self._layers
        y = self.changed(first, None)
        for name in others:
            own, reach = self.changed(name, None), np.abs(y[np.isfinite(y)]).max(initial=0)
            if own.shape != y.shape or not np.allclose(own, y, 0, 1e-2 * reach, True):
                raise ValueError(
                    f"downstream[{name!r}] and downstream[{first!r}] give different outputs, so "
                    "they are not layers of one network"
                )
        return y

    def changed(self, layer: str, change: Any) -> np.ndarray:
        function, states, places = self._layers[layer].call(self._index, change)
        y = called(function, states, self._layers[layer].given)
        return self._layers[layer].outputs(y, len(states), places)

    def y_for(self, partners: np.ndarray) -> None:
        """Only H can be taken from a partner here, and not the whole input."""

    def linearized(self, layer: str, change: np.ndarray) -> tuple[np.ndarray, Callable[..., Any]]:
        function, states, places = self._layers[layer].call(self._index, change)
        forward = linearized(function, states, self._layers[layer].given)

        def pull(cotangent: np.ndarray) -> np.ndarray:
            whole = np.zeros(forward.y.shape, forward.y.dtype)
            whole[places] = cotangent.reshape(-1, *whole.shape[1:])
            return np.asarray(forward.pull(whole)[0])[places].reshape(change.shape)

        return self._layers[layer].outputs(forward.y, len(states), places), pull


def flat_outputs(y: np.ndarray, axes: int) -> np.ndarray:
    """As (rows, columns), in floats of at least 32 bits."""
    dtype = np.float64 if y.dtype == np.float64 else np.float32
    return y.reshape(math.prod(y.shape[:axes]), -1).astype(dtype, copy=False)


def require_finite(y: np.ndarray, counted: np.ndarray, *, logits: bool, when: str = "") -> None:
    """Masked logits may be −inf."""
    if not np.isfinite(y.max(1) if logits else y.sum(1))[counted].all():
        raise ValueError(f"the output has NaN or infinity{when}; check downstream, or the model")
