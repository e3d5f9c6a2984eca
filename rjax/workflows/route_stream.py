"""`route_stream`: one pass over batches, which can be killed and resumed."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from rjax.inputs.arguments import checked_ranks, require_concrete, require_scalar
from rjax.inputs.batches import CHUNK_ROWS, Arrays, Reader, Seen, as_batch, length
from rjax.inputs.paths import as_path, require_folder_of
from rjax.io.checkpoint import Checkpoint, Digest
from rjax.io.store import load, save
from rjax.numerics.backend import is_traced
from rjax.routing.definition import with_padding
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    RidgeOption,
    checked_options,
)
from rjax.routing.stream import State, add_batch, finalize, sample_size, start

_NOTHING = Digest(0, {})
_SAVE_SECONDS = 60.0


def route_stream(
    batches: Iterable[Any],
    *,
    sample: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = _SAVE_SECONDS,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    key: Array | None = None,
) -> Any:
    """`route` in one pass over a stream, in memory that does not grow with its length.

    Args:
        batches: Each is (x, h, y), (x, h, y, weights), or a dict with those names, which may also
            hold a `mask` and float `covariates`. They may have any number of rows or sequences.
            `h` and `y` may each be a dict of views, which share the pass and the work on X. With
            `gradients` for each `h`, beside `y` or in its place, there is a causal routing.
        sample: One batch to choose bandwidths and landmarks from, such as `stream.sample` draws.
            None is the first 8,192 rows, or four for each landmark if that is more. If the stream
            turns out unlike it, `converged` is False and a warning says so.
        checkpoint: A file, local or in a bucket, to save to and to resume from if it exists. The
            rows that it has had are read again and compared, unless `batches.from_row(n)` can skip
            them.
        checkpoint_seconds: The time between two saves.
        k, kernel, ridge, method, key: As for `route`, but `method=None` is exact only for finite
            features. The default ridge goes by the length of the whole stream.

    Returns:
        A `Routing`; or if `h` or `y` is a dict of views, one for each (h name, y name). A view
        that is not in a dict is named "h" or "y". A causal routing has the y name "gradients".

    Example:
        >>> import numpy as np, rjax
        >>> parts = np.random.default_rng(0).normal(size=(4, 100, 2))
        >>> batches = ({"x": x, "h": {"a": x, "b": x[:, 0]}, "y": x[:, 1]} for x in parts)
        >>> found = rjax.route_stream(batches, k=1, kernel=rjax.Linear(), ridge=0)
        >>> {names: round(float(r.tau[0]), 1) for names, r in found.items()}
        {('a', 'y'): 1.0, ('b', 'y'): 0.0}
    """
    ranks, options = checked_ranks(k), checked_options(kernel, ridge, method, key)
    require_scalar("checkpoint_seconds", checkpoint_seconds, zero_ok=True)
    seen = Seen()
    try:
        sample = None if sample is None else as_batch(sample, seen)
    except ValueError as error:
        raise ValueError(f"sample: {error}") from error
    path = None if checkpoint is None else as_path(checkpoint)
    seen.padding = 0
    found = finalize(fold_stream(batches, sample, options, path, checkpoint_seconds, seen), k=ranks)
    if not is_traced(seen.padding) and not seen.padding:
        return found
    if isinstance(found, dict):
        return {names: with_padding(each, seen.padding) for names, each in found.items()}
    return with_padding(found, seen.padding)


def fold_stream(
    batches: Iterable[Any],
    sample: Arrays | None,
    options: Options,
    path: Path | None,
    seconds: float = _SAVE_SECONDS,
    seen: Seen | None = None,
) -> State:
    """The state after all batches. With a `path`, it starts from what is saved there, and saves."""
    sampled, seen = None, seen or Seen()
    if path is not None:
        require_concrete("route_stream with a checkpoint", (sample, options))
        require_folder_of(path, f"the checkpoint {path}")
        sampled = None if sample is None else Digest.of(sample)
    if path is not None and path.exists():
        now = _load(path, options, sampled)
        reader = _resume(batches, now, path, seen)
    else:
        reader = Reader(batches, seen=seen)
        now = Checkpoint(_start(reader, sample, options, seen), sampled, _NOTHING, _NOTHING)

    saved, saved_at = now, time.monotonic()
    for first, chunk in reader.chunks():
        # The last chunk of a long stream is padded like the others, so that it compiles nothing.
        state, last = add_batch(now.state, chunk, first, CHUNK_ROWS if first else None), _NOTHING
        if path is not None:
            require_concrete("route_stream with a checkpoint", chunk)
            last = Digest.of(chunk, first)
        recent = last if last.rows == CHUNK_ROWS else now.last + last
        now = Checkpoint(state, sampled, now.seen + last, recent)
        if path is not None and time.monotonic() - saved_at >= seconds:
            save(path, now)
            saved, saved_at = now, time.monotonic()
    if path is not None and saved is not now:
        save(path, now)
    return now.state


def _start(reader: Reader, sample: Arrays | None, options: Options, seen: Seen) -> State:
    if sample is not None:
        reader.peek(1)  # for the names of its columns
        try:
            return start(sample, options, seen.columns)
        except ValueError as error:
            raise ValueError(f"with this sample, {error}") from error
    head = reader.peek(sample_size(options))
    if head is None:
        raise ValueError("batches has no rows; a generator can be read only once")
    if "weights" in head and not is_traced(head) and np.count_nonzero(head["weights"]) < 2:
        raise ValueError(
            f"the first {length(head):,} rows have too little weight to choose features from; "
            "pass sample=, as drawn by rjax.stream.sample"
        )
    return start(head, options, seen.columns)


def _load(path: Path, options: Options, sampled: Digest | None) -> Checkpoint:
    saved = load(path, kernel=[options.kernels[role] for role in "xhy"])
    if not isinstance(saved, Checkpoint):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a checkpoint of route_stream")
    fields = {"kernel": "kernels", "ridge": "ridges", "method": "method", "key": "seed"}
    for option, field in fields.items():
        if not _are_close(getattr(options, field), getattr(saved.state.frame.options, field)):
            raise _refusal(path, f"another {option}")
    if not (sampled or _NOTHING).matches(saved.sample or _NOTHING):
        raise _refusal(path, "another sample")
    return saved


def _resume(batches: Any, saved: Checkpoint, path: Path, seen: Seen) -> Reader:
    """A reader at the checkpoint's place, if the rows before it are those that were added."""
    end, seekable = saved.seen.rows, hasattr(batches, "from_row")
    expected = saved.last if seekable else saved.seen
    first, seen.columns = end - expected.rows, saved.state.frame.columns
    reader, found = Reader(batches.from_row(first) if seekable else batches, first, seen), _NOTHING
    while rows := reader.take(min(CHUNK_ROWS, end - reader.position)):
        found += Digest.of(rows, first + found.rows)
    if not expected.matches(found):
        raise _refusal(path, f"other data in its first {end:,} rows")
    return reader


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
