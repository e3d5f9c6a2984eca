"""What every benchmark needs."""

import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def describe_machine(*packages: str) -> None:
    print(", ".join(f"{name} {version(name)}" for name in packages))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}")
