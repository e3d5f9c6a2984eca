"""A transformer as stages that read one stream and write to it, whose edges can be told apart.

A stage is the input, a block's attention, its MLP, or the output. Its sources are the parts that
write, and its targets those that read. What is linear in it is done here, in any array library.
The model itself computes only what lies between a stage's targets and its sources.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rjax.numerics.devices import Tensor, as_floats, beside, library_of, product, to_host
from rjax.sites.inputs import Batch
from rjax.sites.names import OUTPUT
from rjax.sites.outputs import Readout

INPUT = "input"
_LARGE, _SMALL = 1e3, 1e-3  # inputs that show a normalisation's scale, and its ε


class Norm(NamedTuple):
    """A layer norm, or if it is not `centered` an RMS norm."""

    scale: np.ndarray
    shift: np.ndarray
    centered: bool
    epsilon: float

    @staticmethod
    def of(function: Callable[[np.ndarray], Tensor], width: int) -> "Norm":
        """Read the parameters off a few values, since each library stores them differently."""
        signs = np.resize([1.0, -1.0], width)
        signs = (signs - signs.mean()) / signs.std()
        probes = np.stack([0 * signs, _LARGE * signs, _SMALL * signs, _LARGE * np.ones(width)])
        shift, *others = to_host(function(probes.astype(np.float32))).astype(float)
        large, small, constant = others - shift
        epsilon = _SMALL**2 * ((large @ large / (small @ large)) ** 2 - 1)
        centered = bool(np.linalg.norm(constant) < np.linalg.norm(large) / 2)
        return Norm(large / signs, shift, centered, max(float(epsilon), 1e-12))

    def __call__(self, stream: Tensor) -> Tensor:
        rows = self.standard(stream)[0]
        return rows * beside(self.scale, rows) + beside(self.shift, rows)

    def standard(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows before the scale and shift, and what they were divided by."""
        xp, stream = library_of(stream), self.centre(stream)
        size = xp.sqrt(xp.mean(stream * stream, axis=-1, keepdims=True) + self.epsilon)
        return stream / size, size

    def centre(self, rows: Tensor) -> Tensor:
        return rows - library_of(rows).mean(rows, axis=-1, keepdims=True) if self.centered else rows

    def pushed(self, stream: Tensor, changes: Tensor) -> Tensor:
        """Return the Jacobian at a stream times some changes."""
        return self.projected(stream, changes) * beside(self.scale, changes)

    def pulled(self, stream: Tensor, gradients: Tensor) -> Tensor:
        return self.projected(stream, gradients * beside(self.scale, gradients))

    def projected(self, stream: Tensor, vectors: Tensor) -> Tensor:
        """Apply the Jacobian of `standard`, which is symmetric."""
        rows, size = self.standard(stream)
        along = library_of(rows).mean(vectors * rows, axis=-1, keepdims=True)
        return (self.centre(vectors) - rows * along) / size


class Linear(NamedTuple):
    """`weights` are (outputs, inputs)."""

    weights: Tensor
    bias: Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """Streams are (sequences, positions, width). Values by target or by source have those first.

    Attributes:
        seen: How many of the network's sources its targets read.
        is_parallel: Whether it reads the same stream as the stage before it.
        write_norm, stream_norm: The stream s becomes stream_norm(s + write_norm(the write)).
    """

    sources: Sequence[str]
    targets: Sequence[str]
    seen: int = 0
    is_parallel: bool = False
    write_norm: Norm | None = None
    stream_norm: Norm | None = None

    def read(self, stream: Tensor) -> Tensor:
        """Return what all the targets make of a stream."""
        return stream[None]

    def read_each(self, streams: Tensor, targets: np.ndarray) -> Tensor:
        """Return what some targets make of a stream of their own."""
        return streams

    def gradient(self, point: "Gradient") -> Tensor:
        """Return the gradient in the stream through all the targets together."""
        return point.gradient[0]

    def gradients(self, points: Sequence["Gradient"]) -> Tensor:
        """Return the gradient in the stream through each target alone, summed over some runs."""
        return sum(point.gradient for point in points)

    def write(self, outputs: Tensor) -> Tensor:
        """Return what all the sources add to the stream."""
        return outputs[0]

    def writes(self, changes: Tensor, sources: np.ndarray | slice = slice(None)) -> Tensor:
        """Return how changes in the outputs of some sources change what each writes."""
        return changes

    def unwritten(self, gradient: Tensor) -> Tensor:
        """Return the gradient in each source's output, from that in the write."""
        return gradient[None]


