"""One view: what a kernel asks of it, the checks on its values, and the origin of its rows."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs import tables
from rjax.inputs.arguments import Valid, as_numbers, compute_dtype, require
from rjax.inputs.logits import unmasked
from rjax.inputs.sequences import flatten
from rjax.inputs.tables import Names
from rjax.numerics import backend, linalg
from rjax.numerics.backend import compiled, evaluate_now, is_traced, placed, xp
from rjax.numerics.batches import Batch, fold_batches, light_batch_rows
from rjax.numerics.derivatives import is_float
from rjax.numerics.pytree import pytree, static
from rjax.numerics.sharding import Axes, RowSplit, find_split, on_shards, take_rows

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
        names: The columns and the text labels of the fitted rows.
        may_vanish: Values too small to square count as 0, as gradients do where a model saturates.
    """

    origin: Array | None = None
    width: int | None = static(default=None)
    labels: bool = static(default=False)
    classes: int | None = static(default=None)
    shiftable: bool = static(default=False)
    names: Names | None = None
    may_vanish: bool = static(default=False)


NUMBERS, SHIFTABLE = Expected(), Expected(shiftable=True)


def as_view(name: str, data: Any, *, text_ok: bool = False) -> Array | np.ndarray:
    array = tables.plain(name, data)
    if not (text_ok and tables.is_text(array)):
        array = as_numbers(name, array)
    if array.ndim > 2:
        raise ValueError(f"{name} must have shape (N, d) or (N,), not {array.shape}")
    return flatten({name: array})[0][name]


def in_numbers(name: str, data: Any, array: Any, expected: Expected) -> Array | np.ndarray:
    """The plain `array` of `data`, read by the expected names."""
    names = expected.names or Names()
    array = tables.in_order(name, data, array, names.columns)
    if expected.labels:
        return as_numbers(name, tables.coded(name, array, names.labels))
    return unmasked(as_numbers(name, array), names.floor)


def checked_view(
    name: str, data: Any, expected: Expected = NUMBERS, fit_in: Any = None, start: int = 0
) -> tuple[Array, Array | None, Valid]:
    """One view less its origin, that origin, and whether the view is valid.

    `fit_in` is the dtype that a kernel is to be fitted in, if any. The view must be `in_numbers`.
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
        if fit_in is not None and not (expected.labels or expected.may_vanish) and is_float(view):
            valid &= _require_squarable(name, reach.max(), fit_in)
    if (classes := expected.classes) is not None:
        problem = f"a label that is not one of the classes 0 to {classes - 1}"
        valid &= require_entries(name, rows, start, problem, _is_class, classes)
    return rows, origin, valid


def require_finite(name: str, data: Any, start: int = 0) -> Valid:
    return not is_float(data) or require_entries(name, data, start, "NaN or infinity", _is_number)


def _at_once(stage: Callable[..., T], data: Any, *options: Any) -> T:
    """The result in NumPy, unless `data` is traced."""
    found = evaluate_now(stage, data, *options)
    return found if is_traced(found) else backend.to_numpy(found)


@compiled(1)
def _first_and_reach(view: Array, split: RowSplit | None) -> tuple[Array, Array]:
    """The first row, and how far each column strays from it. That is not finite if a value is."""
    dtype = backend.widest(compute_dtype(view))

    def look(axes: Axes, rows: Array) -> tuple[Array, Array]:
        first = take_rows(rows, xp.zeros(1, np.int32), axes)[0].astype(dtype)

        def reach(batch: Batch) -> Array:
            return linalg.farthest(batch.rows, first)

        size = light_batch_rows(rows)
        return first, fold_batches(reach, xp.maximum, rows, None, dtype, axes, limit=size)

    return on_shards(look, split, view)


def _origin(first: Any, reach: Any, dtype: np.dtype) -> Array | None:
    """A point to subtract before rounding to `dtype`, where an offset would swamp the spread."""
    with np.errstate(all="ignore"):
        origin = np.where(np.abs(first) > _LARGE_OFFSET * reach, first, 0).astype(dtype)
    return placed(origin) if origin.any() and np.isfinite(origin).all() else None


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
            return placed(view.astype(_stored_dtype(name, view, expected.labels), "C", copy=False))
        rows = np.empty(view.shape, origin.dtype)
        return placed(np.subtract(view, np.asarray(origin), out=rows, dtype=np.float64))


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


def require_entries(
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


def _is_class(labels: Array, classes: int) -> Array:
    whole = labels.astype(np.int32)
    return (whole >= 0) & (whole < classes) & (whole.astype(labels.dtype) == labels)
