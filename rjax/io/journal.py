"""A long job's progress in one file, from which the same job can go on after a kill."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import safetensors.numpy

from rjax.inputs.paths import as_path, writing
from rjax.io.atomic import write_files
from rjax.io.safetensors_files import read_header
from rjax.io.schema import FORMAT, Decoder, Encoder

SECONDS = 60.0


class Journal:
    """With no `path`, it keeps nothing. A file whose `job` differs is written over."""

    def __init__(self, path: Path | None, job: str) -> None:
        self._path, self._job, self._noted = path, f"{FORMAT} {job}", time.monotonic()

    def read(self) -> Any:
        """What was last noted, with NumPy arrays; or None."""
        if self._path is None or not self._path.exists():
            return None
        try:
            metadata, contents = read_header(self._path)
            if metadata["job"] != self._job:
                return None
            decoder = Decoder({}, [])
            decoder.arrays = {name: stored().read() for name, stored in contents.items()}  # pyright: ignore
            return decoder.decode(json.loads(metadata["tree"]))
        except (ValueError, KeyError, safetensors.SafetensorError):
            return None  # it only saves time, so the job starts again

    def note(self, progress: Any, *, now: bool = False) -> None:
        """Save it, if that was not done within the last minute."""
        if self._path is not None and (now or time.monotonic() - self._noted >= SECONDS):
            encoder = Encoder([])
            metadata = {"job": self._job, "tree": json.dumps(encoder.encode(progress))}
            write_files({self._path: safetensors.numpy.save(encoder.arrays, metadata)})
            self._noted = time.monotonic()


class Kept:
    """A folder's journals. They go when the outermost `with` ends well, and else stay to resume."""

    def __init__(self, folder: Any) -> None:
        self._folder, self._paths, self._depth = folder and as_path(folder), set[Path](), 0

    @property
    def outlasts(self) -> bool:
        """Whether more is to be done after the innermost `with`."""
        return self._depth > 1

    def journal(self, name: str, job: Callable[[], str]) -> Journal:
        if not self._folder:
            return Journal(None, "")
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        self._paths.add(self._folder / name)
        return Journal(self._folder / name, job())

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._depth -= 1
        for path in () if failure or self._depth else self._paths:
            path.unlink(missing_ok=True)
