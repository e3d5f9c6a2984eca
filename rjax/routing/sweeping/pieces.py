"""Solving the pieces of a sweep, and reading single routings back from them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from rjax.kernels.bandwidths import widened
from rjax.kernels.feature_maps import Basis, Sections
from rjax.numerics.checks import all_of
from rjax.routing import engine
from rjax.routing.devices import across_devices
from rjax.routing.problem import NoRidge, Problem, View, ViewOptions, concrete_ridge
from rjax.routing.results import Provenance, Routing
from rjax.routing.sweeping import dual, primal
from rjax.routing.sweeping.grid import Grid, Side, Solved, spoiled
from rjax.routing.sweeping.posing import Piece, Posed
from rjax.routing.sweeping.spread import spread

_VIEW_OF = {"u": "x", "w": "h", "w_tilde": "h", "v": "y"}


class Work(NamedTuple):
    """How to solve: the ranks, the most cells in one `vmap`, and the mesh for the cells."""

    ranks: tuple[int, int]
    chunk: int
    mesh: Mesh | None
    keep_modes: bool


def solve_piece(posed: Posed, piece: Piece, work: Work) -> Solved:
    ridges = [posed.ridges[place] for place in piece.ridges]
    layers = [place for group in piece.groups for place in group]
    plans = [posed.plan(place, piece.ridges[0]) for place in layers]

    zero = isinstance(ridges[0], NoRidge)

    def planned(view: View, plan: Any) -> View:
        options = ViewOptions(view.options.kernel, ridges[0] if zero else None)
        return dataclasses.replace(view, origin=None, options=options, plan=plan)

    x, y = posed.problem.views
    views = planned(x, plans[0].views[0]), planned(y, plans[0].views[2])
    views += tuple(planned(posed.layers[i], p.views[1]) for i, p in zip(layers, plans, strict=True))
    problem = dataclasses.replace(posed.problem, views=views, plan=plans[0])
    by_layer, by_scale, by_ridge = posed.valid
    valid = [by_layer[i] for i in layers], by_scale, [by_ridge[i] for i in piece.ridges]
    sizes = tuple(map(len, piece.groups))
    return _solve(problem, posed.scales, ridges, valid, sizes, work)


@jax.jit(static_argnums=(4, 5))
def _solve(
    problem: Problem, scales: list, ridges: list, valid: tuple, sizes: tuple[int, ...], work: Work
) -> Solved:
    """The views of `problem` are x, y, and the layers in groups of these `sizes`."""
    bounds = [(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]
    ranks = dict(zip("xy", work.ranks, strict=True))

    def solve(problem: Problem, grid: Grid) -> Solved:
        outer, layers = problem.views[:2], problem.views[2:]
        solver = dual.solve if problem.plan.is_dual else primal.solve
        groups = [layers[start:end] for start, end in bounds]
        return solver(dataclasses.replace(problem, views=outer), groups, grid, ranks, work.chunk)

    def on_rows(part: Problem, scales: list, ridges: list) -> Solved:
        dtype, rows = part.dtype, part.plan.rows
        penalties = [concrete_ridge(r, rows, part.weights, dtype, part.axes) for r in ridges]
        grid = Grid(
            [jnp.arange(size, dtype=jnp.int32) for size in sizes],
            jnp.stack([jnp.asarray(scale, dtype) for scale in scales]),
            jax.tree.map(lambda *values: jnp.stack(values), *penalties),
        )
        return spread(solve, engine.guarded(part), grid, work.mesh)

    everything = problem.valid & all_of(jax.tree.leaves(valid))
    found = across_devices(on_rows, dataclasses.replace(problem, valid=everything), scales, ridges)
    by_layer, by_scale, by_ridge = map(jnp.array, valid)
    good = by_layer[:, None, None] & by_scale[:, None] & by_ridge & problem.valid
    spoil = jax.vmap(jax.vmap(jax.vmap(spoiled)))
    cells = [spoil(good[a:b], each) for (a, b), each in zip(bounds, found.cells, strict=True)]
    if work.keep_modes:
        return found._replace(cells=cells)
    return Solved({}, [], [cell._replace(readouts={}) for cell in cells])


def routing_at(posed: Posed, piece: Piece, found: Solved, *index: int) -> Routing:
    """What `route` gives for one layer, scale and ridge of a piece that kept its modes."""
    layer, scale, ridge = index
    group = next(place for place, members in enumerate(piece.groups) if layer in members)
    own = piece.groups[group].index(layer), scale, piece.ridges.index(ridge)
    side, (summary, readouts) = _pick((found.hidden[group], found.cells[group]), own)
    problem, (x, y), h = posed.problem, posed.problem.views, posed.layers[layer]
    views, sides = {"x": x, "h": h, "y": y}, {**found.outer, "h": side}
    bases = {name: _with_rows(sides[name].basis, view) for name, view in views.items()}
    provenance = Provenance(
        ViewOptions(widened(h.options.kernel, posed.scales[scale]), posed.ridges[ridge]),
        ViewOptions(y.options.kernel, posed.ridges[ridge]),
        posed.method,
        problem.weights,
        problem.seed,
        side.fingerprint,
        problem.plan.rows,
        problem.covariates,
    )
    return Routing(
        **vars(summary) | {"method": posed.plan(layer, ridge).method},
        kernels={
            n: dataclasses.replace(sides[n].kernel, origin=v.origin) for n, v in views.items()
        },
        readouts={n: dataclasses.replace(r, basis=bases[_VIEW_OF[n]]) for n, r in readouts.items()},
        provenance=provenance,
    )


@jax.jit
def _pick(found: tuple[Side, Any], index: tuple[Array, ...]) -> tuple[Any, Any]:
    sides, cells = found
    return jax.tree.map(lambda a: a[index[:2]], sides), jax.tree.map(lambda a: a[index], cells)


def _with_rows(basis: Basis, view: View) -> Basis:
    lacks_rows = isinstance(basis, Sections) and basis.anchors is None
    return dataclasses.replace(basis, anchors=view.rows) if lacks_rows else basis
