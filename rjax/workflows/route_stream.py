"""`route_stream`: one pass over batches, which can be killed and resumed."""

import dataclasses
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from rjax.io.checkpoint import Checkpoint, Digest
from rjax.io.store import load, save
from rjax.numerics.checks import require_concrete, require_scalar
from rjax.numerics.control import is_traced
from rjax.routing.diagnostics import announce
from rjax.routing.methods import Method
from rjax.routing.problem import KernelOption, RidgeOption
from rjax.routing.results import Routing
from rjax.routing.route import DEFAULT_KERNEL, checked_ranks
from rjax.routing.streaming.batches import (
    CHUNK_ROWS,
    VIEWS,
    Reader,
    Rows,
    as_rows,
    counting_from,
    length,
)
from rjax.routing.streaming.finish import solve_state
from rjax.routing.streaming.reservoir import sample_size
from rjax.routing.streaming.start import choose, start
from rjax.routing.streaming.state import Choices, State
from rjax.routing.streaming.steps import add_rows

_NOTHING = Digest(0, {})


def route_stream(
    batches: Iterable[Any],
    *,
    sample: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    key: Array | None = None,
) -> Routing:
    """`route` in one pass over a stream, in memory that does not grow with its length.

    Args:
        batches: Each is (x, h, y), (x, h, y, weights), or a dict with those names, which may also
            hold float `covariates`. They may have any number of rows.
        sample: One batch to choose bandwidths and landmarks from, such as `stream.sample` draws.
            None is the first 8,192 rows, or four for each landmark if that is more. If the stream
            turns out unlike it, `converged` is False and a warning says so.
        checkpoint: A file to save to, and to resume from if it exists. The rows that it has had
            are read again and compared, unless `batches.from_row(n)` can skip them.
        checkpoint_seconds: The time between two saves.
        k, kernel, ridge, method, key: As for `route`, but `method=None` is exact only for finite
            features. The default ridge goes by the length of the whole stream.
    """
    ranks, choices = checked_ranks(k), choose(kernel, ridge, method, key)
    require_scalar("checkpoint_seconds", checkpoint_seconds, zero_ok=True)
    sample = None if sample is None else _checked_sample(sample)
    if checkpoint is None:
        reader = Reader(batches)
        state = _start(reader, sample, choices)
        for first, chunk in reader.chunks():
            state = _add(state, chunk, first)
    else:
        state = _fit_and_save(batches, sample, choices, Path(checkpoint), checkpoint_seconds)
    routing = solve_state(state, ranks)
    announce(routing.converged, routing.R, routing.problems)
    return routing


def _checked_sample(sample: Any) -> Rows:
    try:
        return as_rows(sample)
    except ValueError as error:
        raise ValueError(f"sample: {error}") from error


def _start(reader: Reader, sample: Rows | None, choices: Choices) -> State:
    if sample is not None:
        try:
            return start(sample, choices)
        except ValueError as error:
            raise ValueError(f"with this sample, {error}") from error
    head = reader.peek(sample_size(choices.method))
    if head is None:
        raise ValueError("batches has no rows; a generator can be read only once")
    if "weights" in head and not is_traced(head) and np.count_nonzero(head["weights"]) < 2:
        raise ValueError(
            f"the first {length(head):,} rows have too little weight to choose features from; "
            "pass sample=, as drawn by rjax.stream.sample"
        )
    return start(head, choices)


def _add(state: State, chunk: Rows, first: int) -> State:
    # The last chunk of a long stream is padded like the others, so that it compiles nothing.
    with counting_from(first):
        tally = add_rows(state.frame, state.tally, chunk, CHUNK_ROWS if first else None)
    return dataclasses.replace(state, tally=tally)


def _fit_and_save(
    batches: Iterable[Any], sample: Rows | None, choices: Choices, path: Path, seconds: float
) -> State:
    require_concrete("route_stream with a checkpoint", (sample, choices))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save the checkpoint {path}: its folder does not exist")
    sampled = None if sample is None else Digest.of(sample)
    if path.exists():
        now = _load(path, choices, sampled)
        reader = _resume(batches, now, path)
    else:
        reader = Reader(batches)
        now = Checkpoint(_start(reader, sample, choices), sampled, _NOTHING, _NOTHING)

    saved, saved_at = now, time.monotonic()
    for first, chunk in reader.chunks():
        require_concrete("route_stream with a checkpoint", chunk)
        state, last = _add(now.state, chunk, first), Digest.of(chunk, first)
        now = Checkpoint(
            state, sampled, now.seen + last, last if last.rows == CHUNK_ROWS else now.last + last
        )
        if time.monotonic() - saved_at >= seconds:
            save(path, now)
            saved, saved_at = now, time.monotonic()
    if saved is not now:
        save(path, now)
    return now.state


def _load(path: Path, choices: Choices, sampled: Digest | None) -> Checkpoint:
    saved = load(path, kernel=[choices.views[name].kernel for name in VIEWS])
    if not isinstance(saved, Checkpoint):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a checkpoint of route_stream")
    for (option, ours), theirs in zip(
        _by_option(choices).items(), _by_option(saved.state.choices).values(), strict=True
    ):
        if not _are_close(ours, theirs):
            raise _refusal(path, f"another {option}")
    if not (sampled or _NOTHING).matches(saved.sample or _NOTHING):
        raise _refusal(path, "another sample")
    return saved


def _resume(batches: Any, saved: Checkpoint, path: Path) -> Reader:
    """A reader at the checkpoint's place, if the rows before it are those that were added."""
    end, seekable = saved.seen.rows, hasattr(batches, "from_row")
    expected = saved.last if seekable else saved.seen
    first = end - expected.rows
    reader, found = Reader(batches.from_row(first) if seekable else batches, first), _NOTHING
    while rows := reader.take(min(CHUNK_ROWS, end - reader.position)):
        found += Digest.of(rows, first + found.rows)
    if not expected.matches(found):
        raise _refusal(path, f"other data in its first {end:,} rows")
    return reader


def _by_option(choices: Choices) -> dict[str, Any]:
    return {
        "kernel": [choices.views[name].kernel for name in VIEWS],
        "ridge": [choices.views[name].ridge for name in VIEWS],
        "method": choices.method,
        "key": choices.seed,
    }


def _are_close(ours: Any, saved: Any) -> bool:
    """Equal once they are rounded as they were when they were saved."""
    return jax.tree.structure(ours) == jax.tree.structure(saved) and all(
        np.array_equal(np.asarray(a).astype(b.dtype), b)
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(saved), strict=True)
    )


def _refusal(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"the checkpoint {path} was made with {cause}; delete it, or name another file"
    )
