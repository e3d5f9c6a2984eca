"""Writing files so that a reader sees the old content or the new, never a part."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place first, and move them in only when all are written."""
    drafts = {path: path.with_name(f".{secrets.token_hex(8)}.part") for path in contents}
    try:
        for path, draft in drafts.items():
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, so it cannot be written as a file")
            with draft.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
