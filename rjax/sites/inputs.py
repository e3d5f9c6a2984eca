"""A model's inputs for all sequences, their padding, and the batches that are cut from them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from rjax.inputs.arguments import as_numbers, require_concrete
from rjax.inputs.sequences import checked_mask
from rjax.sites.axes import EXAMPLES

MASK = "attention_mask"
# Lengths that no width is likely to have, so that an axis of positions shows by its size.
_SHORT, _SHORT_DECODER = 7, 5
_IGNORED_LABEL = -100
_WIDEST_SUMMARY = 4096


class Arguments(NamedTuple):
    """The positional and the keyword arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        """The tokens, or whatever else comes first."""
        return (
            self.args[0]
            if self.args
            else self.kwargs.get("input_ids", next(iter(self.kwargs.values())))
        )


class Batch(NamedTuple):
    """Some sequences, ready to run. Every array starts with their axis.

    Attributes:
        rows: The numbers that a function with an argument `rows` gets.
        columns: If padding was moved, the column that each of the user's positions is in now.
        y_columns, y_real: The positions at which Y is read, unless it is all; and which are real.
    """

    arguments: Arguments
    rows: np.ndarray
    columns: np.ndarray | None = None
    y_columns: np.ndarray | None = None
    y_real: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A model's arguments as the user gave them, in NumPy.

    Attributes:
        mask: True at real positions, if there is padding.
        any_length: Whether the model is known to ignore padding, and to take any length. Batches
            then have their padding at the end, wherever it was.
        has_decoder: Whether some arguments are a decoder's, with positions of their own.
        as_given: The arguments before the adapter named any or added to them.
        matches: For counterfactuals of other lengths, their column for each of the originals'.
    """

    arguments: Arguments
    mask: np.ndarray | None
    any_length: bool = False
    has_decoder: bool = False
    as_given: Arguments | None = None
    matches: np.ndarray | None = None

    @staticmethod
    def of(given: Any, mask: Any, name: str = "inputs") -> "Inputs":
        require_concrete("trace", (given, mask))
        args = () if isinstance(given, Mapping) else given if isinstance(given, tuple) else (given,)
        kwargs = dict(given) if isinstance(given, Mapping) else {}
        args = tuple(np.asarray(as_numbers(name, each)) for each in args)
        kwargs = {key: np.asarray(as_numbers(f"{name}[{key!r}]", v)) for key, v in kwargs.items()}
        if len(counts := {a.shape[:1] for a in (*args, *kwargs.values())}) != 1 or () in counts:
            raise ValueError(f"{name} must be arrays that all start with one axis of sequences")
        mask = mask(*args, **kwargs) if callable(mask) else mask
        mask = kwargs.get(MASK) if mask is None else mask
        mask = None if mask is None else real_positions(mask, np.shape(mask))
        if mask is not None and mask.shape[:1] not in counts:
            raise ValueError(f"mask must have shape ({min(counts)[0]}, ...), not {mask.shape}")
        return Inputs(Arguments(args, kwargs), mask, has_decoder="decoder_input_ids" in kwargs)

    def __len__(self) -> int:
        return len(self.arguments.first)

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def tokens(self) -> np.ndarray | None:
        """The first argument as (sequences, positions), if it holds symbols."""
        first = self.arguments.first
        are_symbols = first.dtype.kind in "iu" and first.ndim <= 2 and first.min() >= 0
        return first.reshape(len(first), -1) if are_symbols else None

    @property
    def decoder_mask(self) -> np.ndarray:
        kwargs = self.arguments.kwargs
        if "decoder_attention_mask" in kwargs:
            return kwargs["decoder_attention_mask"] != 0
        if "labels" in kwargs:
            return kwargs["labels"] != _IGNORED_LABEL
        return np.ones(kwargs["decoder_input_ids"].shape, bool)

    @functools.cached_property
    def columns(self) -> np.ndarray | None:
        """If padding is moved, the column in a batch of each of the user's positions."""
        real = self.arguments.kwargs.get(MASK)
        if not self.any_length or real is None or (np.diff(np.int8(real != 0)) <= 0).all():
            return None
        return np.argsort(np.argsort(real == 0, 1, stable=True), 1).astype(np.int32)

    @functools.cached_property
    def extents(self) -> np.ndarray:
        """How many tokens each sequence has, once its padding is cut off."""
        real = self.arguments.kwargs.get(MASK)
        whole = np.full(len(self), self.arguments.first.shape[1])
        return whole if real is None else np.count_nonzero(real, 1).clip(1)

    def batch(
        self, index: np.ndarray, length: int | None = None, decoded: int | None = None
    ) -> Batch:
        """Cut out some sequences, with only their first positions if lengths are given."""
        columns = None if self.columns is None else self.columns[index]
        order = None if columns is None else np.argsort(columns, 1)
        positions = self.arguments.first.shape[1:2]

        def cut(name: str, array: np.ndarray) -> np.ndarray:
            if self.has_decoder and name.startswith(("decoder_", "labels")):
                return array[index, :decoded]
            if not positions or array.shape[1:2] != positions:
                return array[index]
            return (array[index] if order is None else array[index[:, None], order])[:, :length]

        args = tuple(cut("", array) for array in self.arguments.args)
        kwargs = {name: cut(name, array) for name, array in self.arguments.kwargs.items()}
        return Batch(Arguments(args, kwargs), index, columns)

    def passed_to(self, function: Callable[..., Any]) -> Any:
        """Call a user's function of the inputs, as the user gave them."""
        args, kwargs = self.as_given or self.arguments
        return function(*args, **kwargs)

    def summary(self) -> np.ndarray:
        """Return a row for each sequence, by which repeats and alike neighbours show."""
        first = (
            self.batch(np.arange(len(self))).arguments.first
            if self.any_length
            else self.arguments.first
        )
        if self.any_length:
            return np.where(np.arange(first.shape[1]) < self.extents[:, None], first, 0)
        is_masked = self.mask is not None and self.mask.shape == first.shape
        rows = (np.where(self.mask, first, 0) if is_masked else first).reshape(len(self), -1)  # pyright: ignore
        if rows.shape[1] <= _WIDEST_SUMMARY:
            return rows
        return np.add.reduceat(
            rows, np.arange(_WIDEST_SUMMARY) * rows.shape[1] // _WIDEST_SUMMARY, 1, float
        )

    def examples(self, positions: int = _SHORT) -> np.ndarray:
        """Return the first few sequences that have this many real positions, or else the most."""
        if self.mask is None:
            return np.arange(EXAMPLES) % len(self)
        counts = self.mask.reshape(len(self), -1).sum(1).clip(max=positions)
        return np.resize(np.argsort(-counts, stable=True), EXAMPLES)

    def example(self) -> Batch:
        """Return a small batch, in which the decoder's length is not that of the input."""
        index = self.examples()
        if not self.any_length:
            return self.batch(index)
        length = min(_SHORT, int(self.extents[index].min()))
        is_alike = self.has_decoder and length == min(_SHORT_DECODER, self.decoder_mask.shape[1])
        return self.batch(index, length - (is_alike and length > 2), _SHORT_DECODER)


