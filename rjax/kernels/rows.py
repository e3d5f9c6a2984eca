"""From what a user passes as a view to checked (N, d) rows on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.kernels.base import BaseKernel
from rjax.numerics import host
from rjax.numerics.arguments import as_numbers
from rjax.numerics.batches import Batch, fold_batches, light_batch_rows
from rjax.numerics.checks import Valid, evaluate_now, require, require_finite
from rjax.numerics.collectives import Axes, take_rows
from rjax.numerics.control import is_traced
from rjax.numerics.shards import RowSplit, find_split, gathered, on_shards

# Squares and their sums must stay well inside the dtype's range.
_WIDEST_SPREAD = {"float32": 1e14, "float64": 1e140}
_LARGE_OFFSET = 16


def as_view(name: str, data: Any) -> Array | np.ndarray:
    array = as_numbers(name, data)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(f"{name} must have shape (N, d) or (N,), not {array.shape}")
    return as_columns(array)


def as_columns(array: Array | np.ndarray) -> Array | np.ndarray:
    if array.ndim == 2:
        return array
    return array[:, None] if is_traced(array) else evaluate_now(lambda flat: flat[:, None], array)


def find_origin(view: Array | np.ndarray, kernel: BaseKernel, dtype: np.dtype) -> Array | None:
    """A point to subtract before rounding to `dtype`, where an offset would swamp the spread."""
    return _origin(_extremes(view), dtype) if _may_need_origin(view, kernel, dtype) else None


def checked_rows(
    name: str, data: Any, kernel: BaseKernel, origin: Array | None = None
) -> tuple[Array, Valid]:
    """The rows less `origin`, and whether they and the kernel's parameters are valid."""
    view = as_view(name, data)
    extremes = None if isinstance(view, Array) else _extremes(view)
    rows, finite = _on_device(name, view, kernel, origin, extremes)
    return rows, kernel.check(name, rows) & (finite or require_finite(name, rows))


def rows_to_fit(
    name: str,
    view: Array | np.ndarray,
    kernel: BaseKernel,
    dtype: np.dtype,
    *,
    origin: Array | None = None,
    choose_origin: bool = True,
) -> tuple[Array, Array | None, Valid]:
    """`find_origin` and `checked_rows` in one look at the values, with a check of their spread."""
    choose_origin = choose_origin and _may_need_origin(view, kernel, dtype)
    extremes = _extremes(view) if choose_origin or isinstance(view, np.ndarray) else None
    if choose_origin and extremes is not None:
        origin = _origin(extremes, dtype)
    rows, finite = _on_device(name, view, kernel, origin, extremes)
    valid = kernel.check(name, rows)
    if kernel.compares_labels or not _can_overflow(view):
        return rows, origin, valid & (finite or require_finite(name, rows))

    squarable = _is_squarable(view, extremes, dtype)
    # A spread in range proves every value finite, unless they have been rounded since.
    if not (finite or (rows is view and (is_traced(squarable) or squarable))):
        valid &= require_finite(name, rows)
    limit = _WIDEST_SPREAD[dtype.name]
    message = f"the spread of {name} is outside {1 / limit:g} to {limit:g}, "
    valid &= require(squarable, f"{message}which {dtype.name} cannot square; rescale it")
    return rows, origin, valid


def _can_overflow(view: Array | np.ndarray) -> bool:
    return jnp.issubdtype(view.dtype, jnp.floating) and view.dtype != jnp.float16


def _is_squarable(view: Array | np.ndarray, extremes: np.ndarray | None, dtype: np.dtype) -> Any:
    """False if the variance would overflow, or underflow and pass for a constant."""
    if extremes is None:
        return evaluate_now(_has_squarable_spread, view, dtype, find_split(view))
    with np.errstate(all="ignore"):
        return _in_range(np.max(extremes[1] - extremes[0]), dtype)


def _in_range(spread: Any, dtype: np.dtype) -> Any:
    limit = _WIDEST_SPREAD[dtype.name]
    return (spread == 0) | ((spread >= 1 / limit) & (spread <= limit))


