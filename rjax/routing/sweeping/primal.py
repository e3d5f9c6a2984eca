"""A sweep by the primal solver: one pass over the rows for every layer, scale and ridge."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.kernels import feature_maps, landmarks
from rjax.kernels.bandwidths import gram_by_scale, widened
from rjax.kernels.base import BaseKernel
from rjax.kernels.feature_maps import FeatureMap, Landmarks
from rjax.numerics.batches import Batch
from rjax.routing import engine, feature_fit
from rjax.routing.feature_fit import ViewFacts, Whitened, whiten_sums
from rjax.routing.featurizer import COVARIATES, Featurizer, feature_map, fit_featurizer
from rjax.routing.fingerprint import fingerprint
from rjax.routing.problem import Problem, View
from rjax.routing.sweeping.grid import Cell, Grid, Side, Solved, at, cell_of, map_grid
from rjax.solvers import moments
from rjax.solvers.moments import Centered, Moments


class _Layers(NamedTuple):
    """One group: each layer's kernel at scale 1, and the rest by layer and scale."""

    kernels: BaseKernel
    maps: FeatureMap
    facts: ViewFacts
    sides: Side


def solve(
    problem: Problem,
    groups: Sequence[Sequence[View]],
    grid: Grid,
    ranks: Mapping[str, int],
    chunk: int,
) -> Solved:
    """`problem` has the outer views."""
    kernels = engine.fit_kernels(problem)
    featurizer = fit_featurizer(problem, kernels, [(name, "h") for name in ranks])
    fitted = [
        _fit_group(problem, views, chosen, grid.scales, chunk)
        for views, chosen in zip(groups, grid.layers, strict=True)
    ]
    shared, own = _accumulate(problem, featurizer, groups, fitted, grid, chunk)

    def whiten(
        view: View, mapped: FeatureMap, facts: ViewFacts, whole: Moments, ridge: Array
    ) -> tuple[Whitened, Moments]:
        sums = whole if problem.covariates is None else moments.given(whole, COVARIATES)
        facts = facts._replace(ridge=at(grid.ridges, ridge))
        return whiten_sums(view.name, view.plan.form, mapped, facts, sums, whole), sums

    def whiten_outer(view: View) -> Whitened:
        mapped = featurizer.maps[view.name]
        facts = feature_fit.view_facts(problem, view, kernels[view.name], mapped)
        return map_grid(
            lambda ridge: whiten(view, mapped, facts, shared, ridge)[0]._replace(features=None),
            grid.ridges.absolute.shape,
            chunk,
        )

    outer = {view.name: whiten_outer(view) for view in problem.views}

    def solve_group(views: Sequence[View], layers: _Layers, sums: Moments) -> Cell:
        def one(layer: Array, scale: Array, ridge: Array) -> Cell:
            mapped, facts, part = at((layers.maps, layers.facts, sums), layer, scale)
            whole = Moments(shared.weight, part.means, shared.products | part.products)
            inner, left = whiten(views[0], mapped, facts, whole, ridge)
            found = {
                n: w._replace(features=featurizer.maps[n]) for n, w in at(outer, ridge).items()
            }
            found["h"] = inner
            pairs = {n: feature_fit.solve_pair(found, left, n, "h", k) for n, k in ranks.items()}
            return cell_of({n: w.diagnostics for n, w in found.items()}, pairs, problem.plan.method)

        return map_grid(one, (*sums.weight.shape, len(grid.ridges.absolute)), chunk)

    sides = {name: Side(kernels[name], featurizer.maps[name].basis) for name in ranks}
    return Solved(sides, [f.sides for f in fitted], list(map(solve_group, groups, fitted, own)))


def _fit_group(
    problem: Problem, views: Sequence[View], chosen: Array, scales: Array, chunk: int
) -> _Layers:
    def fit(layer: Array) -> _Layers:
        # One layer is copied at a time, where stacking them would double the input.
        rows = lax.switch(at(chosen, layer), [lambda rows=view.rows: rows for view in views])
        return _fit_layer(problem, dataclasses.replace(views[0], rows=rows), scales, chunk)

    return map_grid(fit, chosen.shape, 1)


