"""Writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from rjax.inputs.paths import is_bucket, writing


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place first, and move them in only when all are written."""
    drafts = {path: path.parent / f".{secrets.token_hex(8)}.part" for path in contents}
    try:
        for path, draft in drafts.items():
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, so it cannot be written as a file")
            with writing(path), draft.open("wb") as file:
                file.write(contents[path])
                if not is_bucket(path):
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(path)
    except BaseException:
        for draft in drafts.values():
            with contextlib.suppress(Exception):  # the first error is the one to tell
                draft.unlink()
        raise
