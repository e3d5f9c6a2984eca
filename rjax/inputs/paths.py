"""The paths that users give: local ones, and those of buckets such as gs://bucket/key."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from etils import epath

# One slash will do, since that is what `pathlib.Path("gs://bucket")` keeps of the two.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/+(.*)", re.DOTALL)


def as_path(given: str | os.PathLike[str]) -> Path:
    """Return a `pathlib` path, or for a bucket an `epath` one, which has the same main methods.

    Local paths stay with `pathlib`, as `epath` takes folders under /gs, /s3 and /hf for buckets.
    """
    if not (url := _URL.fullmatch(os.fspath(given))):
        return Path(given)
    if is_bucket(given):
        return cast(Path, given)
    text = f"{url[1].lower()}://{url[2]}"
    try:
        path = epath.Path(text)
    except KeyError:
        raise ValueError(
            f"cannot use {text}: give a local path, or one that starts with gs:// or s3://"
        ) from None
    try:
        path.exists()
    except Exception as error:  # a missing driver, or credentials: each has its own class
        raise OSError(f"cannot reach {text}: {error}") from error
    return cast(Path, path)


def is_bucket(path: object) -> bool:
    return isinstance(path, epath.Path) and "://" in str(path)


def size_of(path: Path) -> int:
    return cast(epath.Path, path).stat().length if is_bucket(path) else path.stat().st_size


def version_of(path: Path) -> tuple[str, int, int]:
    """Return a file's full path, its size and the time of its last change."""
    if is_bucket(path):
        found = cast(epath.Path, path).stat()
        return str(path), found.length, found.mtime
    return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns


def require_folder_of(path: Path, what: str) -> None:
    """Raise unless the file has a folder to go in. A bucket needs none."""
    if not is_bucket(path) and not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {what}: its folder does not exist")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in a failure, where the system would name a draft or no file at all."""
    try:
        yield
    except OSError as error:
        named = type(error)(f"cannot write {path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error
    except Exception as error:  # Orbax and the drivers of buckets have errors of their own
        raise OSError(f"cannot write {path}: {error}") from error
