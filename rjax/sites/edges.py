"""Running a transformer edge by edge, on a batch of inputs and their counterfactuals.

Each target may read its own mix of the two runs' sources. Where a norm lies in the stream, as in
BERT, or on a write, as in Gemma 2, it is applied to each target's mix.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rjax.numerics.devices import Tensor, beside, library_of, product, pullback, to_host
from rjax.sites.answers import continuations
from rjax.sites.architectures import no_circuit
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model
from rjax.sites.names import OUTPUT
from rjax.sites.wiring import Gradient, Stage, Wiring

_UNLIKE = 1e-3, 5e-2  # of Y's size, in float32 and in half precision


class Step(NamedTuple):
    """One stage of a run: the `stream` that it reads, and that `after` it.

    Attributes:
        write, total: What its write's norm takes, and what that of the stream does.
        pull: From a gradient in the `outputs` to one in what was `read`.
    """

    stream: Tensor
    read: Tensor
    outputs: Tensor
    write: Tensor
    total: Tensor
    after: Tensor
    pull: Callable[[Tensor], Tensor] | None = None


class PairedRun:
    """The runs of some sequences and of their counterfactuals, from the first column that differs.

    An answer of several tokens is written after a copy of each sequence.

    Attributes:
        index: The sequence of each row of the batch.
        start: The columns before this are the same in all runs, and are computed once.
        intact, other: The steps of the two runs. The last one's outputs are Y.
    """

    def __init__(self, model: Model, wiring: Wiring, index: np.ndarray, against: Inputs) -> None:
        self.wiring = wiring
        ours, theirs = (
            continuations(model.batch(index, inputs), model.readout) for inputs in (None, against)
        )
        self._parts, self.index = [wiring.parts(*each) for each in ours], np.tile(index, len(ours))
        self._xp = xp = library_of(self._parts[0].embedded)
        embedded = xp.concat([parts.embedded for parts in self._parts])
        changed = xp.concat([wiring.parts(*each).embedded for each in theirs])

        self.start, self._before = 0, []
        whole = self._run(embedded)
        if wiring.is_causal:
            self.start = int(to_host(xp.any(changed != embedded, axis=(0, 2))).argmax())
        self._before = [step.read[..., : self.start, :] for step in whole]
        self.intact = [Step(*(array[..., self.start :, :] for array in s[:-1])) for s in whole]
        self.intact[-1] = self.intact[-1]._replace(outputs=whole[-1].outputs)
        self.other = self._run(changed[:, self.start :])
        self.y, self.other_y = self.intact[-1].outputs, self.other[-1].outputs

    @property
    def changes(self) -> list[Tensor]:
        """How the outputs of each stage's sources change from the inputs to the counterfactuals."""
        return [
            new.outputs - old.outputs
            for new, old in zip(self.other[:-1], self.intact, strict=False)
        ]

    def between(self, shares: np.ndarray) -> list[Step]:
        """Run with each sequence's embedding its share of the way to the other, for gradients."""
        start, end = self.intact[0].after, self.other[0].after
        return self._run(start + beside(shares[:, None, None], start) * (end - start), True)

    def gradients(self, steps: Sequence[Step], cotangent: Tensor) -> list[Gradient]:
        """Return for each stage the gradient of ⟨cotangent, y⟩ in what it reads."""
        found, flow, waiting = [], 0, 0
        for stage, step in zip(self.wiring.stages[:0:-1], steps[:0:-1], strict=True):
            assert step.pull is not None
            if stage.sources:
                flow, cotangent = _pulled(stage, step, flow)
                cotangent = stage.unwritten(cotangent)
            found.append(Gradient(step.stream, step.read, step.pull(cotangent)))
            flow, waiting = flow + waiting, stage.gradient(found[-1])
            if not stage.is_parallel:
                flow, waiting = flow + waiting, 0
        return [Gradient(None, None, None), *found[::-1]]

    def scores(
        self, shares: Sequence[np.ndarray], cotangent: Tensor, changes: Sequence[Tensor]
    ) -> Tensor:
        """Return g·Δ for each edge, with g averaged over runs `between` the two.

        `changes` are of each stage's outputs, (sources, sequences, positions, parts, width). The
        result is (sequences, positions, edges, parts).
        """
        xp, wiring, (_, count, length, parts, _) = self._xp, self.wiring, changes[0].shape
        flat = (change.reshape(len(change), count * length, parts, -1) for change in changes)
        writes = xp.concat(
            [
                xp.moveaxis(s.writes(each), 0, 1)
                for s, each in zip(wiring.stages, flat, strict=False)
            ],
            axis=1,
        )

        def at(share: np.ndarray) -> tuple[list[Step], list[Gradient]]:
            steps = self.between(share)
            return [step._replace(pull=None) for step in steps], self.gradients(steps, cotangent)

        groups = [shares] if wiring.is_additive else [[share] for share in shares]
        total: Tensor = sum(
            self._products([at(share) for share in group], writes) for group in groups
        )
        return total.reshape(count, length, -1, parts) / len(shares)

    def through(
        self, steps: Sequence[Step], gradients: Sequence[Gradient], edge: int
    ) -> tuple[Tensor, Tensor]:
        """Return the output of an edge's source, and the gradient in it through that edge alone."""
        wiring, (source, target) = self.wiring, self.wiring.edges[:, edge].tolist()
        first = int(np.searchsorted(wiring.source_starts, source, "right")) - 1
        last = int(np.searchsorted(wiring.target_starts, target, "right")) - 1
        flow = wiring.stages[last].gradients([gradients[last]])[target - wiring.target_starts[last]]
        written = flow
        for number in range(last - 1, first - 1, -1):
            stage = wiring.stages[number]
            flow, written = _pulled(stage, steps[number], flow)
        place = source - int(wiring.source_starts[first])
        return steps[first].outputs[place], wiring.stages[first].unwritten(written)[place]

    def y_with(self, edges: np.ndarray) -> Tensor:
        """Return Y when only these edges carry the inputs, and all others the counterfactuals."""
        wiring, xp = self.wiring, self._xp
        sources, targets = wiring.edges[:, wiring.connected(edges)]
        # What each source that is still read writes, less its write for the counterfactuals.
        moved = {0: self.intact[0].after - self.other[0].after}
        for number, (stage, other) in enumerate(zip(wiring.stages, self.other, strict=True)):
            first, end = wiring.target_starts[number : number + 2]
            if not (is_here := (first <= targets) & (targets < end)).any():
                continue
            readers, rows = np.unique(targets[is_here] - first, return_inverse=True)
            mixes = np.zeros((len(readers), len(wiring.sources)), np.float32)
            mixes[rows, sources[is_here]] = 1
            read = stage.read_each(other.stream + self._mixed(number, mixes, moved), readers)
            order = np.arange(len(stage.targets))
            order[readers] = len(order) + np.arange(len(readers))
            outputs = self._outputs(number, xp.concat([other.read, read])[beside(order, read)])
            if not stage.sources:
                return outputs
            chosen = np.unique(readers % len(stage.sources))
            writes = stage.writes((outputs - other.outputs)[beside(chosen, read)], chosen)
            moved |= zip((wiring.source_starts[number] + chosen).tolist(), writes, strict=True)
        return self.other_y

    def _mixed(self, number: int, mixes: np.ndarray, moved: Mapping[int, Tensor]) -> Tensor:
        """Return how far the streams of a stage's readers are from the counterfactual one."""
        wiring, shape = self.wiring, (len(mixes), *moved[0].shape)

        def written(start: int, stop: int) -> Tensor:
            if not len(used := start + np.flatnonzero(mixes[:, start:stop].any(0))):
                return 0
            writes = self._xp.stack([moved[each] for each in used.tolist()]).reshape(len(used), -1)
            return product(beside(mixes[:, used], writes), writes).reshape(shape)

        if wiring.is_additive:
            return written(0, len(wiring.sources))
        change = 0
        for earlier, stage, step in zip(range(number), wiring.stages, self.other, strict=False):
            write = written(*wiring.source_starts[earlier : earlier + 2])
            if stage.write_norm is not None:
                write = stage.write_norm(step.write + write) - stage.write_norm(step.write)
            change = change + write
            if stage.stream_norm is not None:
                change = stage.stream_norm(step.total + change) - step.after
        return change

    def _products(
        self, runs: Sequence[tuple[list[Step], list[Gradient]]], writes: Tensor
    ) -> Tensor:
        """`writes` are (rows, sources, parts, width). Norms on their way are the first run's."""
        xp, found, (rows, _, parts, width) = self._xp, [], writes.shape
        for number, stage in list(enumerate(self.wiring.stages))[1:]:
            gradients = stage.gradients([points[number] for _, points in runs])
            gradients = xp.moveaxis(gradients.reshape(-1, rows, width), 0, 1)
            seen = writes[:, : stage.seen].reshape(rows, -1, width)
            found.append(product(gradients, seen.mT).reshape(rows, -1, parts))
            step, (first, end) = runs[0][0][number], self.wiring.source_starts[number : number + 2]
            norms = (stage.write_norm, step.write, first), (stage.stream_norm, step.total, 0)
            for norm, stream, start in (each for each in norms if each[0] is not None):
                pushed = norm.pushed(stream.reshape(rows, 1, 1, width), writes[:, start:end])  # pyright: ignore[reportOptionalMemberAccess]
                writes = xp.concat([writes[:, :start], pushed, writes[:, end:]], axis=1)
        return xp.concat(found, axis=1)

    def _run(self, stream: Tensor, gradients: bool = False) -> list[Step]:
        steps = [Step(stream, stream, stream[None], stream, stream, stream)]
        for number, stage in list(enumerate(self.wiring.stages))[1:]:
            seen = steps[-1].stream if stage.is_parallel else stream
            read, function = stage.read(seen), functools.partial(self._outputs, number)
            outputs, pull = pullback(function, read) if gradients else (function(read), None)
            write = total = stream
            if stage.sources:
                write = stage.write(outputs)
                total = stream + (write if stage.write_norm is None else stage.write_norm(write))
                stream = total if stage.stream_norm is None else stage.stream_norm(total)
            steps.append(Step(seen, read, outputs, write, total, stream, pull))
        return steps

    def _outputs(self, number: int, read: Tensor) -> Tensor:
        """Let the model compute a stage, or Y. Only an MLP does without the earlier columns."""
        xp, stage = library_of(read), self.wiring.stages[number]
        start = 0 if stage.targets == stage.sources else self.start
        read = xp.concat([self._before[number], read], axis=2) if start else read
        size = read.shape[1] // len(self._parts)
        pairs = [(p, read[:, n * size : (n + 1) * size]) for n, p in enumerate(self._parts)]
        if not stage.sources:
            return sum(parts.y(each[0]) for parts, each in pairs)
        found = [parts.outputs(number, each)[:, :, start:] for parts, each in pairs]
        return xp.concat(found, axis=1) if found[1:] else found[0]


