"""Views, weights, groups and covariates, checked once and gathered as `Rows`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs import categories
from rjax.inputs.arguments import Valid, as_numbers, compute_dtype, require
from rjax.numerics import backend
from rjax.numerics.backend import compiled, evaluate_now, is_float, is_traced, on_host, xp
from rjax.numerics.batches import Batch, fold_batches, light_batch_rows
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import (
    Axes,
    RowSplit,
    find_split,
    max_across,
    on_shards,
    part_count,
    sum_across,
    take_rows,
)

T = TypeVar("T")

# Squares and their sums must stay well inside the dtype's range.
_WIDEST_SPREAD = {"float32": 1e14, "float64": 1e140}
_LARGE_OFFSET = 16


@pytree
class Expected:
    """What a kernel asks of a view.

    Attributes:
        origin: With `width`, the point that the fitted rows were measured from, if any.
        width: The number of columns, once it is fitted.
        labels: Rows are tested for equality, and so must not be rounded.
        classes: The labels must be whole numbers below this.
        shiftable: A large offset may be taken off before rounding.
    """

    origin: Array | None = None
    width: int | None = static(default=None)
    labels: bool = static(default=False)
    classes: int | None = static(default=None)
    shiftable: bool = static(default=False)


NUMBERS, SHIFTABLE = Expected(), Expected(shiftable=True)


@pytree
class Rows:
    """Aligned views by name, each (N, d) and less its origin, with their weights as given.

    `groups` are codes below `group_count`, and `valid` is False if a traced value was bad. `split`
    is how the rows lie on a mesh. Inside `on_devices` the arrays are one device's part, and `axes`
    is set; `len` and the methods still cover all rows.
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

    def __len__(self) -> int:
        return len(next(iter(self.views.values()))) * part_count(self.axes)

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def only(self, **names: str) -> Self:
        """Some views under new names, without the groups: `only(h="hs[2]")`."""
        views = {new: self.views[old] for new, old in names.items()}
        origins = {new: self.origins[old] for new, old in names.items()}
        return self.but(views=views, origins=origins, groups=None, group_count=0)

    def with_view(self, name: str, view: Array, origin: Array | None) -> Self:
        views, origins = self.views | {name: view}, self.origins | {name: origin}
        split = find_split((list(views.values()), self.weights, self.covariates))
        return self.but(views=views, origins=origins, split=split)

    def take(self, index: Array | np.ndarray) -> Self:
        aligned = {n: getattr(self, n) for n in ("views", "weights", "covariates", "groups")}
        return self.but(**jax.tree.map(lambda array: take(array, index), aligned))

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
        return self.but(views=backend.nan_gradient_unless(self.valid & valid, self.views))

    def on_devices(self, fit: Callable[..., T], *shared: Any, whole: bool = False) -> T:
        """`fit(rows, *shared)`, with each device passing over its own rows. Call it under `jit`.

        `fit` must return nothing aligned with the rows, unless every device gets them `whole`.
        """
        if self.split is None:
            return fit(self, *shared)

        def on_part(axes: Axes, aligned: dict[str, Any], rest: Self, *shared: Any) -> T:
            return fit(rest.but(**aligned, split=None, axes=axes), *shared)

        aligned = {"views": self.views, "weights": self.weights, "covariates": self.covariates}
        rest = self.but(**dict.fromkeys(aligned), groups=None)
        split = self.split.whole() if whole else self.split
        return on_shards(on_part, split, aligned, rest, *shared)


def checked_rows(
    views: Mapping[str, Any],
    expected: Mapping[str, Expected],
    *,
    weights: Any = None,
    covariates: Any = None,
    groups: Any = None,
    dtype: np.dtype | None = None,
    to_fit: bool = True,
    first_row: int | None = None,
) -> Rows:
    """Check everything about the rows that can be checked before solving.

    Rows `to_fit` need a spread that the dtype can square. With `first_row` they are a part of a
    stream, so they may be few or weightless, and errors count rows from that number.
    """
    arrays = aligned_views(views, fewest=2 if first_row is None else 0)
    count, start = len(next(iter(arrays.values()))), first_row or 0
    weights = None if weights is None else as_numbers("weights", weights)
    dtype = compute_dtype(*arrays.values(), weights) if dtype is None else dtype
    weights, valid = checked_weights(weights, count, dtype, first_row)
    covariates, covariates_valid = checked_covariates(covariates, count, dtype)
    codes, group_count, groups_valid = (
        (None, 0, True) if groups is None else categories.group_codes(groups, count)
    )
    valid, checked, origins = valid & covariates_valid & groups_valid, {}, {}
    for name, array in arrays.items():
        found = checked_view(name, array, expected[name], dtype if to_fit else None, start)
        checked[name], origins[name], valid = *found[:2], valid & found[2]
    split = find_split((list(checked.values()), weights, covariates))
    return Rows(checked, origins, weights, covariates, codes, valid, dtype, group_count, split)


def as_view(name: str, data: Any) -> Array | np.ndarray:
    array = as_numbers(name, data)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(f"{name} must have shape (N, d) or (N,), not {array.shape}")
    return categories.as_columns(array) if array.ndim == 1 else array


