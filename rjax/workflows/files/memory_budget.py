"""Whether a job fits in memory, from the headers of its arrays alone."""

import math
from collections.abc import Mapping

import numpy as np

from rjax.io.arrays import Header
from rjax.numerics.memory import too_large
from rjax.routing.options import Exact, make_plan, stream_plan
from rjax.routing.stream import sample_size
from rjax.stats.evaluate_stream import TESTED_ROWS
from rjax.workflows.files.file_rows import row_shape_of
from rjax.workflows.files.settings import Settings

_FLOAT32 = np.dtype(np.float32)
_SURVEY_BYTES = 80  # for each row, while padding or repeats are found
_SAMPLE_COPIES = 8  # in the reservoir, in the solver, and in float64 for the checkpoint


def layers_per_pass(
    headers: Mapping[str, Header], settings: Settings, memory: float, *, stream: bool
) -> int | None:
    """How many layers to stream at once; None to load the arrays. A job too large is refused."""
    rows = math.prod(row_shape_of({name: h.shape for name, h in headers.items()}, settings))
    layer = max(settings.h, key=lambda name: math.prod(headers[name].shape))
    names, options = {"x": settings.x, "h": layer, "y": settings.y}, settings.options
    widths = {role: math.prod(headers[name].shape) // rows for role, name in names.items()}
    job, fitted = f"routing {rows:,} rows of {layer}", rows - rows // 2

    if not stream:
        plan, (scales, ridges) = make_plan(fitted, widths, options), map(len, settings.grid())
        by_ridge, by_layer = plan.shared_bytes(_FLOAT32, widths["h"], len(settings.h), scales)
        # Half of every view is copied when it is split and when it is rounded, and the other half
        # of three at a time. Scores are N × k.
        needed = 2 * sum(header.nbytes for header in headers.values()) + 24 * rows * sum(settings.k)
        needed += sum(headers[name].nbytes for name in names.values())
        needed += plan.working_bytes(_FLOAT32) + ridges * by_ridge + by_layer
        if needed <= memory:
            return None
        finite = all(kernel.feature_count(1) for kernel in options.kernels.values())
        if isinstance(options.method, Exact) and not finite:
            raise too_large(job, needed, memory, "use --method nystrom, which can stream")
        if settings.has_grid:
            raise too_large(job, needed, memory, "without a grid, the file is streamed")
    if settings.has_grid:
        raise ValueError("--stream does not go with a grid of scales or ridges")

    sampled = min(fitted, sample_size(options))
    data = _SAMPLE_COPIES * sampled * sum(widths.values()) * _FLOAT32.itemsize
    data += 48 * min(rows // 2, TESTED_ROWS) * sum(settings.k)
    working = stream_plan(sampled, widths, options).working_bytes(_FLOAT32)
    if _SURVEY_BYTES * rows > memory:
        raise too_large(job, _SURVEY_BYTES * rows, memory, "bring fewer rows")
    if (count := int((min(memory, 2.0**62) - rows) // (data + working))) < 1:
        remedy = (
            "use --method nystrom with fewer --landmarks"
            if working > data
            else "bring fewer columns"
        )
        raise too_large(job, data + working + rows, memory, remedy)
    return count
