"""Which axes of a layer are its sequences, its positions and its features."""

import math
from typing import NamedTuple

from rjax.numerics.devices import Tensor, library_of

Shape = tuple[int, ...]
EXAMPLES = 3  # an axis of sequences shows by how it differs between this many and one fewer


class Axes(NamedTuple):
    """How a layer's value becomes rows, (sequences, positions, width).

    Attributes:
        order: The value's axes: that of the sequences, those of the positions, and the features.
            The first may hold the positions too, flattened.
        positions, features: Their sizes, in the example.
    """

    order: tuple[int, ...]
    positions: Shape
    features: Shape

    @property
    def width(self) -> int:
        return math.prod(self.features)

    def rows(self, value: Tensor, count: int) -> Tensor:
        return library_of(value).permute_dims(value, self.order).reshape(count, -1, self.width)

    def restored(self, rows: Tensor, like: Tensor) -> Tensor:
        """Undo `rows`."""
        shaped = rows.reshape(tuple(like.shape[axis] for axis in self.order))
        return library_of(rows).permute_dims(shaped, tuple(map(self.order.index, range(like.ndim))))

    def along(self, length: int) -> "Axes":
        """Among several axes of positions, keep the one of this length; the rest are features."""
        is_flattened = len(self.order) == len(self.positions) + len(self.features)
        if len(self.positions) < 2 or length not in self.positions or is_flattened:
            return self
        place = self.positions.index(length)
        axis, others = self.order[1 + place], self.positions[:place] + self.positions[place + 1 :]
        order = self.order[0], axis, *(other for other in self.order[1:] if other != axis)
        return Axes(order, (length,), others + self.features)


def leading_axes(shape: Shape) -> Axes:
    """Return the axes of a value that starts with its sequences, and ends with its features."""
    return Axes(tuple(range(len(shape))), shape[1:-1], shape[1:][-1:])


def axes_between(name: str, fewer: Shape, shape: Shape, *, channels_first: bool = False) -> Axes:
    """Return a layer's axes, from its shapes for `EXAMPLES` − 1 sequences and for `EXAMPLES`."""
    grown = [
        axis for axis, sizes in enumerate(zip(fewer, shape, strict=False)) if len({*sizes}) > 1
    ]
    axis = grown[0] if len(grown) == 1 and len(fewer) == len(shape) else None
    if axis is None or fewer[axis] * EXAMPLES != shape[axis] * (EXAMPLES - 1):
        raise ValueError(
            f"the layer {name!r} has no axis of sequences: its shape is {fewer} for "
            f"{EXAMPLES - 1} of them, and {shape} for {EXAMPLES}"
        )
    others = [other for other in range(len(shape)) if other != axis]
    others = others[1:] + others[:1] if channels_first else others
    sizes, flattened = tuple(shape[other] for other in others), shape[axis] // EXAMPLES
    return Axes((axis, *others), (flattened,) * (flattened > 1) + sizes[:-1], sizes[-1:])


def shape_of(name: str, value: object) -> Shape:
    if not (shape := getattr(value, "shape", ())):
        raise ValueError(
            f"{name} must be one array with rows, not a {type(value).__name__}; one call, one step "
            "of a scan or one part of a tuple is 'name[i]'"
        )
    return tuple(shape)
