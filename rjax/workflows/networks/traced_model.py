"""A model and its inputs as a `Network`: its layers, its rows, and its Y."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from rjax.causal.networks import Network, flat_outputs
from rjax.inputs.arguments import as_numbers, parameters_of, require_concrete, require_count
from rjax.inputs.downstream import output_axes
from rjax.inputs.tables import plain
from rjax.models.instruments import Inputs, Pass, instrument
from rjax.models.names import OUTPUT, blocks_among, matching
from rjax.models.torch_hooks import first_tensor, is_torch
from rjax.workflows.networks.sequences import checked_mask

At = Literal["all", "first", "last"]
_BATCH_ROWS, _BATCH_NUMBERS, _BATCH_WORK = 4096, 2**25, 2**36
_EXAMPLES, _EXAMPLE_POSITIONS = 2, 8
_LOUD = 4  # times the usual distance from the other rows' median


@dataclasses.dataclass(frozen=True)
class Data:
    """A model's inputs for all sequences.

    Attributes:
        mask: (sequences, positions), if there is padding.
        order: If padding was moved to the end, the position that each came from.
    """

    inputs: Inputs
    mask: np.ndarray | None
    order: np.ndarray | None = None

    @staticmethod
    def of(given: Any, mask: Any, name: str = "inputs") -> "Data":
        require_concrete("trace", (given, mask))
        args = () if isinstance(given, Mapping) else given if isinstance(given, tuple) else (given,)
        kwargs = dict(given) if isinstance(given, Mapping) else {}
        args = tuple(np.asarray(as_numbers(name, each)) for each in args)
        kwargs = {key: np.asarray(as_numbers(f"{name}[{key!r}]", v)) for key, v in kwargs.items()}
        if len(counts := {a.shape[:1] for a in (*args, *kwargs.values())}) != 1 or () in counts:
            raise ValueError(f"{name} must be arrays that all start with one axis of sequences")
        mask = mask(*args, **kwargs) if callable(mask) else mask
        mask = kwargs.get("attention_mask") if mask is None else mask
        mask = None if mask is None else np.asarray(checked_mask(mask, np.shape(mask)))
        if mask is not None and mask.shape[:1] not in counts:
            raise ValueError(f"mask must have shape ({min(counts)[0]}, ...), not {mask.shape}")
        data = Data((args, kwargs), mask)
        if "attention_mask" not in kwargs or "position_ids" in kwargs:
            return data
        if (np.diff((real := kwargs["attention_mask"] != 0).astype(np.int8)) <= 0).all():
            return data
        # Such a model counts positions from the first column, so padding there would change them.
        data = dataclasses.replace(data, order=np.argsort(~real, 1, stable=True))
        return Data(jax.tree.map(data.aligned, data.inputs), data.aligned(mask), data.order)

    def __len__(self) -> int:
        return len(self.first)

    @property
    def first(self) -> np.ndarray:
        """The tokens, or whatever else comes first."""
        args, kwargs = self.inputs
        return args[0] if args else kwargs.get("input_ids", next(iter(kwargs.values())))

    def example(self) -> np.ndarray:
        """The first sequences that are long enough to show what their positions hold."""
        if self.mask is None:
            return np.arange(_EXAMPLES) % len(self)
        counts = self.mask.reshape(len(self), -1).sum(1).clip(max=_EXAMPLE_POSITIONS)
        return np.resize(np.argsort(-counts, stable=True), _EXAMPLES)

    def aligned(self, given: Any) -> Any:
        """Another array by position, in the order of the inputs."""
        if self.order is None or np.shape(given)[:2] != self.order.shape:
            return given
        return np.asarray(given)[np.arange(len(self.order))[:, None], self.order]

    def take(self, index: np.ndarray, positions: int | None = None) -> Inputs:
        def own(array: np.ndarray) -> np.ndarray:
            by_position = positions and array.shape[:2] == self.first.shape[:2]
            return array[index, :positions] if by_position else array[index]

        return jax.tree.map(own, self.inputs)


class TracedModel:
    """Some layers of a model, at some positions.

    Attributes:
        shape: The axes of a layer that are rows, for all sequences and positions.
        real: In the shape of the rows that are traced, False for padding.
        places: With `at` first or last, that position in each sequence.
        widths: Of the layers.
        logits: Whether Y is logits, by the user's word or the model's.
        loud_start: Whether the first position of each sequence was left out, as too loud.
    """

    real: Any

    def __init__(
        self,
        model: Any,
        collections: Any,
        data: Data,
        options: Mapping[str, Any],
        *,
        layers: str | Sequence[str] | None,
        y: Any,
        at: At,
        logits: bool | None,
        batch_size: int | None,
    ) -> None:
        if at not in ("all", "first", "last"):
            raise ValueError(f"at must be 'all', 'first' or 'last', not {at!r}")
        if not (y is None or isinstance(y, str) or callable(y)):
            raise ValueError(f"y must be a layer's name or a function of the output, not {y!r}")
        self.data, self._y, self.at, self._y_axes = data, y, at, 0
        self.y_takes_rows = callable(y) and "rows" in parameters_of(y)
        example = data.example()
        self._may_trim = "attention_mask" in data.inputs[1]
        trim = self._extents[example].max() if self._may_trim and is_torch(model) else None
        self.instrument = instrument(model, collections, data.take(example, trim), options)
        self._may_trim &= self.instrument.may_trim
        names = self.instrument.names
        patterns = [layers] if isinstance(layers, str) else layers
        self.layers = tuple(matching(patterns, names) if patterns else blocks_among(names))
        self._source = OUTPUT if y in (None, OUTPUT) or callable(y) else _one(y, names)

        self._named_logits = False
        found = self.instrument.runner(self.layers, self._source, self._read, _EXAMPLES)(
            data.take(example, trim), {"rows": example}, {}, True
        )
        self.logits = self._named_logits and found.y.shape[-1] > 1 if logits is None else logits
        self.widths = {name: _rows_and_width(own)[1] for name, own in found.states.items()}
        own = self._shared_rows(found.states)
        self._y_axes = output_axes(found.y, own, logits=self.logits)
        self.y_width = math.prod(found.y.shape[self._y_axes :])
        self.shape = (len(data), *(data.first.shape[1:2] if trim and own[1:] else own[1:]))
        self._may_trim &= own[1:] in ((), (trim,))
        self._lay_out(found, example)

        each = max(math.prod(self.shape[1:]), 1 if data.mask is None else data.mask.shape[-1])
        self.lengths = self._extents if self._may_trim else np.full(len(data), each)
        widest = max(self.y_width, sum(self.widths.values()))
        rows = min(_BATCH_ROWS, _BATCH_NUMBERS // widest, _BATCH_WORK // (self.instrument.size + 1))
        self.batch = rows if batch_size is None else require_count("batch_size", batch_size) * each
        self._count = int(np.clip(self.batch // each, 2, max(2, len(data))))
        self._run = self.runner(self.layers)

    @functools.cached_property
    def network(self) -> Network:
        summary = self.data.first.reshape(len(self.data), -1)
        if self.data.mask is not None and self.data.mask.shape == summary.shape:
            summary = np.where(self.data.mask, summary, 0)
        return Network(self.run, self.layers, self.real, summary, self.lengths, self.batch)

    @property
    def is_pooled(self) -> bool:
        """Whether the positions of a sequence share one output."""
        return self._y_axes < self.real.ndim

    @property
    def has_one_output(self) -> bool:
        """Whether each sequence has one row of Y, so that no gradient gathers several."""
        return self.is_pooled or self.real.ndim == 1

    def origin(self, sequence: int, row: int) -> tuple[int, int]:
        """Where one of a sequence's traced rows was among the user's positions."""
        position = row if self.places is None else self.places[sequence]
        order = self.data.order
        return sequence, int(position if order is None else order[sequence, position])

    def run(self, index: np.ndarray, *, linearize: bool = False) -> "ModelRun":
        return ModelRun(self, self._run, self.data, index, linearize)

    def runner(self, layers: Sequence[str]) -> Callable[..., Pass]:
        return self.instrument.runner(layers, self._source, self._read, self._count)

    def positions(self, index: np.ndarray) -> int | None:
        """How many these sequences need, if the rest can be cut off."""
        return int(self.lengths[index].max()) if self._may_trim else None

    def by_row(self, name: str, given: Any) -> Any:
        """An array by sequence or by position, or a function of the inputs, for the traced rows."""
        if callable(given):
            given = plain(name, given(*self.data.inputs[0], **self.data.inputs[1]))
        else:
            given = self.data.aligned(plain(name, given))
        if self.places is not None and given.shape[:2] == self.shape:
            return np.asarray(given)[np.arange(len(given)), self.places]
        return given

    @property
    def _extents(self) -> np.ndarray:
        return np.count_nonzero(self.data.inputs[1]["attention_mask"], 1).clip(1)

    def _read(self, value: Any, more: Mapping[str, Any]) -> Any:
        if callable(self._y):
            y = self._y(value, rows=more["rows"]) if self.y_takes_rows else self._y(value)
        else:
            self._named_logits = self._source == OUTPUT and hasattr(value, "logits")
            y = first_tensor(value) if self.instrument.may_trim else getattr(value, "logits", value)
        is_picked = "places" in more and self._y_axes > 1
        return y[np.arange(len(y)), more["places"]] if is_picked else y  # pyright: ignore

    def _shared_rows(self, states: Mapping[str, np.ndarray]) -> tuple[int, ...]:
        shapes = {name: _rows_and_width(own)[0] for name, own in states.items()}
        first, longest = max(shapes.items(), key=lambda item: len(item[1]))
        for name, own in shapes.items():
            if own[0] != _EXAMPLES:
                raise ValueError(
                    f"the layer {name!r} must start with the axis of the sequences, but for "
                    f"{_EXAMPLES} of them its shape is {states[name].shape}"
                )
            if own != longest and (self.at == "all" or own[1:]):
                raise ValueError(
                    f"the layers {name!r} and {first!r} have unlike rows, {own[1:]} and "
                    f"{longest[1:]} in each sequence; trace them apart, or at 'first' or 'last'"
                )
        if self.at != "all" and len(longest) > 2:
            raise ValueError(f"at={self.at!r} needs one axis of positions, not {longest[1:]}")
        return longest

    def _lay_out(self, found: Pass, example: np.ndarray) -> None:
        mask, self.places, self.loud_start = self.data.mask, None, False
        if mask is not None and mask.shape != self.shape:
            if len(self.shape) == 1:
                mask = mask.reshape(len(mask), -1).any(1)
            elif mask.ndim == 2 and (len(mask), mask.shape[1] + 1) == self.shape:  # a BOS position
                mask = np.hstack([mask.any(1, keepdims=True), mask])
            else:
                raise ValueError(f"mask must have shape {self.shape}, not {mask.shape}")
        self.real = np.ones(self.shape, bool) if mask is None else np.asarray(mask)
        if len(self.shape) != 2:
            return
        starts, ends = self.real.argmax(1), self.shape[1] - 1 - self.real[:, ::-1].argmax(1)
        if self.at != "all":
            self.places, self.real = starts if self.at == "first" else ends, self.real.any(1)
        elif self._y_axes > 1:
            rest = self.real & (np.arange(self.shape[1]) != starts[:, None])
            is_loud = (_is_loud(s, starts[example], rest[example]) for s in found.states.values())
            self.loud_start = any(is_loud)
            self.real = rest if self.loud_start else self.real


class ModelRun:
    """A `Run` of a traced model. `gradients` needs one that was asked to `linearize`."""

    def __init__(
        self, model: TracedModel, run: Callable, data: Data, index: np.ndarray, linearize: bool
    ) -> None:
        self._places = places = None if model.places is None else model.places[index]
        trim, self._y_takes_rows = model.positions(index), model.y_takes_rows

        def call(order: Any, *rest: Any) -> Pass:
            picked = {} if places is None else {"places": places[order]}
            return run(data.take(index[order], trim), {"rows": index} | picked, *rest)

        self._call, self._reordered = functools.partial(call, ...), call
        self._intact = self._call({}, True, linearize)
        self._shapes = {name: own.shape for name, own in self._intact.states.items()}
        self.states = self._rows(self._intact.states)
        self.positions = len(next(iter(self.states.values()))) // len(index)
        self._y_axes = 1 if self._places is not None else model._y_axes
        self.y = flat_outputs(self._intact.y, self._y_axes)
        self.y_shape = self.y.shape
        real = model.real.reshape(len(model.real), -1)[index, : self.positions].ravel()
        for name, own in self.states.items():
            own[~real] = 0
            if not np.isfinite(own).all():
                sequence = index[np.isfinite(own).all(1).argmin() // self.positions]
                raise ValueError(f"the layer {name!r} has NaN or infinity in sequence {sequence}")

    def gradients(self, cotangent: np.ndarray) -> dict[str, np.ndarray]:
        return self._pulled(self._intact, cotangent)

    def changed(self, layer: str, change: np.ndarray) -> np.ndarray:
        placed, quick = self._placed(layer, change), self._intact.changed
        y = quick(layer, placed[layer]) if quick else self._call(placed).y
        return flat_outputs(y, self._y_axes)

    def y_for(self, partners: np.ndarray) -> np.ndarray | None:
        if not self._y_takes_rows:
            return None
        return flat_outputs(self._reordered(partners, {}).y, self._y_axes)

    def linearized(self, layer: str, change: np.ndarray) -> tuple[np.ndarray, Callable[..., Any]]:
        found = self._call(self._placed(layer, change), False, True)
        y = flat_outputs(found.y, self._y_axes)
        return y, lambda cotangent: self._pulled(found, cotangent)[layer]

    def _pulled(self, found: Pass, cotangent: np.ndarray) -> dict[str, np.ndarray]:
        assert found.pull is not None
        return self._rows(found.pull(cotangent.reshape(found.y.shape)))

    def _rows(self, by_layer: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        def own(array: np.ndarray) -> np.ndarray:
            if self._places is not None and array.ndim > 2:
                return array[np.arange(len(array)), self._places]
            rows = array.reshape(-1, _rows_and_width(array)[1])
            return np.require(rows, np.result_type(rows, np.float32), "W")

        return {name: own(array) for name, array in by_layer.items()}

    def _placed(self, layer: str, change: np.ndarray) -> dict[str, np.ndarray]:
        if self._places is None or len(self._shapes[layer]) < 3:
            return {layer: change.reshape(self._shapes[layer])}
        whole = np.zeros(self._shapes[layer], change.dtype)
        whole[np.arange(len(whole)), self._places] = change
        return {layer: whole}


def _rows_and_width(array: np.ndarray) -> tuple[tuple[int, ...], int]:
    return (array.shape[:-1], array.shape[-1]) if array.ndim > 1 else (array.shape, 1)


def _one(pattern: str, names: Sequence[str]) -> str:
    first, *others = matching([pattern], names)
    if others:
        raise ValueError(f"y must be one layer, but {pattern!r} matches {first} and {others[0]}")
    return first


def _is_loud(states: np.ndarray, starts: np.ndarray, rest: np.ndarray) -> bool:
    """Language models keep huge activations in their first token, for attention to rest on."""
    others = states[rest[:, : states.shape[1]]]
    if len(others) < _LOUD:
        return False
    middle, firsts = np.median(others, 0), states[np.arange(len(starts)), starts]
    usual = max(np.median(np.linalg.norm(each, axis=1)) for each in (others - middle, others))
    return bool(np.linalg.norm(firsts - middle, axis=1).min() > _LOUD * usual)
