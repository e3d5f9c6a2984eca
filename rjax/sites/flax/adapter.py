"""The adapter for a Flax model. Every kind of pass compiles once, whichever layer is edited."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array

from rjax.numerics.backend import viewed_on_host
from rjax.numerics.devices import Tensor, as_floats, library_of
from rjax.sites.adapter import Edit, Layout, Module, ModuleAdapter, Survey
from rjax.sites.axes import EXAMPLES, Axes, axes_between, shape_of
from rjax.sites.flax.activations import captured, runner_of
from rjax.sites.flax.editing import with_edits
from rjax.sites.flax.recording import list_names
from rjax.sites.flax.wiring import is_wired, wiring_of
from rjax.sites.inputs import Arguments, Batch, first_of
from rjax.sites.names import HEADS, OUTPUT, blocks_among, shown
from rjax.sites.outputs import Output, Readout
from rjax.sites.wiring import Wiring

_SAVED_COPIES = 16  # of a layer's values, for a backward pass; XLA does not say before it compiles
_ENTRIES = 3


class FlaxAdapter(ModuleAdapter):
    """`variables` are those of a Linen model, unless it is bound to them."""

    def __init__(self, model: Module, options: Mapping, variables: Any, eval_mode: bool) -> None:
        if not isinstance(model, linen.Module | nnx.Module):
            raise ValueError(
                f"model must be a Flax NNX, Linen or PyTorch module, not {type(model).__name__}"
            )
        if isinstance(model, linen.Module) and model.scope is not None and variables is None:
            model, variables = model.unbind()
        self._model, self._variables = model, variables
        self._options, self._eval_mode = dict(options), eval_mode
        self._sequence_axes: dict[str, int] = {}
        self._forward = jax.jit(self.forward, static_argnums=(0, 1))

    def capture(
        self, arguments: Arguments, layers: Sequence[str] | None, replace: Mapping[str, Any]
    ) -> dict[str, Any]:
        return captured(self._runner(arguments), layers, replace)

    def survey(self, example: Arguments) -> Survey:
        known = list_names(self._runner(example).call)
        calls = {shown(name): known.visits[name] for name in known.finished}
        self.size = sum(map(np.size, jax.tree.leaves(self._held)))
        blocks = blocks_among(list(calls))
        shapes = jax.eval_shape(lambda: self.capture(example, blocks, {}))
        saved = _SAVED_COPIES * sum(4 * leaf.size for leaf in jax.tree.leaves(shapes))
        heads = [name for name in calls if HEADS in name and is_wired(self._model)]
        return Survey(calls, blocks, heads, list(calls)[:_ENTRIES], {}, saved)

    def layout(self, example: Batch, layers: Sequence[str], readout: Readout) -> Layout:
        def shapes(batch: Batch) -> None:
            found = self.capture(batch.arguments, [*layers, readout.source], {})
            y = readout.array(found[readout.source], batch, _logits_of)
            is_named = readout.function is None and hasattr(found[readout.source], "logits")
            seen.append(({n: found[n] for n in layers}, shape_of("y", y), is_named))

        seen: list[Any] = []
        jax.eval_shape(shapes, example)
        whole, y, is_named = seen[0]
        if layers:
            jax.eval_shape(shapes, first_of(example, EXAMPLES - 1))
        axes: dict[str, Axes | ValueError] = {}
        for name in layers:
            try:
                found = axes_between(name, *(shape_of(name, e[name]) for e in (seen[1][0], whole)))
                axes[name], self._sequence_axes[name] = found, found.order[0]
            except ValueError as error:
                axes[name] = error
        y_axes = None if readout.source == OUTPUT else axes_between(readout.source, seen[1][1], y)
        return Layout(axes, Output(y, y_axes, is_named and y[-1] > 1))

    def wiring(self, example: Batch) -> Wiring:
        def embedded(held: tuple, batch: Batch, first: str) -> Array:
            return captured(self._runner(batch.arguments, held), [first], {})[first]

        def y(held: tuple, batch: Batch, readout: Readout, streams: dict[str, Array]) -> Array:
            found = captured(self._runner(batch.arguments, held), [OUTPUT], streams)[OUTPUT]
            return readout.rows(readout.array(found, batch, _logits_of), batch)

        ends = (functools.partial(jax.jit(f, static_argnums=2), self._held) for f in (embedded, y))
        return wiring_of(self._model, *ends)

    def edited(self, edits: Mapping[str, Edit], example: Any) -> AbstractContextManager:
        return nullcontext(with_edits(self._model, self._variables, edits))

    def weights(self) -> list[Any]:
        return jax.tree.leaves(self._held)

    def place_of(self, layer: str) -> Tensor:
        return viewed_on_host(jax.device_put(np.zeros(1, np.float32)))

    def run(
        self, batch: Batch, read: Sequence[str], readout: Readout, gradients: bool, capacity: int
    ) -> "_Pass":
        count = len(batch.rows)
        filled = jax.tree.map(lambda a: a[np.arange(max(count, capacity)) % count], batch)
        call = functools.partial(self._forward, tuple(read), readout, self._held, filled)
        shapes = self._forward.eval_shape(tuple(read), readout, self._held, filled, {})[1]
        xp = library_of(self.place_of(""))
        zeros = {
            n: xp.zeros(s.shape, dtype=np.result_type(s.dtype, "f")) for n, s in shapes.items()
        }
        layers = {name: self._sequence_axes[name] for name in read}
        return _Pass.of(_Program(call, count, len(filled.rows), layers), zeros, gradients)

    def forward(
        self, read: tuple[str, ...], readout: Readout, held: tuple, batch: Batch, changes: dict
    ) -> tuple[Array, dict[str, Array]]:
        """Return Y and the layers' values, with a change added to each."""
        replace = {name: functools.partial(_plus, change) for name, change in changes.items()}
        runner = self._runner(batch.arguments, held)
        found = captured(runner, [*read, readout.source], replace)
        y = readout.rows(readout.array(found[readout.source], batch, _logits_of), batch)
        return y, {name: found[name] for name in read}

    def reader(
        self, layers: Sequence[str], views: Callable[..., dict[str, Tensor]]
    ) -> Callable[..., dict[str, Tensor]]:
        is_nnx = isinstance(self._model, nnx.Module)
        graph, keys, state = nnx.split(self._model, nnx.RngKey, ...) if is_nnx else (None,) * 3
        options = dict(self._options)
        random = keys, {"rngs": options.pop("rngs")} if "rngs" in options else {}

        @jax.jit(static_argnums=(1, 2))
        def run(held: tuple, wanted: Any, flags: tuple, number: Array, traced: list) -> dict:
            arguments = tuple(dict(flags).get(place, given) for place, given in enumerate(traced))
            state, variables, random = held
            keys, rngs = _with_fresh_keys(random, number)
            model = self._model if graph is None else nnx.merge(graph, keys, state)
            runner = runner_of(model, variables, arguments, options | rngs, self._eval_mode)
            return collections.OrderedDict(views(wanted, arguments, captured(runner, layers, {})))

        def read(wanted: Any, number: int, arguments: tuple, *, shapes: bool = False) -> dict:
            # Flags such as `train` stay static, since models branch on them.
            flags = tuple((place, a) for place, a in enumerate(arguments) if isinstance(a, bool))
            held, call = (state, self._variables, random), run.eval_shape if shapes else run
            return dict(call(held, wanted, flags, np.uint32(number), list(arguments)))

        return read

    @functools.cached_property
    def _split(self) -> tuple[Any, Any]:
        return nnx.split(self._model) if isinstance(self._model, nnx.Module) else (None, None)

    @property
    def _held(self) -> tuple[Any, Any]:
        """The parameters, which are arguments so that they are not compiled into the program."""
        return self._split[1], self._variables

    def _runner(self, arguments: Arguments, held: tuple | None = None) -> Any:
        model, variables = self._model, self._variables if held is None else held[1]
        if held is not None and self._split[0] is not None:
            model = nnx.merge(self._split[0], held[0])
        options = arguments.kwargs | self._options
        return runner_of(model, variables, arguments.args, options, self._eval_mode)


