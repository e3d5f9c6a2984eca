"""How much memory a job may use."""

from pathlib import Path
from typing import Any

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def device_bytes(devices: Any) -> int:
    """The memory of each of these devices of this process. CPU devices share the host's."""
    first = next(iter(devices))
    return (first.memory_stats() or {}).get("bytes_limit") or host_bytes() // len(devices)


def host_bytes(memberships: Path = _MEMBERSHIPS, groups: Path = _GROUPS) -> int:
    """The machine's memory, or the limit of a container or a batch job if that is lower."""
    limits = [psutil.virtual_memory().total]
    for line in _read(memberships).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # control groups of version 2, and of version 1
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group[1:])
            texts = (_read(groups / controllers / level / name) for level in (own, *own.parents))
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def free_bytes() -> int:
    """What the machine has free now, and at most `host_bytes`."""
    return min(psutil.virtual_memory().available, host_bytes())


def too_large(job: str, needed: float, available: float, remedy: str) -> MemoryError:
    return MemoryError(
        f"{job} needs about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is "
        f"available; {remedy}"
    )


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
