"""Going on with a trace after a kill, but only with what is provably the same job."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from array_api_compat import is_torch_array

from rjax.causal.experiment import Experiment
from rjax.io.journal import Kept
from rjax.numerics.devices import to_host
from rjax.sites.model import Part
from rjax.workflows.tracing.input_view import View


class Notes:
    """Reports each step of one stage, and now and then saves its `state`."""

    def __init__(
        self, kept: Kept, stage: str, job: Callable[[], str], progress: Callable[[str], None]
    ) -> None:
        self._kept, self._progress = kept, progress
        self._journal = kept.journal(f".rjax-{stage}", job)
        self.state: dict[str, Any] = self._journal.read() or {}

    def __call__(self, line: str) -> None:
        self._journal.note(self.state)
        self._progress(line)

    def finish(self) -> None:
        self._journal.note(self.state, now=self._kept.outlasts)


def job_identity(experiment: Experiment, x: Mapping[str, View | None], asked: Any) -> str:
    """Return a digest of the weights, the data and all that is `asked`.

    A few sequences' layers stand for the model's code. A function y is run on all the sequences.
    """
    model, of_rows = experiment.model, experiment.model.readout.of_rows

    def outputs(part: Part, read: list[str]) -> str:
        run = model.run(part.sequences, read)
        return digest(
            [
                run.y if model.readout.function else run.y[:, -1],
                *(run.rows(site)[:, -1] for site in read),
            ]
        )

    every = np.flatnonzero(model.live) if model.readout.function else np.zeros(0, int)
    found = [y for _, y in model.in_batches(every, lambda part: outputs(part, []))]
    some = model.in_batches(model.inputs.examples(), lambda part: outputs(part, list(model.sites)))
    rows = model.y_read, *(site.positions for site in model.sites.values())
    return digest(
        [
            [model.adapter.weights(), found, [y for _, y in some], asked],
            [model.inputs, of_rows and of_rows.table, experiment.variables],
            [
                [getattr(view, "table", None) for view in x.values()],
                [(p.places, p.real) for p in rows],
            ],
            [experiment.fitted, experiment.tested, experiment.units],
        ]
    )


def digest(value: Any) -> str:
    """Return a hash of arrays and plain values, within any containers."""
    if is_torch_array(value) and value.is_meta:  # offloaded weights, of which nothing is known
        return np.random.default_rng().bytes(16).hex()
    if isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if is_torch_array(value) or isinstance(value, np.ndarray | jax.Array):
        array = np.ascontiguousarray(to_host(value) if is_torch_array(value) else value)
        content = hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
        return f"{array.dtype}{array.shape}{content}"
    name = type(value).__name__
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.items())
    text = " ".join(map(digest, value)) if isinstance(value, list | tuple) else repr(value)
    return hashlib.sha256(f"{name} {text}".encode()).hexdigest()