class Gradient(NamedTuple):
    """At one stage of a run: the stream, what the targets `read`, and the gradient in that."""

    stream: Tensor
    read: Tensor
    gradient: Tensor


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Stage):
    """Its targets are all queries, all keys, and all values. Heads that share keys get copies.

    Attributes:
        weights, offsets: From the standardised stream to each target: (targets, its width, width).
        out, bias: From each head to the stream: (heads, its width, width).
    """

    norm: Norm | None
    weights: Tensor
    offsets: Tensor
    out: Tensor
    bias: Tensor

    @staticmethod
    def of(
        heads: Sequence[str], norm: Norm | None, reads: Sequence[Linear], out: Linear
    ) -> "Attention":
        """`reads` make the queries, the keys and the values."""
        xp, width = library_of(out.weights), out.weights.shape[1] // len(heads)

        def for_each_head(array: Tensor) -> Tensor:
            array = as_floats(array).reshape(len(array) // width, width, -1)
            return array[beside(np.arange(len(heads)) * len(array) // len(heads), array)]

        weights, offsets = (
            xp.concat(list(map(for_each_head, each))) for each in zip(*reads, strict=True)
        )
        if norm is not None:
            offsets = offsets + product(weights, norm.shift[:, None])
            weights = norm.centre(weights * beside(norm.scale, weights))
        return Attention(
            heads,
            [f"{head}.{part}" for part in "qkv" for head in heads],
            norm=norm,
            weights=weights,
            offsets=offsets[:, None, None, :, 0],
            out=out.weights.T.reshape(len(heads), width, -1),
            bias=out.bias,
        )

    def read(self, stream: Tensor) -> Tensor:
        found = _fanned_out(self._standard(stream), self.weights)
        return found + beside(self.offsets, found)

    def read_each(self, streams: Tensor, targets: np.ndarray) -> Tensor:
        chosen = beside(targets, self.weights)
        found = _each(self._standard(streams), self.weights[chosen].mT)
        return found + beside(self.offsets[chosen], found)

    def gradient(self, point: Gradient) -> Tensor:
        found = _fanned_in(point.gradient, self.weights)
        return found if self.norm is None else self.norm.projected(point.stream, found)

    def gradients(self, points: Sequence[Gradient]) -> Tensor:
        if self.norm is None:
            return _each(sum(point.gradient for point in points), self.weights)
        # The norm's Jacobian is a division and a term of rank one, so all runs share one product.
        xp = library_of(points[0].stream)
        rows, sizes = zip(*(self.norm.standard(point.stream) for point in points), strict=True)
        scaled = [point.gradient / size for point, size in zip(points, sizes, strict=True)]
        offsets = beside(self.offsets, rows[0])
        along = [
            xp.sum(g * (p.read - offsets), axis=-1) for g, p in zip(scaled, points, strict=True)
        ]
        shares = xp.moveaxis(xp.stack(along, axis=-1), 0, 2) / rows[0].shape[-1]
        found = _each(sum(scaled), self.weights)
        return found - xp.moveaxis(product(shares, xp.stack(rows, axis=2)), 2, 0)

    def write(self, outputs: Tensor) -> Tensor:
        return _fanned_in(outputs, self.out) + beside(self.bias, outputs)

    def writes(self, changes: Tensor, sources: np.ndarray | slice = slice(None)) -> Tensor:
        chosen = sources if isinstance(sources, slice) else beside(sources, self.out)
        return _each(changes, self.out[chosen])

    def unwritten(self, gradient: Tensor) -> Tensor:
        return _fanned_out(gradient, self.out)

    def _standard(self, streams: Tensor) -> Tensor:
        return streams if self.norm is None else self.norm.standard(streams)[0]


class Parts(Protocol):
    """The model's own share of the work on one batch. Both functions can be differentiated."""

    @property
    def embedded(self) -> Tensor:
        """The stream before the first block."""
        ...

    def outputs(self, stage: int, read: Tensor) -> Tensor:
        """Return the outputs of a stage's sources, from what its targets read."""
        ...

    def y(self, stream: Tensor) -> Tensor:
        """Return Y, from the stream after the last block."""
        ...


@dataclasses.dataclass(frozen=True, eq=False)
class Wiring:
    """The stages of a network. Its edges are numbered by target, and then by source.

    Attributes:
        parts: Gives the model's own share of the work on a batch.
    """

    stages: Sequence[Stage]
    is_causal: bool
    parts: Callable[[Batch, Readout], Parts]

    @functools.cached_property
    def sources(self) -> list[str]:
        return [name for stage in self.stages for name in stage.sources]

    @functools.cached_property
    def targets(self) -> list[str]:
        return [name for stage in self.stages for name in stage.targets]

    @functools.cached_property
    def source_starts(self) -> np.ndarray:
        """The number of each stage's first source."""
        return np.cumsum([0, *(len(stage.sources) for stage in self.stages)])

    @functools.cached_property
    def target_starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(stage.targets) for stage in self.stages)])

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """(2, edges): the number of each one's source, and of its target."""
        seen = np.array([stage.seen for stage in self.stages for _ in stage.targets])
        return np.array((np.arange(seen.max()) < seen[:, None]).nonzero()[::-1], np.int32)

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """For each target, the source that it leads to. The output has a number after them all."""
        each = zip(self.stages, self.source_starts, strict=False)
        return np.concatenate(
            [start + np.arange(len(s.targets)) % max(len(s.sources), 1) for s, start in each]
        )

    @property
    def is_additive(self) -> bool:
        return all(s.write_norm is None and s.stream_norm is None for s in self.stages)

    def number_of(self, edge: Sequence[str]) -> int:
        """Return the number of an edge that is given as (source, target)."""
        source, target = edge if isinstance(edge, tuple | list) and len(edge) == 2 else ("", "")
        if source in self.sources and target in self.targets:
            ends = self.sources.index(source), self.targets.index(target)
            for number in np.flatnonzero(np.equal(ends, self.edges.T).all(1)):
                return int(number)
        raise ValueError(f"{edge!r} is no edge; one is {(self.sources[0], self.targets[0])}")

    def connected(self, edges: np.ndarray) -> np.ndarray:
        """Return those of some edges that lie on a path from the input to the output."""
        sources, targets = self.edges[:, edges]
        heads, ends = self.owners[targets], np.zeros((2, len(self.sources) + 1), bool)
        ends[0, 0] = ends[1, -1] = True
        for _ in self.stages:
            ends[0, heads[ends[0, sources]]] = ends[1, sources[ends[1, heads]]] = True
        return edges[ends[0, sources] & ends[1, heads]]