def checked_wiring(model: Model, network: object) -> Wiring:
    """Return a model's wiring, if running by that gives what the model does."""
    if model.readout.source != OUTPUT:
        raise ValueError("a circuit ends in the model's output, so y cannot be a layer")
    if model.inputs.has_decoder:
        raise no_circuit(network, "it has an encoder and a decoder, and so two streams")
    index = model.inputs.examples()[:2]
    wiring = model.adapter.wiring(model.inputs.example())  # pyright: ignore[reportAttributeAccessIssue]
    run = model.run(index, ())
    try:
        found = to_host(PairedRun(model, wiring, index, model.inputs).y)
    except (RuntimeError, TypeError) as error:
        raise no_circuit(network, f"its parts do not run one by one ({error!s:.200})") from error
    found, wanted = (y[run.y_window.real] for y in (found, to_host(run.y)))
    is_half = model.adapter.place_of(next(iter(model.sites.values())).layer).dtype.itemsize < 4
    found, wanted = (np.nan_to_num(y, neginf=0) for y in (found, wanted))
    if not np.linalg.norm(found - wanted) <= _UNLIKE[is_half] * max(np.linalg.norm(wanted), 1e-2):
        raise no_circuit(network, "its heads and MLPs, added up as in those, give another output")
    return wiring


def _pulled(stage: Stage, step: Step, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient in the stream before a stage and in its write, from that after it."""
    flow = flow if stage.stream_norm is None else stage.stream_norm.pulled(step.total, flow)
    return flow, flow if stage.write_norm is None else stage.write_norm.pulled(step.write, flow)
