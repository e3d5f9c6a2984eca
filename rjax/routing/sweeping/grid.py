"""What both solvers take and give for a grid of cells, and how they loop over it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.kernels.feature_maps import Basis
from rjax.kernels.fitted import FittedKernel
from rjax.numerics.control import nan_unless
from rjax.routing import engine
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.methods import Method
from rjax.routing.readout import Readout, SolvedPair
from rjax.routing.results import Summary
from rjax.solvers.ridge import Penalty

T = TypeVar("T")


class Grid(NamedTuple):
    """For each group of layers of one shape, which of them to solve; and at what."""

    layers: list[Array]
    scales: Array
    ridges: Penalty


class Side(NamedTuple):
    """What all modes of a view share. The basis of a Gram matrix comes without its rows."""

    kernel: FittedKernel
    basis: Basis
    fingerprint: Array | None = None


class Cell(NamedTuple):
    """One routing, whose readouts come without their bases."""

    summary: Summary
    readouts: dict[str, Readout]


class Solved(NamedTuple):
    """`hidden` has leading axes (layers, scales) for each group, and `cells` adds ridges."""

    outer: dict[str, Side]
    hidden: list[Side]
    cells: list[Cell]


def cell_of(
    views: Mapping[str, ViewDiagnostics], pairs: Mapping[str, SolvedPair], method: Method
) -> Cell:
    encoder, decoder = (engine.spoil(pairs[name], True) for name in "xy")
    summary = engine.summarize(views, encoder.modes, decoder.modes, method)
    readouts = engine.readouts(encoder, decoder)
    return Cell(summary, {n: dataclasses.replace(r, basis=None) for n, r in readouts.items()})


def spoiled(valid: Array, cell: Cell) -> Cell:
    summary, readouts = nan_unless(valid, cell)
    return Cell(dataclasses.replace(summary, converged=summary.converged & valid), readouts)


def at(tree: T, *index: Any) -> T:
    """One member of a batch. An axis of length 1 needs no lookup, and is not batched by `vmap`."""

    def pick(leaf: Array) -> Array:
        return leaf[tuple(0 if n == 1 else i for i, n in zip(index, leaf.shape, strict=False))]

    return jax.tree.map(pick, tree)


def map_grid(
    function: Callable[..., T], shape: tuple[int, ...], chunk: int, *, recompute: bool = True
) -> T:
    """`function(*index)` over a grid, with at most `chunk` calls in one `vmap`.

    With `recompute`, a gradient holds the intermediates of one chunk at a time.
    """
    places = np.indices(shape, np.int32).reshape(len(shape), -1)
    count = places.shape[1]
    turns = -(-count // chunk)
    size = -(-count // turns)
    # The last chunk is filled with repeats, so that one program serves them all.
    places = places[:, np.minimum(np.arange(turns * size), count - 1)].reshape(-1, turns, size)

    def turn(index: Any) -> T:
        if size > 1:
            return jax.vmap(function)(*index)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*index[:, 0]))

    if turns == 1:
        flat = turn(places[:, 0])
    else:
        step = jax.checkpoint(turn, prevent_cse=False) if recompute else turn
        found = lax.map(step, places.swapaxes(0, 1))
        flat = jax.tree.map(lambda leaf: leaf.reshape(turns * size, *leaf.shape[2:]), found)
    return jax.tree.map(lambda leaf: leaf[:count].reshape(*shape, *leaf.shape[1:]), flat)
