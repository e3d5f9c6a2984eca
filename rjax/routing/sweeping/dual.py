"""A sweep by the dual solver: X and Y are factored once for each ridge."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from rjax.kernels.bandwidths import gram_by_scale, widened
from rjax.kernels.feature_maps import Sections
from rjax.routing import engine, gram_fit
from rjax.routing.fingerprint import fingerprint
from rjax.routing.problem import Problem, View
from rjax.routing.readout import Readout, SolvedPair
from rjax.routing.signs import reference_function
from rjax.routing.sweeping.grid import Cell, Grid, Side, Solved, at, cell_of, map_grid
from rjax.solvers.gram_view import GramView, gram_view


def solve(
    problem: Problem,
    groups: Sequence[Sequence[View]],
    grid: Grid,
    ranks: Mapping[str, int],
    chunk: int,
) -> Solved:
    """`problem` has the outer views."""
    kernels, basis = engine.fit_kernels(problem), problem.covariate_basis()
    grams = {v.name: gram_fit.unwhitened(problem, v, kernels[v.name], basis) for v in problem.views}
    references = {v.name: reference_function(problem.sample(v))(v.rows) for v in problem.views}
    shape = len(grid.scales), len(grid.ridges.absolute)

    def whiten_outer(ridge: Array) -> tuple[dict, dict]:
        views = {n: gram_view(*g._replace(ridge=at(grid.ridges, ridge))) for n, g in grams.items()}
        return views, {name: gram_fit.describe(view) for name, view in views.items()}

    outer = map_grid(whiten_outer, shape[1:], chunk)

    def solve_cell(inner: GramView, ridge: Array) -> Cell:
        (views, described), pairs = at(outer, ridge), {}
        for name, count in ranks.items():
            modes = gram_fit.signed_modes(views[name], references[name][:, 0], inner, count)
            columns = modes.outer_coefficients, modes.inner_coefficients
            pairs[name] = SolvedPair(modes, *(_readout(each) for each in columns))
        return cell_of(described | {"h": gram_fit.describe(inner)}, pairs, problem.plan.method)

    def solve_layer(view: View) -> tuple[Side, Cell]:
        kernel, sample = engine.fit_kernel(problem, view), problem.sample(view)
        gram = gram_by_scale(kernel.kernel, view.rows, view.rows, problem.dtype, grid.scales.min())
        varies, known_by = sample.varies(), fingerprint(sample)

        def one(scale: Array, ridge: Array) -> tuple[Side, Cell]:
            factor, penalty = at(grid.scales, scale), at(grid.ridges, ridge)
            inner = gram_view(gram(factor), penalty, sample.weights, varies, basis)
            wide = widened(kernel, factor)
            return Side(wide, _sections(wide.kernel, inner), known_by), solve_cell(inner, ridge)

        sides, cells = map_grid(one, shape, chunk)
        return jax.tree.map(lambda leaf: leaf[:, 0], sides), cells

    def solve_group(views: Sequence[View], chosen: Array) -> tuple[Side, Cell]:
        rows = jnp.stack([view.rows for view in views])[chosen]
        return map_grid(
            lambda layer: solve_layer(dataclasses.replace(views[0], rows=at(rows, layer))),
            chosen.shape,
            max(1, chunk // (shape[0] * shape[1])),
            recompute=shape[0] * shape[1] <= chunk,
        )

    hidden, cells = zip(*map(solve_group, groups, grid.layers), strict=True)
    sides = {n: Side(kernels[n], _sections(kernels[n].kernel, at(outer[0][n], 0))) for n in ranks}
    return Solved(sides, list(hidden), list(cells))


def _sections(kernel: object, view: GramView) -> Sections:
    return Sections(kernel, None, view.weights, view.means)  # pyright: ignore[reportArgumentType]


def _readout(coefficients: Array) -> Readout:
    return Readout(None, coefficients, jnp.zeros_like(coefficients[0]))  # pyright: ignore[reportArgumentType]
