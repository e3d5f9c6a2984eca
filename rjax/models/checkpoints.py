"""Stores for a run's checkpoints: in memory, or in a folder through Orbax."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rjax.inputs.paths import as_path, is_bucket, writing

FORMAT = 1
_PREFIX = "step"

Arrays = dict[str, np.ndarray]


class InMemory:
    def __init__(self) -> None:
        self._saved: dict[int, Arrays] = {}

    def steps(self) -> list[int]:
        return sorted(self._saved)

    def save(self, step: int, arrays: Arrays, record: dict[str, Any]) -> None:
        self._saved[step] = {n: a for n, a in arrays.items() if not n.startswith("optimizer")}

    def arrays(self, step: int) -> Arrays:
        return self._saved[step]


class OnDisk:
    """Checkpoints in a folder: the state in `step_N/arrays`, log and settings in `step_N/record`.

    Orbax renames a step into place when it is whole, or in a bucket marks it as whole, so a kill
    leaves the earlier ones intact. In a cluster every process calls `save`, and the first writes.
    """

    def __init__(self, directory: str | os.PathLike) -> None:
        path = as_path(directory)
        self._in_bucket = is_bucket(path)
        if self._in_bucket and not str(path).startswith("gs://"):
            raise ValueError(f"directory must be local or start with gs://, not be {path}")
        self.directory = path if self._in_bucket else path.absolute()

    def steps(self) -> list[int]:
        numbers = (p.name.removeprefix(f"{_PREFIX}_") for p in self.directory.glob(f"{_PREFIX}_*"))
        steps = sorted(int(number) for number in numbers if number.isdecimal())
        return [step for step in steps if not self._is_unfinished(step)]

    def save(self, step: int, arrays: Arrays, record: dict[str, Any]) -> None:
        ocp = _orbax()
        parts = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays),
            record=ocp.args.JsonSave({"format": FORMAT} | record),
        )
        with (
            writing(self._path(step)),
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as writer,
        ):
            writer.save(self._path(step), parts, force=self._is_unfinished(step))

    def arrays(self, step: int) -> Arrays:
        return self._read(step, arrays=_orbax().args.PyTreeRestore())["arrays"]

    def record(self) -> dict[str, Any]:
        """Return the log and the settings that were saved with the last step."""
        if not (steps := self.steps()):
            raise FileNotFoundError(f"{self.directory} has no checkpoints")
        record = self._read(steps[-1], record=_orbax().args.JsonRestore())["record"]
        if record.get("format") != FORMAT:
            raise ValueError(
                f"{self.directory} has format {record.get('format')}, and this rjax reads {FORMAT}"
            )
        return record

    def _read(self, step: int, **parts: Any) -> Any:
        ocp = _orbax()
        # One process of a cluster may read by itself, without waiting for the others.
        own = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
        try:
            handler = ocp.CompositeCheckpointHandler()
            with ocp.Checkpointer(handler, multiprocessing_options=alone) as reader:
                return reader.restore(self._path(step), ocp.args.Composite(**parts))
        except Exception as error:  # Orbax raises plain `Exception` for a damaged array
            raise ValueError(
                f"cannot read {self._path(step)}; move it away to go on from the step before "
                f"({error})"
            ) from error

    def _is_unfinished(self, step: int) -> bool:
        """In a bucket, a save that is killed leaves its files under the step's own name."""
        return self._in_bucket and not _orbax().utils.is_checkpoint_finalized(self._path(step))

    def _path(self, step: int) -> Path:
        return self.directory / f"{_PREFIX}_{step}"


def _orbax() -> Any:
    import orbax.checkpoint  # seconds to load, which a run in memory should not wait for

    return orbax.checkpoint
