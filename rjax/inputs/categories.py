"""Labels of any type as numbers: codes for groups, and indicators for covariates."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.inputs.arguments import Valid
from rjax.inputs.sequences import Layout, flatten
from rjax.inputs.tables import plain
from rjax.numerics.backend import evaluate_now, is_traced, take
from rjax.numerics.sharding import Axes, RowSplit, find_split, gathered, on_shards

MOST_CATEGORIES = 2048


def groups_in(layout: Layout, groups: Any) -> tuple[Any, int, Valid]:
    """`group_codes` for the checked rows. With no `groups`, they are the sequences, if several."""
    if groups is None and (len(layout.shape) < 2 or layout.shape[0] == 1):
        return None, 0, True
    # Padding that stays must stay in its sequence, so that the sizes of the groups are known.
    reader = layout if layout.count < layout.size else dataclasses.replace(layout, mask=None)
    groups = np.arange(layout.shape[0]) if groups is None else groups
    labels = reader.rows_of("groups", groups, each_sequence=True)
    codes, count, valid = group_codes(labels, layout.size)
    if layout.count == layout.size:
        return codes, count, valid
    return *group_codes(take(codes, layout.places()), layout.count)[:2], valid


def group_codes(groups: Any, rows: int) -> tuple[Array | np.ndarray, int, Valid]:
    """A code for each row's group, an upper bound on the number of groups, and their validity."""
    groups = plain("groups", groups)
    if groups.shape != (rows,):
        raise ValueError(f"groups must have shape ({rows},), not {groups.shape}")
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
    table, split = flatten({name: labels})[0][name], find_split(labels)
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
