"""The one path over a part of a grid, with each stage mapped over the axes that it depends on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from rjax.inputs.arguments import Valid, all_of
from rjax.inputs.rows import Rows
from rjax.kernels.base import BaseKernel
from rjax.kernels.feature_maps import Landmarks
from rjax.kernels.sample import Sample
from rjax.numerics import backend
from rjax.numerics.backend import compiled, xp
from rjax.numerics.grids import at, in_threads, map_grid, one_of, spread
from rjax.routing import definition, statistics
from rjax.routing.definition import View
from rjax.routing.options import Options, Plan, ViewPlan
from rjax.routing.results import Routing, Summary
from rjax.routing.statistics import FittedView, Statistics
from rjax.solvers import moments
from rjax.solvers.growing import Span
from rjax.solvers.products import Products

# From a cell's routing and its held-out rows, if any, to what is kept: it or its summary, and
# anything more. It must be a pytree.
Finish = Callable[[Routing, Any], tuple[Summary, Any]]


class Choice(NamedTuple):
    """One place on an axis of the grid: a kernel for a layer, a scale, or ridges by role."""

    value: Any
    valid: Valid = True


def member_name(group: int, member: int) -> str:
    return f"h[{group}, {member}]"


class Shared(NamedTuple):
    options: Options
    layers: list[list[Choice]]
    tested: Rows | None
    finish: Finish


@compiled(4, 5, 6, 7)
def solve_cells(
    rows: Rows,
    shared: Shared,
    scales: Sequence[Choice] | None,
    ridges: list[Choice],
    plans: tuple[tuple[ViewPlan, ...], ...],
    k: tuple[int, int],
    chunk: int,
    mesh: Mesh | None,
) -> list[Any]:
    """The cells of each group of one piece. `plans` has those of x, h and y for each group."""

    def on_rows(rows: Rows, shared: Shared, scales: Any, ridges: list[Choice]) -> list[Any]:
        def penalties(ridge: Choice) -> Choice:
            # With the count as an array none is mild, so that all have one structure.
            own, counted = shared.options.but(ridges=ridge.value), xp.asarray(rows.counted())
            return Choice({n: own.penalty(n, counted, rows.dtype) for n in "xhy"}, ridge.valid)

        def cells(
            grid: tuple[list[Array], Choice, Choice], given: tuple[Rows, Shared]
        ) -> list[Any]:
            return _Cells(*given, *grid, plans, k, chunk, widens=scales is not None).solve()

        choices = [*(scales or []), *ridges, *(each for group in shared.layers for each in group)]
        guarded = rows.guarded(shared.options.valid & all_of(each.valid for each in choices))
        factors = [Choice(xp.asarray(s.value, rows.dtype), s.valid) for s in scales or [Choice(1)]]
        layers = [xp.arange(len(group), dtype=np.int32) for group in shared.layers]
        grid = layers, _stack(factors), _stack(list(map(penalties, ridges)))
        return spread(cells, grid, (guarded, shared), mesh, rows.axes)

    plan = Plan(len(rows), dict(enumerate(view for group in plans for view in group)))  # pyright: ignore[reportArgumentType]
    return definition.run(on_rows, rows, plan, shared, scales, ridges)


def _stack(choices: list[Choice]) -> Choice:
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *choices)


def _starting_from(view: View, span: Span | None) -> View:
    if span is None:
        return view
    return dataclasses.replace(view, form=dataclasses.replace(view.form, span=span))


# From a group and a layer's place in it, to a function from a scale's place to the statistics of H.
_Hidden = Callable[[int, Any], Callable[[Any], Statistics]]


class _Cells:
    """What the cells of one part share: the fitted X and Y, and the choices along each axis."""

    def __init__(
        self,
        rows: Rows,
        shared: Shared,
        layers: list[Array],
        scales: Choice,
        ridges: Choice,
        plans: tuple[tuple[ViewPlan, ...], ...],
        k: tuple[int, int],
        chunk: int,
        *,
        widens: bool,
    ) -> None:
        self.rows, self.shared, self.layers, self.scales = rows, shared, layers, scales
        self.ridges, self.plans, self.k, self.chunk, self.widens = ridges, plans, k, chunk, widens
        self.valid = rows.valid & shared.options.valid
        self.covariates = statistics.white_covariates(rows)
        plan = Plan(len(rows), {"x": plans[0][0], "y": plans[0][2]})
        self.outer = statistics.fit_views(rows, shared.options, plan)

    def solve(self) -> list[Any]:
        outer, hidden = (
            self._from_grams() if self.plans[0][0].form == "gram" else self._from_moments()
        )
        shape = len(self.scales.value), len(self.ridges.valid)  # pyright: ignore[reportArgumentType]

        def whiten(found: Statistics, role: str, ridge: Any) -> View:
            chosen = at(self.ridges, ridge)
            return definition.whiten(found, chosen.value[role], chosen.valid)

        def by_ridge(name: str) -> View:
            return map_grid(functools.partial(whiten, outer[name], name), shape[1:], self.chunk)

        x, y = backend.in_parallel(by_ridge, "xy")

        def solve_layer(group: int, layer: Any) -> Any:
            at_scale, tested = hidden(group, layer), self.shared.tested
            if tested is not None:
                h = one_of(self._members(group, tested.views), at(self.layers[group], layer))
                tested = tested.but(views={"x": tested.views["x"], "h": h, "y": tested.views["y"]})

            def of_scale(scale: Any) -> Any:
                sums = at_scale(scale)
                spans = self._shared_spans(x, sums, y)

                def cell(ridge: Any) -> Any:
                    first, last = map(_starting_from, (at(x, ridge), at(y, ridge)), spans)
                    found = definition.routing(first, whiten(sums, "h", ridge), last, self.k)
                    return self.shared.finish(found, tested)

                return map_grid(cell, shape[1:], self.chunk)

            return map_grid(of_scale, shape[:1], max(1, self.chunk // shape[1]))

        return [self._by_layer(solve_layer, g, math.prod(shape)) for g in range(len(self.layers))]

    def _shared_spans(self, x: View, h: Statistics, y: View) -> list[Span | None]:
        """For each pair, the span that it grows at the middle ridge, for all to start from."""
        penalties = self.ridges.value["h"]
        if not isinstance(h.sums, Products) or len(penalties.rows) == 1:
            return [None, None]
        sizes = penalties.absolute + penalties.relative * h.sums.trace
        middle = xp.argsort(sizes)[len(sizes) // 2]
        inner = h.sums.whiten(at(penalties, middle))
        sides = list(zip(at((x.form, y.form), middle), self.k, strict=True))
        return backend.in_parallel(lambda side: side[0].grown_span(inner, side[1]), sides)

    def _from_grams(self) -> tuple[dict[str, Statistics], _Hidden]:
        iterates = Plan(len(self.rows), dict(zip("xhy", self.plans[0], strict=True))).iterates

        def outer(name: str) -> Statistics:
            view = self.outer[name]
            return statistics.gram_statistics(
                self.rows, name, view, self.covariates, self.valid, iterates
            )

        def hidden(group: int, layer: Any) -> Callable[[Any], Statistics]:
            rows, view, valid = self._fit(group, layer, stack=True)
            gram = self._gram_by_scale(view.kernel.kernel, rows.views["h"], rows.views["h"])

            def at_scale(scale: Any) -> Statistics:
                wide, sound = self._widened(view, rows, scale), valid & at(self.scales, scale).valid
                return statistics.gram_statistics(
                    rows, "h", wide, self.covariates, sound, iterates, gram(scale)
                )

            return at_scale

        return dict(zip("xy", backend.in_parallel(outer, "xy"), strict=True)), hidden

    def _from_moments(self) -> tuple[dict[str, Statistics], _Hidden]:
        groups, scales = range(len(self.layers)), self.scales.value.shape

        def fit(group: int, layer: Any) -> tuple:
            rows, view, valid = self._fit(group, layer, stack=False)
            wide = map_grid(functools.partial(self._widened, view, rows), scales, self.chunk)
            return view.kernel.kernel, wide, Sample.of(rows, "h").varies(), valid

        size = in_threads(self.chunk)
        fitted = [map_grid(functools.partial(fit, g), self.layers[g].shape, size) for g in groups]

        def summarize(views: Mapping[str, Array], covariates: Any, weights: Array) -> list:
            sums, partners = statistics.batch_moments(self.outer, views, covariates, weights)

            def of_layer(group: int, layer: Any) -> moments.Moments:
                own = one_of(self._members(group, views), at(self.layers[group], layer))
                kernel, wide = at(fitted[group][:2], layer)
                gram = None
                if isinstance(wide.features, Landmarks):
                    gram = self._gram_by_scale(kernel, own, wide.features.sections.anchors[0])

                def of_scale(scale: Any) -> moments.Moments:
                    given = "h", at(wide, scale), own, weights, partners, gram and gram(scale)
                    return statistics.view_moments(*given)[0]

                return map_grid(of_scale, scales, self.chunk)

            return [sums, *(self._by_layer(of_layer, group, scales[0]) for group in groups)]

        # With many layers, threads share one batch, so that each needs no totals of its own.
        many = sum(map(len, self.layers)) * scales[0] >= backend.workers()
        sums, *own = statistics.fold(
            self.rows,
            self.covariates,
            summarize,
            lambda first, second: list(map(moments.merge, first, second)),
            threads=1 if many and self.chunk > 1 else None,
        )

        def outer(name: str) -> Statistics:
            varies = Sample.of(self.rows, name).varies()
            return statistics.feature_statistics(name, self.outer, sums, varies, self.valid)

        def hidden(group: int, layer: Any) -> Callable[[Any], Statistics]:
            _, wide, varies, valid = at(fitted[group], layer)

            def at_scale(scale: Any) -> Statistics:
                views = self.outer | {"h": at(wide, scale)}
                both = moments.union([sums, at(own[group], layer, scale)])
                sound = valid & at(self.scales, scale).valid
                return statistics.feature_statistics("h", views, both, varies, sound)

            return at_scale

        return {name: outer(name) for name in "xy"}, hidden

    def _by_layer(self, function: Callable[[int, Any], Any], group: int, each: int) -> Any:
        """`function` for every layer of a group, where one layer has `each` cells."""
        one, size = functools.partial(function, group), max(1, self.chunk // each)
        return map_grid(one, self.layers[group].shape, size, recompute=each <= self.chunk)

    def _members(self, group: int, by_name: Mapping[str, Any]) -> list[Any]:
        return [by_name[member_name(group, i)] for i in range(len(self.shared.layers[group]))]

    def _fit(self, group: int, layer: Any, *, stack: bool) -> tuple[Rows, FittedView, Valid]:
        by_name = self.rows.views, self.rows.origins, self.rows.names
        parts = (self._members(group, each) for each in by_name)
        members, place = (
            list(zip(*parts, self.shared.layers[group], strict=True)),
            at(self.layers[group], layer),
        )
        view, origin, names, (kernel, valid) = one_of(members, place, stack=stack)
        rows = self.rows.but(views={"h": view}, origins={"h": origin}, names={"h": names})
        options = self.shared.options
        options = options.but(kernels=options.kernels | {"h": kernel})
        return (
            rows,
            statistics.fit_view(rows, "h", options, self.plans[group][1]),
            self.valid & valid,
        )

    def _widened(self, view: FittedView, rows: Rows, scale: Any) -> FittedView:
        return (
            view.widened(at(self.scales, scale).value, Sample.of(rows, "h"))
            if self.widens
            else view
        )

    def _gram_by_scale(self, kernel: BaseKernel, a: Array, b: Array) -> Callable[[Any], Array]:
        """From a scale's place to the reduced Gram matrix, with the distances taken once."""
        if not self.widens:
            gram = kernel.gram(a, b, self.rows.dtype, reduced=True)
            return lambda _: gram
        by_scale = kernel.gram_by_scale(a, b, self.rows.dtype, self.scales.value.min())
        return lambda scale: by_scale(at(self.scales, scale).value)
