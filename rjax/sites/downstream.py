"""The adapter for a layer that is given as an array, with the function from all of it to Y."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import is_torch_array
from jax import Array

from rjax.inputs.arguments import as_numbers, parameters_of, require_concrete
from rjax.inputs.rows import checked_rows
from rjax.inputs.views import NUMBERS
from rjax.numerics.backend import viewed_on_host
from rjax.numerics.devices import Tensor, as_floats, beside, is_float, library_of, to_host
from rjax.sites.adapter import Adapter, Edit
from rjax.sites.axes import Axes
from rjax.sites.inputs import Arguments, Batch, Inputs
from rjax.sites.model import Model, Site
from rjax.sites.outputs import Readout, output_axes
from rjax.sites.positions import Grid

Downstream = Callable[..., Any]
_REMEDY = "write it with jax.numpy, pass gradients=, or swap with causal.effects"
_UNLIKE_OUTPUTS = 1e-2


class Rest:
    """The rest of a model from one layer on: in PyTorch if `h` is a tensor, and else in JAX.

    Attributes:
        states: All of H as floats, in that library.
    """

    def __init__(self, h: Any, downstream: Any) -> None:
        if not callable(downstream):
            raise ValueError(
                f"downstream must be a function from H to Y, not {type(downstream).__name__}"
            )
        self.is_torch, self._downstream = is_torch_array(h), downstream
        states = h.detach() if self.is_torch else jnp.asarray(as_numbers("h", h))
        self.states = states if is_float(states) else as_floats(states)
        self.takes_rows = "rows" in parameters_of(downstream)

    def __call__(self, states: Tensor, **rows: np.ndarray) -> Any:
        if not self.is_torch:
            return self._downstream(beside(states, self.states), **rows)
        with sys.modules["torch"].no_grad():
            return self._downstream(beside(states, self.states), **rows)

    def vjp(
        self, states: Tensor, then: Callable[[Any], Any] = lambda y: y, **rows: np.ndarray
    ) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """Return `then` of the output, and the function from its cotangent to that of `states`."""
        states = beside(states, self.states)
        if self.is_torch:
            return _by_autograd(lambda h: then(self._downstream(h, **rows)), states.detach())
        try:
            y, pull = jax.vjp(lambda h: then(self._downstream(h, **rows)), states)
        except Exception as error:
            self(states, **rows)  # an error of its own is the user's to see
            cause = str(error).splitlines()[0]
            raise ValueError(
                f"downstream is not differentiable by JAX; {_REMEDY} ({cause})"
            ) from error
        if hasattr(y, "dtype") and not is_float(y):
            raise ValueError(f"downstream gives {y.dtype}, which is not differentiable; {_REMEDY}")
        return y, lambda cotangent: pull(beside(cotangent, y))[0]


class Linearized(NamedTuple):
    """A forward pass in JAX's arrays. It shows `eager` if `downstream` holds traced ones."""

    downstream: Downstream
    states: Array
    y: Array
    pull: Callable[[Array], Array]


def linearized(downstream: Any, h: Any) -> Linearized:
    rest = Rest(h, downstream)
    y, pull = rest.vjp(rest.states)
    if not rest.is_torch:
        return Linearized(rest, rest.states, y, pull)

    def in_jax(function: Callable[[Tensor], Tensor]) -> Callable[[Array], Array]:
        return lambda array: jnp.asarray(to_host(function(array)))

    states, y = jnp.asarray(to_host(rest.states)), jnp.asarray(to_host(y))
    return Linearized(in_jax(rest), states, y, in_jax(pull))


def from_arrays(h: Any, downstream: Any, mask: Any, *, logits: bool) -> Model:
    """Open one layer, named "h", or several that are dicts with the same keys."""
    if isinstance(h, Mapping) != isinstance(downstream, Mapping) or (
        isinstance(h, Mapping) and (not h or h.keys() != downstream.keys())
    ):
        raise ValueError("for several layers, h and downstream must be dicts with the same keys")
    require_concrete("a swap", (h, mask))
    given, functions = (h, downstream) if isinstance(h, Mapping) else ({"h": h}, {"h": downstream})
    views = {f"h[{name!r}]" if given is h else "h": view for name, view in given.items()}
    layout = checked_rows(views, dict.fromkeys(views, NUMBERS), mask=mask, to_fit=False).layout
    assert layout is not None
    real = np.ones(layout.size, bool) if layout.mask is None else np.asarray(layout.mask)
    grid, count = Grid(real.reshape(layout.shape)), layout.shape[0]
    adapter = _Layers({name: Rest(given[name], functions[name]) for name in given}, grid, logits)

    sites = {}
    for name, rest in adapter.rests.items():
        shape = tuple(rest.states.shape)
        axes = Axes(tuple(range(len(shape))), layout.shape[1:], shape[len(layout.shape) :])
        sites[name] = Site(name, axes, grid.whole)
    # The first layer stands for the inputs, by which repeats and alike neighbours show.
    first = to_host(adapter.place_of(next(iter(given)))).reshape(count, grid.size, -1)
    real = real.reshape(count, -1, 1)
    weights = np.float32(1 + np.sin(real.cumsum(1) - 1) / 2)  # so that their order counts
    inputs = Inputs(Arguments((np.where(real, first * weights, 0).sum(1),), {}), None)
    y = (grid if adapter.y_axes.positions else Grid(grid.whole.counts > 0)).whole
    readout, lengths = Readout(axes=adapter.y_axes), np.ones(count, int)
    width, padded = adapter.y_axes.width, 0 if layout.found is None else int(layout.found)
    return Model(adapter, inputs, sites, readout, y, y, width, logits, lengths, count, padded)


