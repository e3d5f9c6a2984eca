"""What the command's `--y` means: logits, their entropy, a difference of two, an embedding."""

import functools
import re

import numpy as np

from rjax.io.pretrained import Pooling, Pretrained
from rjax.io.texts import Table
from rjax.numerics.devices import Tensor, beside, kept_where, library_of
from rjax.sites.inputs import Batch
from rjax.sites.outputs import OfRows
from rjax.sites.positions import at_columns
from rjax.workflows.tracing.text_answers import Spellings, side_of

DEFAULT = "logits"


def output_for(what: str, loaded: Pretrained) -> str | OfRows | None:
    """Return `y` for `trace`, if it is no answer. What names none of those is a layer."""
    if loaded.pooling is None:
        return {DEFAULT: None, "entropy": OfRows(_entropy, 1)}.get(what, what)
    if what == "entropy":
        raise ValueError("--y entropy needs logits, and an embedder has none; name a layer")
    return (
        OfRows(functools.partial(_pooled, loaded.pooling), pools=True) if what == DEFAULT else what
    )


def sides_of(what: str, answer: str | None, loaded: Pretrained, table: Table) -> list[Spellings]:
    """Return the answer, or both sides of A-B; or none, if Y is something else."""
    ways = [(answer,)] if answer else splits_of(what)
    if ways and loaded.pooling is not None:
        raise ValueError("an answer needs logits, and an embedder has none; name a layer in --y")
    found, errors = [], []
    for names in ways:
        try:
            found.append([side_of(name, loaded, table) for name in names])
        except ValueError as error:
            errors.append(error)
    if len(found) > 1:  # a dash may be part of a column's name, or of a word
        plain = [pair for pair in found if all(table.has(s.name) or s.longest == 1 for s in pair)]
        found = plain or [pair for pair in found if what[len(pair[0].name)] == ","]
    if ways and len(found) != 1:
        cause = (
            errors[0] if len(errors) == len(ways) else "it can be split in several ways; write A,B"
        )
        raise ValueError(f"--answer: {cause}" if answer else f"--y {what} must be A-B, but {cause}")
    return found[0] if ways else []


def splits_of(what: str) -> list[tuple[str, str]]:
    """Return each way to read it as A,B, and then as A-B."""
    marks = sorted(re.finditer("[,-]", what), key=lambda mark: mark[0] != ",")
    return [(what[: mark.start()], what[mark.end() :]) for mark in marks]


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