@jax.jit(static_argnums=(1, 2))
def _has_squarable_spread(view: Array, dtype: np.dtype, split: RowSplit | None) -> Array:
    def widest(axes: Axes, rows: Array) -> Array:
        first = take_rows(rows, jnp.zeros(1, jnp.int32), axes).astype(dtype)

        def reach(batch: Batch) -> Array:
            distance = jnp.abs(batch.rows.astype(dtype) - first)
            return jnp.where(jnp.isnan(distance), jnp.inf, distance).max(0)

        size = light_batch_rows(rows)
        return fold_batches(reach, jnp.maximum, rows, None, dtype, axes, size).max()

    return _in_range(on_shards(widest, split, view), dtype)


def _extremes(view: Array | np.ndarray) -> np.ndarray:
    if find_split(view) is None:
        return host.column_extremes(np.asarray(view))
    ends = evaluate_now(lambda rows: gathered((rows.min(0), rows.max(0))), view)
    return np.array([np.asarray(end, np.float64) for end in ends])


def _may_need_origin(view: Array | np.ndarray, kernel: BaseKernel, dtype: np.dtype) -> bool:
    """Whether the values are at hand, and may have more digits than `dtype`."""
    digits = view.dtype.itemsize + (view.dtype.kind in "iu")
    return kernel.ignores_offsets and digits > dtype.itemsize and not is_traced(view)


def _origin(extremes: np.ndarray, dtype: np.dtype) -> Array | None:
    low, high = extremes
    with np.errstate(all="ignore"):
        origin = np.where(np.abs(low) > _LARGE_OFFSET * (high - low), low, 0).astype(dtype)
    return host.to_device(origin, dtype) if origin.any() and np.isfinite(origin).all() else None


def _on_device(
    name: str,
    view: Array | np.ndarray,
    kernel: BaseKernel,
    origin: Array | None,
    extremes: np.ndarray | None,
) -> tuple[Array, bool]:
    """The rows less `origin`, and whether `extremes` show that they are finite."""
    if origin is not None and view.shape[1] != len(origin):
        origin = None
    if origin is None and isinstance(view, Array):
        return view, False
    if origin is not None and is_traced((view, origin)):
        return jnp.asarray(view, origin.dtype) - origin, False
    shift = None if origin is None else np.asarray(origin)
    if find_split(view) is not None:
        return evaluate_now(_subtract, view, shift), False
    view = np.asarray(view)
    dtype = _device_dtype(name, view, kernel) if shift is None else shift.dtype
    rows = host.to_device(view, dtype, shift)
    if extremes is None:
        return rows, False
    with np.errstate(all="ignore"):
        return rows, bool(
            np.isfinite((extremes - (0 if shift is None else shift)).astype(dtype)).all()
        )


@jax.jit
def _subtract(view: Array, origin: Array) -> Array:
    """In the view's own dtype, which has the digits that the difference needs."""
    if jnp.issubdtype(view.dtype, jnp.floating):
        wide = view.dtype if view.dtype.itemsize > origin.dtype.itemsize else origin.dtype
        return (view.astype(wide) - origin.astype(wide)).astype(origin.dtype)
    whole = origin.astype(view.dtype)
    distance = (jnp.maximum(view, whole) - jnp.minimum(view, whole)).astype(origin.dtype)
    return jnp.where(view < whole, -distance, distance) - (origin - whole.astype(origin.dtype))


def _device_dtype(name: str, view: np.ndarray, kernel: BaseKernel) -> np.dtype:
    """A dtype that JAX has enabled, and that neither wraps integers nor merges labels."""
    target = jax.dtypes.canonicalize_dtype(np.float64 if view.dtype.itemsize > 8 else view.dtype)
    if target == view.dtype:
        return view.dtype
    if not kernel.compares_labels:
        return np.dtype(np.float32)
    with np.errstate(all="ignore"):
        narrow = view.astype(target)
    if np.isfinite(view).all() and not np.array_equal(narrow, view):
        wrapped = view.dtype.kind in "iu"
        if wrapped or len(np.unique(narrow)) < len(np.unique(view)):
            raise ValueError(
                f"{name} has labels that do not fit {target}; renumber them with "
                "numpy.unique(..., return_inverse=True), or enable jax_enable_x64"
            )
    return np.dtype(target)