@dataclasses.dataclass(frozen=True)
class _Program:
    """The compiled model on one batch of `count` sequences, which was filled up to `size`.

    Attributes:
        layers: In the order that they run, each with the axis of its sequences.
    """

    call: Callable[[dict], tuple[Array, dict[str, Array]]]
    count: int
    size: int
    layers: Mapping[str, int]

    def cut_each(self, values: Mapping[str, Array]) -> dict[str, Tensor]:
        return {name: self.cut(values[name], axis) for name, axis in self.layers.items()}

    def cut(self, array: Array, axis: int = 0) -> Tensor:
        array = viewed_on_host(array)
        return array[(slice(None),) * axis + (slice(array.shape[axis] // self.size * self.count),)]

    def filled(self, array: Tensor, axis: int = 0) -> Tensor:
        shape, xp = list(array.shape), library_of(array)
        shape[axis] = shape[axis] // self.count * (self.size - self.count)
        return xp.concat([array, xp.zeros(tuple(shape), dtype=array.dtype)], axis=axis)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """An edit is applied outside the program, and goes in as the change that it makes."""

    program: _Program
    changes: dict[str, Tensor]
    y: Tensor
    values: dict[str, Tensor]
    pull: Callable[[Tensor], tuple[dict[str, Array]]] | None

    @staticmethod
    def of(program: _Program, changes: dict[str, Tensor], gradients: bool) -> "_Pass":
        if gradients:
            y, pull, values = jax.vjp(program.call, changes, has_aux=True)
        else:
            (y, values), pull = program.call(changes), None
        return _Pass(program, changes, program.cut(y), program.cut_each(values), pull)

    def vjp(self, cotangent: Tensor) -> dict[str, Tensor]:
        assert self.pull is not None
        whole = self.program.filled(cotangent.astype(self.y.dtype))
        return self.program.cut_each(self.pull(whole)[0])

    def edited(self, edits: Mapping[str, Edit], gradients: Sequence[str], start: int) -> "_Pass":
        found = self
        for layer in (name for name in self.program.layers if name in edits):
            value = found.values[layer]
            change = as_floats(edits[layer](value)) - as_floats(value)
            change = self.program.filled(change, self.program.layers[layer])
            total = (found.changes[layer] + change).astype(found.changes[layer].dtype)
            found = _Pass.of(self.program, found.changes | {layer: total}, bool(gradients))
        return found


def _logits_of(output: Any) -> Any:
    return getattr(output, "logits", output)


def _plus(change: Array, value: Array) -> Array:
    return (value + change).astype(jnp.result_type(value))


def _with_fresh_keys(tree: Any, number: Array) -> Any:
    """Give each batch after the first keys of its own, or all would draw the same noise."""

    def fresh(leaf: Any) -> Any:
        dtype = getattr(leaf, "dtype", None)
        typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
        if not typed and not (dtype == np.uint32 and leaf.shape == (2,)):  # `PRNGKey` gives pairs
            return leaf
        fold = functools.partial(jax.random.fold_in, data=number)
        for _ in range(leaf.ndim if typed else 0):
            fold = jax.vmap(fold)
        return jnp.where(number == 0, leaf, fold(leaf))

    return jax.tree.map(fresh, tree)
