"""Compiled programs, kept from one run of the command to the next."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

MOST_BYTES = 500 * 10**6
_SHORTEST_SECONDS = "jax_persistent_cache_min_compile_time_secs"
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)': "


def keep_compiled_programs() -> None:
    """JAX's own environment variables come first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rjax")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # JAX warns for each program and then compiles it, where the folder cannot be used.
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        _drop_when_unreadable(folder)
        _trim(folder)
    if _SHORTEST_SECONDS.upper() not in os.environ:
        jax.config.update(_SHORTEST_SECONDS, 0)  # the many quick programs add up


def _drop_when_unreadable(folder: Path) -> None:
    """Remove a damaged entry when JAX warns of it, since JAX never writes over one."""
    show, dropped = warnings.showwarning, set()

    def notice(message: Warning | str, *where: Any, **more: Any) -> None:
        if not (unreadable := re.match(_UNREADABLE, str(message))):
            show(message, *where, **more)
        elif (program := unreadable[1]) not in dropped:  # it names the program, but not the shapes
            dropped.add(program)
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{glob.escape(program)}-*"):
                    entry.unlink(missing_ok=True)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = notice


def _trim(folder: Path) -> None:
    """Remove the entries that were used longest ago, down to `MOST_BYTES`.

    JAX's own bound reads a file for every entry at each write, and stops all writes if one is gone.
    """
    with contextlib.suppress(OSError):  # another run may be trimming too
        entries, total = {entry: entry.stat() for entry in folder.glob("*-cache")}, 0
        for entry in sorted(entries, key=lambda entry: -entries[entry].st_atime):
            if (total := total + entries[entry].st_size) > MOST_BYTES:
                entry.unlink(missing_ok=True)
