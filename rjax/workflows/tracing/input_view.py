"""The X of a trace: the user's, or the input, and for tokens each one with its context."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.probes import leading_components
from rjax.inputs.tables import is_text, plain
from rjax.numerics.devices import Tensor, as_floats, beside, kept_where, library_of, product
from rjax.sites.model import Model
from rjax.sites.positions import Grid, Positions, Window, at_columns
from rjax.sites.totals import Totals

# From some rows of a site and an array on their device, to their X there.
View = Callable[[Window, Tensor], Tensor]

_CODE_WIDTH, _TABLE_ROWS, _WIDEST = 96, 8192, 2048


def input_views(model: Model, x: Any) -> dict[str, View | None]:
    """Return each site's view, or None where the inputs have nothing for its rows."""
    inputs, codes = model.inputs, _Codes(model)
    given = None if x is None else np.asarray(plain("x", inputs.passed_to(x) if callable(x) else x))

    @functools.cache
    def view_for(positions: Positions) -> View | None:
        shape, tokens = positions.grid.mask.shape, inputs.tokens
        if given is not None:
            return None if is_text(given) else _array_view(given, positions)
        if tokens is None:
            first = inputs.arguments.first
            rows = positions.grid.mask.size if first.shape[: len(shape)] == shape else len(first)
            widest = max(_WIDEST, *(site.width for site in model.sites.values()))
            return _array_view(first, positions) if first.size <= widest * rows else None
        if positions.grid.is_decoder:
            return functools.partial(
                _token_rows,
                codes,
                positions.grid,
                inputs.arguments.kwargs["decoder_input_ids"],
                inputs.decoder_mask,
            )
        real = (
            inputs.mask if inputs.mask is not None and inputs.mask.shape == tokens.shape else None
        )
        if shape[1:] not in ((), tokens.shape[1:], (tokens.shape[1] + 1,)):
            return None
        return functools.partial(_token_rows, codes, positions.grid, tokens, real)

    views = {name: view_for(site.positions) for name, site in model.sites.items()}
    if given is not None and not any(views.values()):
        shape = next(iter(model.sites.values())).positions.grid.mask.shape
        raise ValueError(
            f"x must be numbers that start with the rows of the layers, {shape}; "
            f"it is {given.dtype} of shape {given.shape}"
        )
    return views


def _array_view(array: np.ndarray, positions: Positions) -> View | None:
    """The array has a row for each position, or where a site has one row, for each sequence."""
    shape = positions.grid.mask.shape
    by_position = array.shape[: len(shape)] == shape
    if not by_position and not (positions.is_single and array.shape[:1] == shape[:1]):
        return None
    table = array.reshape(len(array), positions.grid.size if by_position else 1, -1)
    return _Rows(table, by_position)


class _Rows(NamedTuple):
    table: np.ndarray
    by_position: bool

    def __call__(self, window: Window, like: Tensor) -> Tensor:
        rows = as_floats(self.table[window.index])
        return beside(at_columns(rows, window.places) if self.by_position else rows, like)


def _token_rows(
    codes: "_Codes",
    grid: Grid,
    tokens: np.ndarray,
    mask: np.ndarray | None,
    window: Window,
    like: Tensor,
) -> Tensor:
    """Four codes: the token's, the one before, their mean up to here, and the sequence's mean."""
    ids = tokens[window.index]
    real = np.ones(ids.shape, bool) if mask is None else mask[window.index]
    # With the real tokens first, and no columns but theirs where the model takes any length.
    order = np.argsort(~real, 1, stable=True)[:, : real.sum(1).max() if codes.trims else None]
    ranks, real = real.cumsum(1) - 1, np.take_along_axis(real, order, 1)
    ids, xp = np.where(real, np.take_along_axis(ids, order, 1), 0), library_of(like)
    current = kept_where(real, beside(codes.of(ids), like))
    running = xp.cumulative_sum(current, axis=1) / beside(
        real.cumsum(1).clip(1)[..., None] * 1.0, like
    )
    if grid.mask.ndim == 1:
        is_short = not codes.trims and ids.shape[1] * current.shape[2] <= _WIDEST
        return current.reshape(len(ids), 1, -1) if is_short else running[:, -1:]
    before = xp.concat([0 * current[:, :1], current[:, :-1]], axis=1)
    whole = xp.broadcast_to(running[:, -1:], current.shape)
    rows = xp.concat([current, before, running, whole], axis=2)
    places = window.places - (grid.size - tokens.shape[1])  # −1 is a model's own start
    columns = np.take_along_axis(ranks, places.clip(0), 1).clip(0, ids.shape[1] - 1)
    return kept_where(places >= 0, at_columns(rows, columns))


class _Codes:
    """For each token: its embedding's top components; else one-hot, or for many a random code."""

    def __init__(self, model: Model) -> None:
        self._model, self.trims = model, model.trims

    def of(self, ids: np.ndarray) -> Tensor:
        table, components = self._table
        rows = as_floats(table[beside(ids, table)])
        return rows if components is None else product(rows, components)

    @functools.cached_property
    def _table(self) -> tuple[Tensor, Tensor | None]:
        inputs, table = self._model.inputs, self._model.adapter.embeddings()
        arrays = inputs.arguments.first, inputs.arguments.kwargs.get("decoder_input_ids", 0)
        symbols = int(max(map(np.max, arrays))) + 1
        if table is None or len(table) < symbols:
            if symbols <= _CODE_WIDTH:
                return np.eye(symbols, dtype=np.float32), None
            return np.random.default_rng(0).standard_normal(
                (symbols, _CODE_WIDTH), np.float32
            ), None
        if table.shape[1] <= _CODE_WIDTH:
            return table, None
        some, totals = as_floats(table[:: -(-len(table) // _TABLE_ROWS)]), Totals()
        totals.add({"table": some}, np.ones(len(some), bool), [("table", "table")])
        components = leading_components(
            totals.covariance("table", "table"), min(_CODE_WIDTH, len(some))
        )
        return table, beside(components, some)
