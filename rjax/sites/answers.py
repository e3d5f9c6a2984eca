"""Answers of several tokens. Each is written after its prompt, in a pass of its own."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from rjax.numerics.devices import Tensor
from rjax.sites.adapter import Edit, Pass
from rjax.sites.inputs import MASK, Arguments, Batch
from rjax.sites.outputs import Answer, OfRows, Readout


def continuations(batch: Batch, readout: Readout) -> list[tuple[Batch, Readout]]:
    """Return the runs whose Ys add up to the readout's: one for each answer, or just this one."""
    if not (answers := readout.of_rows and readout.of_rows.answers):
        return [(batch, readout)]
    longest = max(int(np.sum(each.tokens[batch.rows] >= 0, 1).max()) for each in answers)
    return [
        (
            _continued(batch, each, longest),
            dataclasses.replace(readout, of_rows=OfRows(each.function)),
        )
        for each in answers
    ]


def summed(passes: Sequence[Pass]) -> Pass:
    return _Summed(passes) if passes[1:] else passes[0]


def _continued(batch: Batch, answer: Answer, length: int) -> Batch:
    """Write all of an answer but its last token, and read Y where each of its tokens is due."""
    tokens = np.pad(answer.tokens[batch.rows], ((0, 0), (0, length)), constant_values=-1)
    kwargs, tokens = dict(batch.arguments.kwargs), tokens[:, :length]
    count, has_decoder = len(tokens), "decoder_input_ids" in kwargs
    name = "decoder_input_ids" if has_decoder else "input_ids"
    ends = (
        np.full(count, kwargs[name].shape[1]) if has_decoder else np.count_nonzero(kwargs[MASK], 1)
    )
    columns = ends[:, None] + np.arange(length)
    for key in [name] if has_decoder else list(kwargs):
        kwargs[key] = np.pad(kwargs[key], ((0, 0), (0, length - 1)))
    np.put_along_axis(kwargs[name], columns[:, :-1], tokens[:, :-1].clip(0), 1)
    if not has_decoder:
        np.put_along_axis(kwargs[MASK], columns[:, :-1], tokens[:, 1:] >= 0, 1)
    return batch._replace(
        arguments=Arguments((), kwargs), y_columns=columns - 1, y_real=tokens >= 0
    )


@dataclasses.dataclass(frozen=True)
class _Summed:
    """Passes that agree on the prompt's positions, which are all that sites have."""

    passes: Sequence[Pass]

    @property
    def y(self) -> Tensor:
        return sum(each.y for each in self.passes)

    @property
    def values(self) -> Mapping[str, Tensor]:
        return self.passes[0].values

    def vjp(self, cotangent: Tensor) -> Mapping[str, Tensor]:
        found = [each.vjp(cotangent) for each in self.passes]
        return {layer: sum(each[layer] for each in found) for layer in found[0]}

    def edited(self, edits: Mapping[str, Edit], gradients: Sequence[str], start: int) -> "_Summed":
        return _Summed([each.edited(edits, gradients, start) for each in self.passes])
