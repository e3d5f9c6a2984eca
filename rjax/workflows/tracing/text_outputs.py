"""What the command's `--y` means: logits, their entropy, a difference of two, an embedding."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from rjax.io.pretrained import Pooling, Pretrained
from rjax.io.texts import Table
from rjax.numerics.devices import Tensor, beside, kept_where, library_of
from rjax.sites.inputs import Batch
from rjax.sites.outputs import OfRows
from rjax.sites.positions import at_columns

DEFAULT = "logits"


def output_for(
    what: str, loaded: Pretrained, table: Table, rows: Sequence[int]
) -> str | OfRows | None:
    """Return `y` for `trace`. What names none of those is a layer."""
    splits = splits_of(what)
    if loaded.pooling is not None:
        if what == "entropy" or splits:
            raise ValueError(f"--y {what} needs logits, and an embedder has none; name a layer")
        return (
            OfRows(functools.partial(_pooled, loaded.pooling), pools=True)
            if what == DEFAULT
            else what
        )
    if not splits:
        return {DEFAULT: None, "entropy": OfRows(_entropy, 1)}.get(what, what)
    found = [[_logit(side, loaded, table, rows) for side in pair] for pair in splits]
    found = [pair for pair in found if all(side is not None for side in pair)]
    if len(found) != 1:
        known = (
            "single tokens" if loaded.labels is None else f"classes ({', '.join(loaded.labels)})"
        )
        raise ValueError(f"--y {what} must be A-B, for two {known}, or two columns that hold them")
    pairs = np.stack([np.broadcast_to(side, len(rows)) for side in found[0]], 1)  # pyright: ignore

    def difference(logits: Tensor, batch: Batch) -> Tensor:
        a, b = (logits[np.arange(len(logits)), :, places] for places in pairs[batch.rows].T)
        return (a - b)[..., None]

    return OfRows(difference, 1, table=None if (pairs == pairs[0]).all() else pairs)


def splits_of(what: str) -> list[tuple[str, str]]:
    """Return each way to read it as A-B."""
    return [(what[: m.start()], what[m.end() :]) for m in re.finditer("[-,]", what)]


def _entropy(logits: Tensor, batch: Batch) -> Tensor:
    logs = logits.log_softmax(-1).clamp(min=-1e4)  # so that a masked logit adds 0
    return -(logs.exp() * logs).sum(-1, True)


def _pooled(pooling: Pooling, states: Tensor, batch: Batch) -> Tensor:
    real, xp = np.asarray(batch.y_real), library_of(states)
    counts = real.sum(1, keepdims=True)
    if pooling.mode == "mean":
        pooled = xp.sum(kept_where(real, states), axis=1, keepdims=True) / beside(
            counts[..., None], states
        )
    elif pooling.mode == "max":
        pooled = xp.max(
            xp.where(beside(real[..., None], states), states, -np.inf), axis=1, keepdims=True
        )
    else:
        pooled = at_columns(states, (counts - 1) * (pooling.mode == "lasttoken"))
    return (
        pooled / xp.linalg.vector_norm(pooled, axis=-1, keepdims=True)
        if pooling.normalized
        else pooled
    )


def _logit(
    name: str, loaded: Pretrained, table: Table, rows: Sequence[int]
) -> int | np.ndarray | None:
    """Return the place of a class or a token among the logits, or one for each row; else None."""

    @functools.cache
    def place(word: str) -> int | None:
        if (labels := loaded.labels) is not None:
            known = {str(i): i for i in labels.values()} | {
                n.casefold(): i for n, i in labels.items()
            }
            return known.get(word.strip().casefold())
        spellings = loaded.tokenizer([f" {word.strip()}", word.strip()], add_special_tokens=False)
        return next((ids[0] for ids in spellings["input_ids"] if len(ids) == 1), None)

    if not table.has(name):
        return place(name) if name.strip() else None
    cells = table.cells(name)
    for row in (row for row in rows if place(cells[row]) is None):
        raise ValueError(
            f"in line {table.lines[row]}, {name} is {cells[row]!r}, which is not one logit"
        )
    return np.array([place(cells[row]) for row in rows])
