"""The result of training."""

import os
from typing import Any, NamedTuple

import jax
import numpy as np

from rjax.models import state
from rjax.models.checkpoints import InMemory, OnDisk


class Log(NamedTuple):
    """One entry of the log, with a value for each seed. `print` shows it on one line."""

    step: int
    steps: int
    metrics: dict[str, np.ndarray]
    optimum: float | None

    def __str__(self) -> str:
        parts = [f"step {self.step:,} of {self.steps:,}"]
        for name, values in self.metrics.items():
            parts.append(f"{name} {' '.join(f'{value:.4g}' for value in values)}")
            if name == "loss" and self.optimum is not None:
                parts[-1] += f" (optimum {self.optimum:.4g})"
        return ", ".join(parts)


class Run:
    """Trained models, their checkpoints and their log.

    Attributes:
        seeds: One for each model.
        steps: The steps at which the log has an entry.
        history: For "loss" and each metric, an array of shape (seeds, entries).
        optimum: The least possible loss, if it was given.
        checkpoints: The steps that `at` can return; 0 is the untrained model.
        settings: What was stored with the run.
    """

    def __init__(
        self, graph: Any, like: state.State, store: InMemory | OnDisk, record: dict[str, Any]
    ) -> None:
        self._graph, self._like, self._store = graph, like._replace(optimizer=None), store
        self.seeds: list[int] = record["seeds"]
        self.steps = np.array(record["steps"], int)
        self.history = {name: np.array(log).T for name, log in record["history"].items()}
        self.optimum: float | None = record["optimum"]
        self.checkpoints = store.steps()
        self.settings: dict[str, Any] = record["settings"]

    def __repr__(self) -> str:
        last = {name: log[:, -1] for name, log in self.history.items()}
        return f"Run({Log(self.checkpoints[-1], self.checkpoints[-1], last, self.optimum)})"

    @property
    def model(self) -> Any:
        """The last model of the first seed."""
        return self.at()

    def at(self, step: int | None = None, *, seed: int | None = None) -> Any:
        """A fresh model, in evaluation mode. By default the last step and the first seed."""
        if step is not None and step not in self.checkpoints:
            raise ValueError(f"step {step} has no checkpoint; these do: {self.checkpoints}")
        if seed is not None and seed not in self.seeds:
            raise ValueError(f"seed {seed} is not one of {self.seeds}")
        arrays = self._store.arrays(self.checkpoints[-1] if step is None else step)
        index = 0 if seed is None else self.seeds.index(seed)
        chosen = jax.tree.map(lambda leaf: leaf[index], state.from_arrays(arrays, self._like))
        model = state.merge(self._graph, chosen)
        model.eval()
        return model


def load_run(directory: str | os.PathLike, build: state.Build) -> Run:
    """A run that `train` wrote, finished or not. `build` is the function that it was given."""
    store = OnDisk(directory)
    record = store.record()
    return Run(*state.initial(build, record["seeds"]), store, record)


def load_settings(directory: str | os.PathLike) -> dict[str, Any]:
    """The `settings` that `train` stored, from which to make `build` for `load_run`."""
    return OnDisk(directory).record()["settings"]