class Between(NamedTuple):
    """Inputs whose floats are, in each sequence, its share of the way from `start` to `end`."""

    start: Inputs
    end: Inputs
    shares: np.ndarray

    def batch(self, index: np.ndarray, length: int | None = None) -> Batch:
        def mixed(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            if start.dtype.kind in "iub":
                return start
            shares = self.shares[index].reshape(-1, *[1] * (start.ndim - 1))
            return np.where(start == end, start, start + shares * (end - start)).astype(start.dtype)

        start, end = self.start.batch(index, length), self.end.batch(index, length)
        return start._replace(arguments=jax.tree.map(mixed, start.arguments, end.arguments))


def alignment(tokens: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """Return the place in `other` of each token, or None if they share neither start nor end.

    What lies between the shared start and end is stretched, so that its own ends match.
    """
    shortest = min(len(tokens), len(other))
    start = int(np.cumprod(tokens[:shortest] == other[:shortest]).sum())
    end = int(np.cumprod(tokens[::-1][: shortest - start] == other[::-1][: shortest - start]).sum())
    if not start + end:
        return None
    last = max(len(other) - end - 1, 0)
    middle = np.linspace(last, min(start, last), len(tokens) - start - end)[::-1].round()
    return np.r_[:start, middle, len(other) - end : len(other)].astype(int)


def real_positions(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(checked_mask(mask, shape)[0]).reshape(shape)


def first_of(batch: Batch, count: int) -> Batch:
    return jax.tree.map(lambda array: array[:count], batch)
