"""Views, mask, weights, groups and covariates, checked once and gathered as `Rows`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from rjax.inputs import categories, tables
from rjax.inputs.arguments import Valid, all_of, as_numbers, compute_dtype, require
from rjax.inputs.sequences import Layout, flatten, layout_of
from rjax.inputs.tables import Names
from rjax.inputs.views import (
    SHIFTABLE,
    Expected,
    checked_view,
    in_numbers,
    require_entries,
    require_finite,
)
from rjax.numerics.backend import compiled, evaluate_now, is_traced, placed, take, xp
from rjax.numerics.derivatives import nan_gradient_unless
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import (
    Axes,
    RowSplit,
    find_split,
    max_across,
    on_shards,
    part_count,
    sum_across,
)

T = TypeVar("T")


@pytree
class Rows:
    """Aligned views by name, each (N, d) and less its origin, with their weights as given.

    `groups` are codes below `group_count`, and `valid` is False if a traced value was bad. `split`
    is how the rows lie on a mesh. Inside `on_devices` the arrays are one device's part, and `axes`
    is set; `len` and the methods still cover all rows. If each device got all of them,
    `gathered_from` is how they lay. `layout` leads back to the user's arrays, and `labels` names
    the views that are compared as labels.
    """

    views: dict[str, Array]
    origins: dict[str, Array | None]
    weights: Array | None
    covariates: Array | None
    groups: Any
    valid: Valid
    dtype: np.dtype = static()
    group_count: int = static(default=0)
    split: RowSplit | None = static(default=None)
    axes: Axes = static(default=())
    gathered_from: RowSplit | None = static(default=None)
    names: dict[str, Names | None] = dataclasses.field(default_factory=dict)
    layout: Layout | None = None
    labels: tuple[str, ...] = static(default=())

    def __len__(self) -> int:
        return len(next(iter(self.views.values()))) * part_count(self.axes)

    @property
    def padding(self) -> Array | None:
        """How many of the user's rows were taken for padding, with no mask to say so."""
        return None if self.layout is None else self.layout.found

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def only(self, **renamed: str) -> Self:
        """Some views under new names, without the groups and the layout: `only(h="hs[2]")`."""
        by_view = {
            field: {new: getattr(self, field).get(old) for new, old in renamed.items()}
            for field in ("views", "origins", "names")
        }
        labels = tuple(new for new, old in renamed.items() if old in self.labels)
        return self.but(**by_view, labels=labels, groups=None, group_count=0, layout=None)

    def with_view(
        self, name: str, view: Array, origin: Array | None = None, names: Names | None = None
    ) -> Self:
        views, origins = self.views | {name: view}, self.origins | {name: origin}
        split = find_split((list(views.values()), self.weights, self.covariates))
        return self.but(views=views, origins=origins, names=self.names | {name: names}, split=split)

    def take(self, index: Array | np.ndarray) -> Self:
        aligned = {n: getattr(self, n) for n in ("views", "weights", "covariates", "groups")}
        return self.but(**_taken((aligned, index)), layout=None)

    def shares(self) -> Array | None:
        """The weights, summing to 1; None if they are equal."""
        return normalize(self.weights, self.dtype, self.axes)

    def all_shares(self) -> Array:
        return row_shares(self.weights, len(self), self.dtype, self.axes)

    def counted(self) -> Array | int:
        """The number of rows that the weights stand for: their sum, but at least those present."""
        if self.weights is None:
            return len(self)
        present = xp.sum(self.weights != 0, dtype=self.weights.dtype)
        return xp.maximum(*sum_across((_present(self.weights).sum(), present), self.axes))

    def guarded(self, valid: Valid = True) -> Self:
        """If a traced value was bad, the gradient of every view is NaN, and never a plausible 0."""
        return self.but(views=nan_gradient_unless(self.valid & valid, self.views))

    def on_devices(self, fit: Callable[..., T], *shared: Any, whole: bool = False) -> T:
        """`fit(rows, *shared)`, with each device passing over its own rows. Call it under `jit`.

        `fit` must return nothing aligned with the rows, unless every device gets them `whole`.
        """
        if self.split is None:
            return fit(self, *shared)

        def on_part(axes: Axes, aligned: dict[str, Any], rest: Self, *shared: Any) -> T:
            return fit(rest.but(**aligned, split=None, axes=axes), *shared)

        aligned = {"views": self.views, "weights": self.weights, "covariates": self.covariates}
        rest = self.but(**dict.fromkeys(aligned), groups=None, layout=None)
        rest = rest.but(gathered_from=self.split if whole and self.split.axes else None)
        split = self.split.whole() if whole else self.split
        return on_shards(on_part, split, aligned, rest, *shared)


