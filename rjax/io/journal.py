"""A long job's progress in one file, from which the same job can go on after a kill."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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

    def note(self, progress: Any) -> None:
        """Save it, if that was not done within the last minute."""
        if self._path is not None and time.monotonic() - self._noted >= SECONDS:
            encoder = Encoder([])
            metadata = {"job": self._job, "tree": json.dumps(encoder.encode(progress))}
            write_files({self._path: safetensors.numpy.save(encoder.arrays, metadata)})
            self._noted = time.monotonic()


@contextlib.contextmanager
def journals_in(folder: Any, names: Sequence[str]) -> Iterator[list[Path | None]]:
    """Paths for journals, which go after a success, and stay after a failure to resume from."""
    if folder is None:
        yield [None] * len(names)
        return
    with writing(folder := as_path(folder)):
        folder.mkdir(parents=True, exist_ok=True)
    yield [folder / name for name in names]
    for name in names:
        (folder / name).unlink(missing_ok=True)
