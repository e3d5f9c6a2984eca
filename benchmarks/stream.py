"""A stream beside one of 10 times the rows."""

import concurrent.futures
import multiprocessing
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rjax
from benchmarks.timing import seconds
from tests import systems

K, WIDTHS, LANDMARKS = 16, (8, 256, 8), 256
ROWS, FACTOR = 60_000, 10
_POOL_ROWS, _BATCH_ROWS = 20_000, 1000


class Run(NamedTuple):
    """`seconds` leave out compiling. `peak_bytes` are resident, for the whole process."""

    rows: int
    seconds: float
    peak_bytes: int
    sigma: np.ndarray


class Growth(NamedTuple):
    short: Run
    long: Run

    @property
    def time_ratio(self) -> float:
        return self.long.seconds / self.short.seconds

    @property
    def memory_ratio(self) -> float:
        return self.long.peak_bytes / self.short.peak_bytes


def growth(rows: int = ROWS) -> Growth:
    """Each length in a fresh process. The two repeat the same rows, so they must agree."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        short, long = processes.map(_run, (rows, FACTOR * rows))
    if (difference := np.abs(short.sigma - long.sigma).max()) > 1e-3:
        raise SystemExit(f"the two streams differ by {difference:.1e}")
    return Growth(short, long)


def _run(rows: int) -> Run:
    pool = systems.network(_POOL_ROWS, WIDTHS)

    def batches(count: int) -> Iterator[list[np.ndarray]]:
        # Each batch is new memory, so any that the stream held on to would show.
        for start in range(0, count, _BATCH_ROWS):
            yield [view[start % _POOL_ROWS :][:_BATCH_ROWS].copy() for view in pool]

    results = []

    def route(count: int) -> rjax.Routing:
        options = {"k": K, "ridge": 1e-3, "method": rjax.Nystrom(LANDMARKS)}
        results.append(rjax.route_stream(batches(count), **options))
        return results[-1]

    route(_POOL_ROWS // 2)
    elapsed = seconds(lambda: route(rows))
    if not results[-1].converged:
        raise SystemExit("; ".join(results[-1].problems()))
    return Run(rows, elapsed, _peak_bytes(), np.asarray(results[-1].sigma))


def _peak_bytes() -> int:
    """From Linux. `getrusage` would include the peak of the process that started this one."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def report() -> None:
    found = growth()
    print(f"\nroute_stream, Nyström m={LANDMARKS}, in batches of {_BATCH_ROWS:,}")
    for run in found:
        print(f"  {run.rows:9,} rows  {run.seconds:6.2f} s  {run.peak_bytes / 1e6:6.0f} MB")
    print(f"  {found.time_ratio:.1f}x the time, {found.memory_ratio:.2f}x the memory")