def checked_rows(views: Mapping[str, Any], expected: Mapping[str, Expected], **given: Any) -> Rows:
    """Check everything about the rows that can be checked before solving; see `checked_apart`."""
    rows, valid = checked_apart(views, expected, **given)
    return rows.but(valid=rows.valid & all_of(valid.values()))


def checked_apart(
    views: Mapping[str, Any],
    expected: Mapping[str, Expected],
    *,
    mask: Any = None,
    weights: Any = None,
    covariates: Any = None,
    groups: Any = None,
    dtype: np.dtype | None = None,
    to_fit: bool = True,
    first_row: int | None = None,
    keep_padding: bool = False,
) -> tuple[Rows, dict[str, Valid]]:
    """The checked rows, and apart from their `valid`, that of each view.

    Rows `to_fit` need a spread that the dtype can square. With `first_row` they are a part of a
    stream, or only to be scored: they may be few or weightless, nothing is taken for padding, and
    errors count rows from that number. `mask` may be the `Layout` of an earlier fit. With
    `keep_padding`, padding stays, with weight 0.
    """
    tables.require_same_order(
        {**views, "weights": weights, "covariates": covariates, "groups": groups}
    )
    arrays, names = {}, {}
    for name, data in views.items():
        array, wanted = tables.plain(name, data), expected[name]
        is_new = wanted.width is None and wanted.names is None
        names[name] = tables.names_in([data], [array]) if is_new else wanted.names
        arrays[name] = in_numbers(name, data, array, dataclasses.replace(wanted, names=names[name]))
    arrays, layout, valid = _laid_out(arrays, mask, groups, guess=first_row is None)
    if not isinstance(mask, Layout) and not keep_padding and not find_split(arrays):
        layout = layout.dropping()
    if first_row is None and layout.count < 2:
        kind = "rows" if layout.count == layout.size else "real rows"
        first = next(iter(arrays))
        raise ValueError(f"{first} has {layout.count} {kind}; a correlation needs at least 2")

    if weights is not None:
        weights = as_numbers("weights", layout.rows_of("weights", weights, each_sequence=True))
    dtype = compute_dtype(*arrays.values(), weights) if dtype is None else dtype
    weights, weights_valid = checked_weights(weights, layout, dtype, first_row)
    covariates, covariates_valid = checked_covariates(covariates, layout, dtype)
    codes, group_count, groups_valid = categories.groups_in(layout, groups)
    valid &= weights_valid & covariates_valid & groups_valid
    checked, origins, by_view = {}, {}, {}
    for name, array in arrays.items():
        array = layout.rows_of(name, array)
        found = checked_view(name, array, expected[name], dtype if to_fit else None, first_row or 0)
        checked[name], origins[name], by_view[name] = found

    aligned = checked, weights, covariates
    if layout.count < layout.size:  # only now, so that errors count rows as they were given
        given = aligned, layout.places()
        aligned = _taken(given) if is_traced(aligned) else evaluate_now(_taken, given)
    checked, weights, covariates = aligned
    split = find_split((list(checked.values()), weights, covariates))
    rows = Rows(checked, origins, weights, covariates, codes, valid, dtype, group_count, split)
    labels = tuple(name for name in views if expected[name].labels)
    return rows.but(names=names, layout=layout, labels=labels), by_view