def stages_of(blocks: Sequence[tuple[Attention, Stage]]) -> list[Stage]:
    """Put the input before each block's attention and MLP, and the output after them."""
    stages, seen = [Stage([INPUT], [])], 1
    for attention, mlp in blocks:
        after = seen + len(attention.sources)
        stages.append(dataclasses.replace(attention, seen=seen))
        stages.append(dataclasses.replace(mlp, seen=seen if mlp.is_parallel else after))
        seen = after + 1
    return [*stages, Stage([], [OUTPUT], seen)]


def side_by_side(values: Tensor) -> Tensor:
    """Turn (heads, sequences, positions, width) into the one wide array that a model has."""
    return library_of(values).moveaxis(values, 0, 2).reshape(*values.shape[1:3], -1)


def by_head(values: Tensor, heads: int) -> Tensor:
    return library_of(values).moveaxis(values.reshape(*values.shape[:2], heads, -1), 2, 0)


def _fanned_out(stream: Tensor, matrices: Tensor) -> Tensor:
    return by_head(product(stream, matrices.reshape(-1, stream.shape[-1]).T), len(matrices))


def _fanned_in(values: Tensor, matrices: Tensor) -> Tensor:
    return product(side_by_side(values), matrices.reshape(-1, matrices.shape[-1]))


def _each(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each of (count, sequences, positions, width) by a matrix of its own."""
    flat = rows.reshape(len(rows), -1, rows.shape[-1])
    return product(flat, matrices).reshape(*rows.shape[:-1], -1)