class _Layers(Adapter):
    """A function that takes `rows` runs on those alone. Any other runs on all of H, each time."""

    def __init__(self, rests: Mapping[str, Rest], grid: Grid, logits: bool) -> None:
        self.rests, self._grid, self._logits = rests, grid, logits
        (first, rest), *others = rests.items()
        some = (
            np.flatnonzero(grid.whole.counts)[:2] if rest.takes_rows else np.arange(len(grid.mask))
        )
        self._intact = {name: self.outputs(name, some) for name in rests}
        y = self._intact[first]
        self.y_axes = output_axes(y, len(some), [grid.mask.shape[1:]], logits=logits)
        for name, _ in others:
            ours, theirs = to_host(y), to_host(self._intact[name])
            reach = _UNLIKE_OUTPUTS * np.abs(ours[np.isfinite(ours)]).max(initial=0)
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, reach, True):
                raise ValueError(
                    f"downstream[{name!r}] and downstream[{first!r}] give different outputs, so "
                    "they are not layers of one network"
                )

    def place_of(self, layer: str) -> Tensor:
        return viewed_on_host(self.rests[layer].states)

    def run(
        self, batch: Batch, read: Sequence[str], readout: Readout, gradients: bool, capacity: int
    ) -> "_Pass":
        return _Pass(self, batch, readout, {name: self.states(name, batch.rows) for name in read})

    def states(self, layer: str, index: np.ndarray) -> Tensor:
        return self.place_of(layer)[beside(index, self.place_of(layer))]

    def intact(self, index: np.ndarray) -> Tensor:
        first, rest = next(iter(self.rests.items()))
        y = self._intact[first]
        return self.outputs(first, index) if rest.takes_rows else y[beside(index, y)]

    def outputs(self, layer: str, index: np.ndarray, states: Tensor | None = None) -> Tensor:
        """Return the output for some sequences, whose part of the layer is `states`."""
        whole, rows = self.argument(
            layer, index, self.states(layer, index) if states is None else states
        )
        y = self.rests[layer](whole, **rows)
        require_concrete("a swap", y)
        output_axes(y, len(whole), [self._grid.mask.shape[1:]], logits=self._logits)
        y = beside(as_floats(viewed_on_host(y)), as_floats(self.place_of(layer)[:0]))
        return y if rows else y[beside(index, y)]

    def argument(self, layer: str, index: np.ndarray, states: Tensor) -> tuple[Tensor, dict]:
        if self.rests[layer].takes_rows:
            return states, {"rows": index}
        whole = self.place_of(layer)
        sources = np.arange(len(whole))
        sources[index] = len(whole) + np.arange(len(index))
        return library_of(whole).concat([whole, states])[beside(sources, whole)], {}


@dataclasses.dataclass(eq=False)
class _Pass:
    """Y waits until it is asked for, so that fitting probes costs no pass."""

    layers: _Layers
    batch: Batch
    readout: Readout
    values: dict[str, Tensor]
    changed: str | None = None
    gradients: bool = False

    @functools.cached_property
    def y(self) -> Tensor:
        if self.gradients:
            return viewed_on_host(self._linearized[0])
        index, layer = self.batch.rows, self.changed
        y = (
            self.layers.intact(index)
            if layer is None
            else self.layers.outputs(layer, index, self.values[layer])
        )
        return self.readout.rows(y, self.batch)

    def vjp(self, cotangent: Tensor) -> dict[str, Tensor]:
        (layer,), whole = self.values, viewed_on_host(self._linearized[1](cotangent))
        is_part = self.layers.rests[layer].takes_rows
        return {layer: whole if is_part else whole[beside(self.batch.rows, whole)]}

    def edited(self, edits: Mapping[str, Edit], gradients: Sequence[str], start: int) -> "_Pass":
        ((layer, edit),) = edits.items()  # each function knows of one layer only
        new = {layer: edit(self.values[layer])}
        return _Pass(self.layers, self.batch, self.readout, new, layer, bool(gradients))

    @functools.cached_property
    def _linearized(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        ((layer, states),), index = self.values.items(), self.batch.rows
        whole, rows = self.layers.argument(layer, index, states)

        def read(y: Tensor) -> Tensor:
            return self.readout.rows(y if rows else y[beside(index, y)], self.batch)

        return self.layers.rests[layer].vjp(whole, read, **rows)


def _by_autograd(function: Downstream, states: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    torch = sys.modules["torch"]
    with torch.enable_grad():
        y = function(states.requires_grad_())
    if not getattr(y, "requires_grad", False):
        raise ValueError(
            "h is a tensor, so downstream must give one that PyTorch can differentiate"
        )

    def pull(cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(y, states, beside(cotangent, y), True, materialize_grads=True)[0]

    return y.detach(), pull