def _laid_out(
    arrays: Mapping[str, Any], mask: Any, groups: Any, *, guess: bool
) -> tuple[dict, Layout, Valid]:
    if isinstance(mask, Layout):
        flat, shape = flatten(
            arrays, np.broadcast_to(0, mask.shape) if _start_with(arrays, mask.shape) else None
        )
        if math.prod(shape) != mask.size:
            raise ValueError(
                f"{next(iter(flat))} has {math.prod(shape)} rows, but h has {mask.size}"
            )
        return flat, dataclasses.replace(mask, shape=shape), True
    flat, shape = flatten(arrays, mask)
    if mask is None and groups is not None and len(shape) == 1:
        groups = categories.group_codes(groups, shape[0])[0]
    return flat, *layout_of(flat if guess else {}, shape, mask, groups)


def _start_with(arrays: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    return all(array.shape[: len(shape)] == shape for array in arrays.values())


def _taken(given: tuple[Any, Any]) -> Any:
    return jax.tree.map(lambda array: take(array, given[1]), given[0])


def checked_weights(
    weights: Any, layout: Layout, dtype: np.dtype, first_row: int | None
) -> tuple[Array | None, Valid]:
    """A weight for each row as given, which is 0 for padding that is not to be dropped."""
    mask = layout.mask if layout.count == layout.size else None
    if weights is None and mask is None:
        return None, True
    if weights is not None and weights.shape != (layout.size,):
        raise ValueError(f"weights must have shape {layout.shape}, not {weights.shape}")

    def masked(given: tuple[Any, Any]) -> Array:
        own, real = (None if each is None else each.astype(dtype) for each in given)
        return real if own is None else own if real is None else own * real  # pyright: ignore

    with np.errstate(over="ignore"):
        given = weights, mask
        cast = masked(given) if is_traced(weights) else evaluate_now(masked, given)
    start = first_row or 0
    valid = require_finite("weights", cast, start)
    valid &= require_entries("weights", cast, start, "a negative value", _is_not_negative)
    if first_row is None:
        problem = "mask leaves no rows" if weights is None else "weights are all zero"
        valid &= require(evaluate_now(lambda each: each.any(), cast), problem)
    return placed(cast), valid


def checked_covariates(covariates: Any, layout: Layout, dtype: np.dtype) -> tuple[Any, Valid]:
    """Columns to regress on: floats as they are, and an indicator for each value of the rest."""
    if covariates is None:
        return None, True
    parts = [covariates]
    if tables.is_frame(covariates) and tables.is_text(tables.plain("covariates", covariates)):
        parts = [tables.plain("covariates", column) for _, column in covariates.items()]
        parts = [part if tables.is_text(part) else part.astype(float) for part in parts]
    found = []
    for part in parts:
        table = layout.rows_of("covariates", part, each_sequence=True)
        if table.ndim not in (1, 2) or len(table) != layout.size or not table.size:
            rows = ", ".join(map(str, layout.shape))
            raise ValueError(
                f"covariates must have shape {layout.shape} or ({rows}, c), not {table.shape}"
            )
        is_category = table.dtype.kind in "iubU"
        found.append(categories.indicators("covariates", table) if is_category else table)
    table = found[0] if len(found) == 1 else np.column_stack(found)
    columns, _, valid = checked_view("covariates", table, SHIFTABLE, dtype)
    return columns, valid


def normalize(weights: Array | None, dtype: np.dtype, axes: Axes = ()) -> Array | None:
    if weights is None:
        return None
    weights = _present(weights).astype(dtype) / max_across(weights.max(), axes).astype(dtype)
    return weights / sum_across(weights.sum(), axes)


@compiled(1, 2, 3)
def row_shares(weights: Array | None, rows: int, dtype: np.dtype, axes: Axes = ()) -> Array:
    """The weights summing to 1, written out even if they are equal. `rows` counts all devices'."""
    shares = normalize(weights, dtype, axes)
    return xp.full(rows // part_count(axes), 1 / rows, dtype) if shares is None else shares


def _present(weights: Array) -> Array:
    """A removed row has no gradient: through √p it would get a part that depends on its batch."""
    return xp.where(weights == 0, 0, weights)


def _is_not_negative(values: Array) -> Array:
    return values >= 0
