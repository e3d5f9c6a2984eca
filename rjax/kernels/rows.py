"""From what a user passes as a view to checked (N, d) rows on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.kernels.base import BaseKernel
from rjax.numerics.arguments import as_numbers
from rjax.numerics.batches import Batch, fold_batches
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
    return (
        evaluate_now(lambda flat: flat[:, None], array) if not is_traced(array) else array[:, None]
    )


def find_origin(view: Array | np.ndarray, kernel: BaseKernel, dtype: np.dtype) -> Array | None:
    """A point to subtract before rounding to `dtype`, where an offset would swamp the spread."""
    if not (kernel.ignores_offsets and _is_wider(view, dtype)):
        return None
    low, high = (np.asarray(end, np.float64) for end in _extremes(view))
    with np.errstate(all="ignore"):
        origin = np.where(np.abs(low) > _LARGE_OFFSET * (high - low), low, 0).astype(dtype)
    return _to_device(origin) if origin.any() and np.isfinite(origin).all() else None


def checked_rows(
    name: str, data: Any, kernel: BaseKernel, origin: Array | None = None
) -> tuple[Array, Valid]:
    """The rows less `origin`, and whether they and the kernel's parameters are valid."""
    view = as_view(name, data)
    if origin is not None and view.shape[1] == len(origin):
        view = _measure_from(view, origin)
    if isinstance(view, Array):
        return view, kernel.check(name, view) & require_finite(name, view)
    view = _narrow(name, view, kernel)
    rows = _to_device(view)
    # A look on the host spares compiling the search for a bad row.
    clean = (
        view.dtype == np.float32 and np.isfinite([view.min(initial=0), view.max(initial=0)]).all()
    )
    return rows, kernel.check(name, rows) & (True if clean else require_finite(name, rows))


def require_spread(name: str, view: Array | np.ndarray, dtype: np.dtype) -> Valid:
    """Refuse a view whose variance would overflow, or underflow and pass for a constant."""
    if not jnp.issubdtype(view.dtype, jnp.floating) or view.dtype == jnp.float16:
        return True
    if isinstance(view, np.ndarray) and view.dtype.kind == "f":
        spread = np.subtract(view.max(0), view.min(0), dtype=np.float64).max()
    else:
        spread = evaluate_now(_spread, view, dtype, find_split(view))
    limit = _WIDEST_SPREAD[dtype.name]
    return require(
        evaluate_now(lambda s: (s == 0) | ((s >= 1 / limit) & (s <= limit)), spread),
        f"the spread of {name} is outside {1 / limit:g} to {limit:g}, "
        f"which {dtype.name} cannot square; rescale it",
    )


@jax.jit(static_argnums=(1, 2))
def _spread(view: Array, dtype: np.dtype, split: RowSplit | None) -> Array:
    def widest(axes: Axes, rows: Array) -> Array:
        first = take_rows(rows, jnp.zeros(1, jnp.int32), axes).astype(dtype)

        def reach(batch: Batch) -> Array:
            return jnp.abs(batch.rows.astype(dtype) - first).max()

        return fold_batches(reach, jnp.maximum, rows, None, dtype, axes)

    return on_shards(widest, split, view)


def _extremes(view: Array | np.ndarray) -> tuple[Any, Any]:
    """Of each column."""
    if find_split(view) is None:
        return np.min(np.asarray(view), 0), np.max(np.asarray(view), 0)
    return evaluate_now(lambda rows: gathered((rows.min(0), rows.max(0))), view)


def _is_wider(view: Array | np.ndarray, dtype: np.dtype) -> bool:
    """Whether the values are at hand, and may have more digits than `dtype`."""
    digits = view.dtype.itemsize + (view.dtype.kind in "iu")
    return digits > dtype.itemsize and not is_traced(view)


def _measure_from(view: Array | np.ndarray, origin: Array) -> Array | np.ndarray:
    if is_traced((view, origin)):
        return jnp.asarray(view, origin.dtype) - origin
    if find_split(view) is not None:
        return evaluate_now(_subtract, view, np.asarray(origin))
    shifted = np.empty(view.shape, origin.dtype)
    with np.errstate(all="ignore"):
        return np.subtract(view, np.asarray(origin), out=shifted, dtype=np.float64)


@jax.jit
def _subtract(view: Array, origin: Array) -> Array:
    """In the view's own dtype, which has the digits that the difference needs."""
    if jnp.issubdtype(view.dtype, jnp.floating):
        wide = view.dtype if view.dtype.itemsize > origin.dtype.itemsize else origin.dtype
        return (view.astype(wide) - origin.astype(wide)).astype(origin.dtype)
    whole = origin.astype(view.dtype)
    distance = (jnp.maximum(view, whole) - jnp.minimum(view, whole)).astype(origin.dtype)
    return jnp.where(view < whole, -distance, distance) - (origin - whole.astype(origin.dtype))


def _narrow(name: str, view: np.ndarray, kernel: BaseKernel) -> np.ndarray:
    """Cast to a dtype that JAX has enabled, without wrapping integers or merging labels."""
    target = jax.dtypes.canonicalize_dtype(np.float64 if view.dtype.itemsize > 8 else view.dtype)
    if target == view.dtype:
        return view
    with np.errstate(all="ignore"):
        narrow = view.astype(target if kernel.compares_labels else np.float32)
    if kernel.compares_labels and np.isfinite(view).all() and not np.array_equal(narrow, view):
        wrapped = view.dtype.kind in "iu"
        if wrapped or len(np.unique(narrow)) < len(np.unique(view)):
            raise ValueError(
                f"{name} has labels that do not fit {target}; renumber them with "
                "numpy.unique(..., return_inverse=True), or enable jax_enable_x64"
            )
    return narrow


def _to_device(array: np.ndarray) -> Array:
    return evaluate_now(jnp.asarray, array)