def aligned_views(data: Mapping[str, Any], fewest: int = 2) -> dict[str, Array | np.ndarray]:
    arrays = {name: as_view(name, value) for name, value in data.items()}
    first, rows = next((name, len(array)) for name, array in arrays.items())
    for name, array in arrays.items():
        if len(array) != rows:
            raise ValueError(f"{name} has {len(array)} rows, but {first} has {rows}")
    if rows < fewest:
        raise ValueError(f"{first} has {rows} rows; a correlation needs at least {fewest}")
    return arrays


def checked_view(
    name: str, data: Any, expected: Expected = NUMBERS, fit_in: Any = None, start: int = 0
) -> tuple[Array, Array | None, Valid]:
    """One view less its origin, that origin, and whether the view is valid.

    `fit_in` is the dtype that a kernel is to be fitted in, if any.
    """
    view, origin = as_view(name, data), expected.origin
    if expected.width not in (None, view.shape[1]):
        raise ValueError(
            f"{name} has {view.shape[1]} columns, but was fitted with {expected.width}"
        )
    digits = view.dtype.itemsize + (view.dtype.kind in "iu")
    may_shift = expected.shiftable and fit_in is not None and digits > fit_in.itemsize
    may_shift = may_shift and not is_traced(view)
    if not len(view) or not (may_shift or is_float(view)):
        rows, valid = _stored(name, view, expected, origin), True
    else:
        first, reach = _at_once(_first_and_reach, view, find_split(view))
        origin = _origin(first, reach, np.dtype(fit_in)) if may_shift else origin
        rows = _stored(name, view, expected, origin)
        valid = _is_finite(rows, origin, first, reach)
        valid = valid if is_traced(valid) or valid else require_finite(name, rows, start)
        if fit_in is not None and not expected.labels and is_float(view):
            valid &= _require_squarable(name, reach.max(), fit_in)
    if (classes := expected.classes) is not None:
        problem = f"a label that is not one of the classes 0 to {classes - 1}"
        valid &= _require_entries(name, rows, start, problem, _is_class, classes)
    return rows, origin, valid


def checked_weights(
    weights: Any, rows: int, dtype: np.dtype, first_row: int | None = None
) -> tuple[Array | None, Valid]:
    if weights is None:
        return None, True
    weights = as_numbers("weights", weights)
    if weights.shape != (rows,):
        raise ValueError(f"weights must have shape ({rows},), not {weights.shape}")
    with np.errstate(over="ignore"):
        cast = weights.astype(dtype) if is_traced(weights) else evaluate_now(_cast, weights, dtype)
    start = first_row or 0
    valid = require_finite("weights", cast, start)
    valid &= _require_entries("weights", cast, start, "a negative value", _is_not_negative)
    if first_row is None:
        valid &= require(evaluate_now(lambda each: each.any(), cast), "weights are all zero")
    return _placed(cast), valid


def checked_covariates(
    covariates: Any, rows: int, dtype: np.dtype, name: str = "covariates"
) -> tuple[Array | None, Valid]:
    """Columns to regress on: floats as they are, and an indicator for each value of the rest."""
    if covariates is None:
        return None, True
    table = covariates if isinstance(covariates, Array) else np.asanyarray(covariates)
    if table.ndim not in (1, 2) or len(table) != rows or not table.size:
        raise ValueError(f"{name} must have shape ({rows},) or ({rows}, c), not {table.shape}")
    if table.dtype.kind in "iubUS":
        table = categories.indicators(name, table)
    columns, _, valid = checked_view(name, table, SHIFTABLE, dtype)
    return columns, valid


def require_finite(name: str, data: Any, start: int = 0) -> Valid:
    return not is_float(data) or _require_entries(name, data, start, "NaN or infinity", _is_number)


def take(array: Any, index: Array | np.ndarray) -> Any:
    if array is None:
        return None
    if not on_host() and (isinstance(array, Array) or is_traced(index)):
        return jnp.asarray(array)[index]
    return np.asarray(array)[np.asarray(index)]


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


def _at_once(stage: Callable[..., T], data: Any, *options: Any) -> T:
    """The result in NumPy, unless `data` is traced."""
    found = evaluate_now(stage, data, *options)
    return found if is_traced(found) else backend.to_numpy(found)


@compiled(1)
def _first_and_reach(view: Array, split: RowSplit | None) -> tuple[Array, Array]:
    """The first row, and how far each column strays from it. That is not finite if a value is."""
    dtype = np.dtype(np.float64) if on_host() else compute_dtype(view)

    def look(axes: Axes, rows: Array) -> tuple[Array, Array]:
        first = take_rows(rows, xp.zeros(1, np.int32), axes)[0].astype(dtype)

        def reach(batch: Batch) -> Array:
            if on_host():
                return xp.maximum(batch.rows.max(0) - first, first - batch.rows.min(0))
            distance = jnp.abs(batch.rows.astype(dtype) - first)
            return jnp.where(jnp.isnan(distance), jnp.inf, distance).max(0)  # XLA may skip NaN

        size = light_batch_rows(rows)
        return first, fold_batches(reach, xp.maximum, rows, None, dtype, axes, limit=size)

    return on_shards(look, split, view)


