"""How Y is read from what a model gives."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from rjax.inputs.arguments import parameters_of
from rjax.numerics.devices import Tensor, as_floats
from rjax.sites.axes import Axes, Shape
from rjax.sites.inputs import Batch
from rjax.sites.names import OUTPUT
from rjax.sites.positions import at_columns


class Output(NamedTuple):
    """The array that Y is read from, in an example.

    Attributes:
        axes: If the model tells them. Otherwise they follow from the `shape`.
        is_softmax: Whether the model calls it logits, and they go into one softmax for each row.
        spans_positions: Whether it means something only at all positions together.
    """

    shape: Shape
    axes: Axes | None = None
    is_softmax: bool = False
    spans_positions: bool = False


class Answer(NamedTuple):
    """Tokens that follow each prompt, padded by −1, and the function from their logits to Y."""

    tokens: np.ndarray
    function: Callable[[Tensor, Batch], Tensor]


class OfRows(NamedTuple):
    """A y that is a function of the output's rows at the chosen positions, and needs no others.

    Attributes:
        function: Takes those rows, (sequences, positions, width), and the `Batch`.
        width: That of its result, if it is not that of the rows.
        pools: Whether it gives one row for each sequence.
        table: What it looks up by the batch's `rows`, if each sequence has a Y of its own.
        answers: If Y needs tokens after the prompt, those whose functions add up to it.
    """

    function: Callable[[Tensor, Batch], Tensor]
    width: int | None = None
    pools: bool = False
    table: np.ndarray | None = None
    answers: tuple[Answer, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Readout:
    """The steps from a model's output, or from one layer's, to Y as (sequences, rows, width).

    Attributes:
        function: The user's y, which sees all of the output.
        axes: Of the array, once they are known.
    """

    source: str = OUTPUT
    function: Callable[..., Any] | None = None
    of_rows: OfRows | None = None
    axes: Axes | None = None

    @property
    def takes_rows(self) -> bool:
        """Whether each sequence may read its Y in a way of its own."""
        if self.of_rows is not None:
            return self.of_rows.table is not None
        return self.function is not None and "rows" in parameters_of(self.function)

    def array(self, output: Any, batch: Batch, main: Callable[[Any], Tensor]) -> Tensor:
        """Apply the user's function, or else take the `main` array of the output."""
        if self.function is None:
            return main(output)
        return self.function(output, rows=batch.rows) if self.takes_rows else self.function(output)

    def rows(self, array: Tensor, batch: Batch, *, picked: bool = False) -> Tensor:
        """Turn that array into Y. It is `picked` if the model computed only those positions."""
        assert self.axes is not None
        rows = self.axes.rows(array, len(batch.rows))
        rows = rows if picked or batch.y_columns is None else at_columns(rows, batch.y_columns)
        return (
            as_floats(rows)
            if self.of_rows is None
            else self.of_rows.function(as_floats(rows), batch)
        )


def output_axes(y: Any, count: int, grids: Collection[Shape], *, logits: bool) -> Axes:
    """Return the axes of a Y for `count` sequences, whose layers have these axes of positions."""
    if not hasattr(y, "shape"):
        raise ValueError(f"downstream must give one array, not a {type(y).__name__}")
    shape = tuple(y.shape)
    if logits and (len(shape) < 2 or shape[-1] < 2):
        raise ValueError(
            f"metric='logits' needs a last axis of two or more classes, and the output has shape "
            f"{shape}; for one logit z, give (0, z)"
        )
    longest = sorted(grids, key=len, reverse=True)
    if shape[:1] == (count,) and 0 not in shape:
        for grid in [*longest, *[()] * (len(shape) <= 2)]:
            features = shape[1 + len(grid) :]
            if shape[1 : 1 + len(grid)] == grid and (not logits or len(features) == 1):
                return Axes(tuple(range(len(shape))), grid, features)
    rows, pooled = " × ".join(map(str, (count, *longest[0]))), " or one for each sequence,"
    raise ValueError(
        f"downstream must give {rows} rows, as h has,{pooled * bool(longest[0])} not {shape}"
    )
