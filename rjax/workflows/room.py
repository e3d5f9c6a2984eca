"""Whether a job fits in memory, from the headers of its arrays alone."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rjax.io.arrays import Header
from rjax.numerics.memory import too_large
from rjax.routing.methods import Exact
from rjax.routing.plan import ViewShape, make_plan
from rjax.routing.streaming.reservoir import sample_size
from rjax.routing.streaming.start import stream_plan
from rjax.stats.evaluate_stream import TESTED_ROWS
from rjax.workflows.dataset import row_shape_of
from rjax.workflows.settings import Settings

_FLOAT32 = np.dtype(np.float32)
_SAMPLE_COPIES = 8  # in the reservoir, on the device, and in float64 for the checkpoint


class Need(NamedTuple):
    """Bytes for the rows, and for the solver."""

    data: int
    working: int


def must_stream(
    headers: Mapping[str, Header], settings: Settings, memory: float, *, asked: bool
) -> bool:
    """Whether to stream. A job that fits in neither way is refused."""
    rows = math.prod(row_shape_of({name: h.shape for name, h in headers.items()}, settings))
    if not asked:
        need, layer = max(((_loaded(headers, settings, h, rows), h) for h in settings.h), key=_size)
        if sum(need) <= memory:
            return False
        finite = all(kernel.feature_count(1) is not None for kernel in settings.kernels())
        if isinstance(settings.method, Exact) and not finite:
            raise _refusal(rows, layer, need, memory, "use --method nystrom, which can stream")
        if settings.has_grid:
            raise _refusal(rows, layer, need, memory, "without a grid, the file is streamed")
    if settings.has_grid:
        raise ValueError("--stream does not go with a grid of scales or ridges")
    need, layer = max(((_streamed(headers, settings, h, rows), h) for h in settings.h), key=_size)
    if sum(need) > memory:
        fewer = "use --method nystrom with fewer --landmarks"
        remedy = fewer if need.working > need.data else "bring fewer columns"
        raise _refusal(rows, layer, need, memory, remedy)
    return True


def _loaded(headers: Mapping[str, Header], settings: Settings, layer: str, rows: int) -> Need:
    views = _shapes(headers, settings, layer, rows)
    held = sum(header.nbytes for header in headers.values())
    # Half of every view is copied when it is split and when it goes to the device, and the other
    # half of three at a time. Scores are N × k.
    data = 2 * held + sum(headers[view.name].nbytes for view in views) + 24 * rows * sum(settings.k)
    plan = make_plan(rows - rows // 2, views, settings.method)
    scales, ridges = map(len, settings.grid())
    shared = sum(plan.shared_bytes(_FLOAT32, views[1].width, len(settings.h), scales, ridges))
    is_sweep = settings.has_grid or len(settings.h) > 1
    return Need(data, plan.working_bytes(_FLOAT32) + is_sweep * shared)


def _streamed(headers: Mapping[str, Header], settings: Settings, layer: str, rows: int) -> Need:
    views = _shapes(headers, settings, layer, rows)
    sampled = min(rows - rows // 2, sample_size(settings.method))
    data = _SAMPLE_COPIES * sampled * sum(view.width for view in views) * _FLOAT32.itemsize
    data += 48 * min(rows // 2, TESTED_ROWS) * sum(settings.k)
    return Need(data, stream_plan(sampled, views, settings.method).working_bytes(_FLOAT32))


def _shapes(
    headers: Mapping[str, Header], settings: Settings, layer: str, rows: int
) -> list[ViewShape]:
    return [
        ViewShape(name, kernel, math.prod(headers[name].shape) // rows, settings.unregularized)
        for name, kernel in zip((settings.x, layer, settings.y), settings.kernels(), strict=True)
    ]


def _size(job: tuple[Need, str]) -> int:
    return sum(job[0])


def _refusal(rows: int, layer: str, need: Need, memory: float, remedy: str) -> MemoryError:
    return too_large(f"routing {rows:,} rows of {layer}", sum(need), memory, remedy)