def _fit_layer(problem: Problem, view: View, scales: Array, chunk: int) -> _Layers:
    kernel, sample = engine.fit_kernel(problem, view), problem.sample(view)
    known_by = fingerprint(sample)
    if view.plan.form == "nystrom":
        anchors = landmarks.choose(kernel.kernel, sample, view.plan.size, problem.key(view))
        gram = gram_by_scale(kernel.kernel, anchors, anchors, problem.dtype, scales.min())

        def map_at(scale: Array) -> FeatureMap:
            return feature_maps.on_landmarks(widened(kernel.kernel, scale), anchors, gram(scale))
    else:
        base = feature_map(problem, view, kernel)

        def map_at(scale: Array) -> FeatureMap:
            return widened(base, scale)

    def one(place: Array) -> tuple[FeatureMap, ViewFacts, Side]:
        wide, mapped = widened(kernel, at(scales, place)), map_at(at(scales, place))
        facts = feature_fit.view_facts(problem, view, wide, mapped)
        return mapped, facts, Side(wide, mapped.basis, known_by)

    return _Layers(kernel.kernel, *map_grid(one, scales.shape, chunk))


def _accumulate(
    problem: Problem,
    featurizer: Featurizer,
    groups: Sequence[Sequence[View]],
    fitted: Sequence[_Layers],
    grid: Grid,
    chunk: int,
) -> tuple[Moments, list[Moments]]:
    """The moments of the outer views, and for each group those with H, by layer and scale."""
    pairs = featurizer.pairs(covariates=problem.covariates is not None)

    def summarize(batch: Batch) -> tuple[Moments, list[Moments]]:
        rows, covariates, hidden = batch.rows
        blocks = featurizer.blocks(rows, problem.dtype)
        if covariates is not None:
            blocks[COVARIATES] = covariates
        outer = {name: moments.center(block, batch.weights) for name, block in blocks.items()}
        own = [
            _group_moments(
                layers, jnp.stack(each)[chosen], outer, batch.weights, grid.scales, chunk
            )
            for layers, each, chosen in zip(fitted, hidden, grid.layers, strict=True)
        ]
        return moments.gather(outer, batch.weights, [p for p in pairs if "h" not in p]), own

    def merge(first: tuple, second: tuple) -> tuple[Moments, list[Moments]]:
        by_cell = jax.vmap(jax.vmap(moments.merge))
        return moments.merge(first[0], second[0]), list(map(by_cell, first[1], second[1]))

    outer_rows = {view.name: view.rows for view in problem.views}
    hidden_rows = [[view.rows for view in views] for views in groups]
    return problem.fold(summarize, merge, (outer_rows, problem.covariate_basis(), hidden_rows))


def _group_moments(
    layers: _Layers,
    rows: Array,
    outer: Mapping[str, Centered],
    weights: Array,
    scales: Array,
    chunk: int,
) -> Moments:
    dtype = weights.dtype
    pairs = [(name, "h") for name in ("h", "x", "y", COVARIATES) if name in {"h", *outer}]

    def of_layer(layer: Array) -> Moments:
        own, maps, gram = at(rows, layer), at(layers.maps, layer), None
        if isinstance(maps, Landmarks):
            kernel, anchors = at(layers.kernels, layer), maps.sections.anchors[0]
            gram = gram_by_scale(kernel, own, anchors, dtype, scales.min())

        def of_scale(place: Array) -> Moments:
            mapped = at(maps, place)
            if gram is not None and isinstance(mapped, Landmarks):
                values, missed = mapped.from_gram(own, gram(at(scales, place)))
            else:
                values, missed = mapped.features(own, dtype)
            blocks = {"h": values, "h missed": missed[:, None]}
            inner = {name: moments.center(block, weights) for name, block in blocks.items()}
            return moments.gather({**outer, **inner}, weights, pairs)

        return map_grid(of_scale, scales.shape, chunk)

    return map_grid(
        of_layer, rows.shape[:1], max(1, chunk // len(scales)), recompute=len(scales) <= chunk
    )
