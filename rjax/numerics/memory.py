"""How much memory a job may use."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    """What a version of control groups calls its files, and the cache that it gives up at need."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


_BY_CONTROLLER = {
    # Above `memory.high` a job is not killed, but it is slowed until it hardly moves.
    "": _Names(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    "memory": _Names(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def device_bytes(devices: Any) -> int:
    """What is still free on the fullest of these devices. CPU devices share the host's memory.

    The processes of a cluster must cut a job alike, so there it is all of a device's memory.
    """
    stats, alone = [device.memory_stats() or {} for device in devices], jax.process_count() == 1
    if all(each.get("bytes_limit") for each in stats):
        return max(1, min(s["bytes_limit"] - alone * s.get("bytes_in_use", 0) for s in stats))
    return max(1, (free_bytes() if alone else host_bytes()) // len(devices))


def host_bytes() -> int:
    """The machine's memory, or the limit of a container or a batch job if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits_and_use())])


def free_bytes() -> int:
    """What is still free of `host_bytes`, counting cached files as free."""
    left = (limit - used for limit, used in _limits_and_use())
    return max(0, min(psutil.virtual_memory().available, host_bytes(), *left))


def too_large(job: str, needed: float, available: float, remedy: str) -> MemoryError:
    return MemoryError(
        f"{job} needs about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is "
        f"available; {remedy}"
    )


def _limits_and_use() -> Iterator[tuple[int, int]]:
    """Yield the limit and the bytes in use of each control group that bounds this process."""
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if names := _BY_CONTROLLER.get(controllers):
            own = Path(group[1:])
            for folder in (_GROUPS / controllers / level for level in (own, *own.parents)):
                texts = (_read(folder / name) for name in names.limits)
                if limits := [int(text) for text in texts if text.isdecimal()]:
                    yield min(limits), _in_use(folder, names)


def _in_use(folder: Path, names: _Names) -> int:
    counts = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    cache = sum(int(counts.get(name, 0)) for name in names.reclaimable)
    return max(0, int(_read(folder / names.usage) or 0) - cache)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