def _origin(first: Any, reach: Any, dtype: np.dtype) -> Array | None:
    """A point to subtract before rounding to `dtype`, where an offset would swamp the spread."""
    with np.errstate(all="ignore"):
        origin = np.where(np.abs(first) > _LARGE_OFFSET * reach, first, 0).astype(dtype)
    return _placed(origin) if origin.any() and np.isfinite(origin).all() else None


def _is_finite(rows: Array, origin: Array | None, first: Any, reach: Any) -> Valid:
    """True if no value can have left the range of the stored dtype."""
    if is_traced((reach, origin)):
        return jnp.isfinite(reach + (0 if origin is None else origin)).all()
    with np.errstate(all="ignore"):
        farthest = np.abs(first - (0 if origin is None else np.asarray(origin))) + reach
        return bool(np.isfinite(farthest.astype(rows.dtype)).all())


def _require_squarable(name: str, spread: Any, dtype: np.dtype) -> Valid:
    """The variance must neither overflow, nor underflow and pass for that of a constant."""
    limit = _WIDEST_SPREAD[dtype.name]
    return require(
        (spread == 0)
        | ((spread >= 1 / limit) & (spread <= min(limit, np.finfo(spread.dtype).max))),
        f"the spread of {name} is outside {1 / limit:g} to {limit:g}, which {dtype.name} cannot "
        "square; rescale it",
    )


def _stored(name: str, view: Any, expected: Expected, origin: Array | None) -> Array:
    """The rows less `origin`, in a dtype that JAX has enabled, and rounded only then."""
    if origin is not None and is_traced((view, origin)):
        return jnp.asarray(view, origin.dtype) - origin
    if isinstance(view, Array):
        return view if origin is None else evaluate_now(_subtract, view, np.asarray(origin))
    with np.errstate(all="ignore"):
        if origin is None:
            return _placed(view.astype(_stored_dtype(name, view, expected.labels), "C", copy=False))
        rows = np.empty(view.shape, origin.dtype)
        return _placed(np.subtract(view, np.asarray(origin), out=rows, dtype=np.float64))


def _placed(array: Any) -> Array:
    return array if on_host() or isinstance(array, Array) else backend.to_device(array)


def _cast(array: Any, dtype: np.dtype) -> Any:
    return array.astype(dtype)


@compiled()
def _subtract(view: Array, origin: Array) -> Array:
    """In the view's own dtype, which has the digits that the difference needs."""
    if is_float(view):
        wide = view.dtype if view.dtype.itemsize > origin.dtype.itemsize else origin.dtype
        return (view.astype(wide) - origin.astype(wide)).astype(origin.dtype)
    whole = origin.astype(view.dtype)
    distance = (xp.maximum(view, whole) - xp.minimum(view, whole)).astype(origin.dtype)
    return xp.where(view < whole, -distance, distance) - (origin - whole.astype(origin.dtype))


def _stored_dtype(name: str, view: np.ndarray, labels: bool) -> np.dtype:
    """One that neither wraps integers nor merges labels."""
    target = jax.dtypes.canonicalize_dtype(np.float64 if view.dtype.itemsize > 8 else view.dtype)
    if target == view.dtype:
        return view.dtype
    if not labels:
        return np.dtype(np.float32)
    narrow = view.astype(target)
    if np.isfinite(view).all() and not np.array_equal(narrow, view):
        wrapped = view.dtype.kind in "iu"
        if wrapped or len(np.unique(narrow)) < len(np.unique(view)):
            raise ValueError(
                f"{name} has labels that do not fit {target}; renumber them with "
                "numpy.unique(..., return_inverse=True), or enable jax_enable_x64"
            )
    return np.dtype(target)


def _require_entries(
    name: str, data: Any, start: int, problem: str, accept: Callable[..., Array], *options: Any
) -> Valid:
    """Every entry must pass `accept(data, *options)`; the error names the first row that fails."""
    if not len(data):
        return True
    remaining = _at_once(_rows_from_first_bad, data, accept, options, find_split(data))
    if is_traced(remaining):
        return remaining == 0
    return require(not remaining, f"{name} has {problem} in row {start + len(data) - remaining}")


@compiled(1, 2, 3)
def _rows_from_first_bad(
    data: Array, accept: Callable[..., Array], options: tuple, split: RowSplit | None
) -> Array:
    def count(batch: Batch) -> Array:
        good = accept(batch.rows, *options).all(tuple(range(1, data.ndim)))
        return xp.max(xp.where(good, 0, len(data) - batch.positions))

    def search(axes: Axes, rows: Array) -> Array:
        return fold_batches(count, xp.maximum, rows, None, np.float32, axes)

    return on_shards(search, split, data)


def _is_number(values: Array) -> Array:
    return xp.isfinite(values)


def _is_not_negative(values: Array) -> Array:
    return values >= 0


def _is_class(labels: Array, classes: int) -> Array:
    whole = labels.astype(np.int32)
    return (whole >= 0) & (whole < classes) & (whole.astype(labels.dtype) == labels)
