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
        """Restore the model of one checkpoint and seed.

        Args:
            step: One of `checkpoints`. None is the last.
            seed: One of `seeds`. None is the first.

        Returns:
            A fresh model, in evaluation mode.
        """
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
    """Load a run that `train` wrote to a directory, finished or not.

    Args:
        directory, build: The same as `train` was given.

    Returns:
        A `Run`, which reads each checkpoint from the directory when it is asked for.

    Example:
        >>> import optax, rjax, tempfile
        >>> from flax import nnx
        >>> build = lambda rngs: nnx.Dict(w=nnx.Param(1.0))
        >>> task = build, lambda key: None, lambda model, batch: model.w**2
        >>> with tempfile.TemporaryDirectory() as path:
        ...     _ = rjax.models.train(*task, optimizer=optax.sgd(0.25), steps=2, directory=path)
        ...     run = rjax.models.load_run(path, build)
        ...     print(run.checkpoints, run.model.w[...])
        [0, 2] 0.25
    """
    store = OnDisk(directory)
    record = store.record()
    return Run(*state.initial(build, record["seeds"]), store, record)


def load_settings(directory: str | os.PathLike) -> dict[str, Any]:
    """Load the settings of a saved run, from which to make `build` for `load_run`.

    Args:
        directory: The same as `train` was given.

    Returns:
        The `settings` that `train` stored.

    Example:
        >>> import optax, rjax, tempfile
        >>> from flax import nnx
        >>> task = lambda rngs: nnx.Dict(w=nnx.Param(1.0)), lambda key: None, lambda m, _: m.w**2
        >>> options = {"optimizer": optax.sgd(0.25), "steps": 1, "settings": {"width": 1}}
        >>> with tempfile.TemporaryDirectory() as path:
        ...     _ = rjax.models.train(*task, directory=path, **options)
        ...     rjax.models.load_settings(path)
        {'width': 1}
    """
    return OnDisk(directory).record()["settings"]
