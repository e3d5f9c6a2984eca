"""The default X of a trace: the input, and for tokens each one with its context."""

from collections.abc import Callable

import numpy as np

from rjax.inputs.tables import is_text
from rjax.stats.principal import pca
from rjax.workflows.networks.traced_model import TracedModel

# From some sequences, and the number of positions that they were run with, to their flat rows.
View = Callable[[np.ndarray, int], np.ndarray]

_CODE_WIDTH, _TABLE_ROWS, _WIDEST = 96, 8192, 2048


def input_view(model: TracedModel, x: object) -> View:
    if x is not None:
        given = model.by_row("x", x)
        if given.shape[: model.real.ndim] != model.real.shape or is_text(given):
            raise ValueError(
                f"x must be numbers that start with the rows of the layers, {model.real.shape}; "
                f"it is {given.dtype} of shape {given.shape}"
            )
        return _by_position(np.asarray(given), model)
    first = model.data.first
    if first.dtype.kind in "iu" and first.ndim <= 2 and first.min() >= 0:
        return _token_view(first.reshape(len(first), -1), model)
    given = model.by_row("x", lambda *args, **kwargs: first)
    if given.shape[: model.real.ndim] != model.real.shape:
        raise ValueError(f"the inputs have no row for each of the layers', {model.shape}; give x")
    return _by_position(given, model)


def _by_position(array: np.ndarray, model: TracedModel) -> View:
    rows = array.reshape(len(array), model.real[0].size, -1)
    return lambda index, positions: rows[index, :positions].reshape(-1, rows.shape[-1])


def _token_view(tokens: np.ndarray, model: TracedModel) -> View:
    """Four codes: the token's, the one before, their mean up to here, and the sequence's mean."""
    codes, mask = _codes(int(tokens.max()) + 1, model.instrument.embeddings), model.data.mask
    has_mask = mask is not None and mask.shape == tokens.shape
    if len(model.shape) > 2 or () < model.shape[1:] < tokens.shape[1:]:
        raise ValueError(f"the tokens have no position for each row, {model.shape}; give x")

    def view(index: np.ndarray, positions: int) -> np.ndarray:
        real = (np.asarray(mask)[index] if has_mask else np.ones(tokens[index].shape, bool))[
            ..., None
        ]
        own = codes[tokens[index]] * real
        running = own.cumsum(1) / real.cumsum(1).clip(1).astype(np.float32)
        if len(model.shape) == 1:
            return own.reshape(len(index), -1) if own[0].size <= _WIDEST else running[:, -1]
        before = np.pad(own, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        rows = np.concatenate(
            [own, before, running, np.broadcast_to(running[:, -1:], own.shape)], 2
        )
        rows = np.pad(rows, ((0, 0), (model.shape[1] - rows.shape[1], 0), (0, 0)))  # for BOS
        if model.places is not None:
            return rows[np.arange(len(index)), model.places[index]]
        return rows[:, :positions].reshape(-1, rows.shape[-1])

    return view


def _codes(symbols: int, embeddings: np.ndarray | None) -> np.ndarray:
    """For each token: its embedding's top components; else one-hot, or for many a random code."""
    if embeddings is not None and embeddings.shape[1] > _CODE_WIDTH:
        some = embeddings[:: -(-len(embeddings) // _TABLE_ROWS)]
        embeddings = np.asarray(
            pca(some, k=min(_CODE_WIDTH, len(some))).scores(embeddings[:symbols])
        )
    if embeddings is not None:
        return embeddings
    if symbols <= _CODE_WIDTH:
        return np.eye(symbols, dtype=np.float32)
    return np.random.default_rng(0).standard_normal((symbols, _CODE_WIDTH), np.float32)
