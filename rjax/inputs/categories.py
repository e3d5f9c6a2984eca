"""Labels of any type as numbers: codes for groups, and indicators for covariates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.inputs.arguments import Valid
from rjax.numerics.backend import evaluate_now, is_traced
from rjax.numerics.sharding import Axes, RowSplit, find_split, gathered, on_shards

MOST_CATEGORIES = 2048


def as_columns(array: Array | np.ndarray) -> Array | np.ndarray:
    if array.ndim == 2:
        return array
    return array[:, None] if is_traced(array) else evaluate_now(lambda flat: flat[:, None], array)


def group_codes(groups: Any, rows: int) -> tuple[Array | np.ndarray, int, Valid]:
    """A code for each row's group, an upper bound on the number of groups, and their validity."""
    if np.shape(groups) != (rows,):
        raise ValueError(f"groups must have shape ({rows},), not {np.shape(groups)}")
    if is_traced(groups):
        return jnp.asarray(groups), rows, jnp.isfinite(jnp.asarray(groups)).all()
    labels = np.asarray(evaluate_now(gathered, groups) if isinstance(groups, Array) else groups)
    if (missing := np.flatnonzero(labels != labels)).size:
        raise ValueError(f"groups has NaN in row {missing[0]}")
    names, codes = np.unique(labels, return_inverse=True)
    return codes.astype(np.int32), len(names), True


def indicators(name: str, labels: Array | np.ndarray) -> Array | np.ndarray:
    """A float column for each value of each column of `labels`."""
    if is_traced(labels):
        raise ValueError(
            f"{name} holds categories, whose number sets a shape, so it cannot be traced; "
            "close over it, or pass one-hot floats"
        )
    table, split = as_columns(labels), find_split(labels)
    if split is None:
        table = np.asarray(table)
        values = [np.unique(column) for column in table.T]
    else:
        values = [np.unique(column) for column in np.asarray(evaluate_now(_present, table, split))]
    count = sum(map(len, values))
    if count > (most := min(MOST_CATEGORIES, len(table) // 2)):
        raise ValueError(
            f"{name} has {'at least ' * (split is not None)}{count:,} categories, and "
            f"{len(table):,} rows allow {most:,}; bin them, or pass floats for a linear trend"
        )
    if split is not None:
        return evaluate_now(jax.jit(_one_hot, static_argnums=2), table, values, jnp)
    return _one_hot(table, values, np)


def _one_hot(table: Any, values: list[np.ndarray], module: Any) -> Any:
    return module.hstack([table[:, i, None] == own for i, own in enumerate(values)]).astype(
        np.float32
    )


@jax.jit(static_argnums=1)
def _present(table: Array, split: RowSplit) -> Array:
    """For each column, the labels that each device holds, up to one more than are allowed."""

    def distinct(axes: Axes, rows: Array) -> Array:
        own = jax.vmap(lambda column: jnp.unique(column, size=MOST_CATEGORIES + 1), 1)(rows)
        return lax.all_gather(own, axes, axis=1, tiled=True) if axes else own

    return on_shards(distinct, split, table)
