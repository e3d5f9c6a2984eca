"""Routings for a grid of layers, scales and ridges, over statistics that are taken once."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from rjax.inputs.arguments import Valid, all_of, require_count
from rjax.inputs.rows import Rows, checked_apart
from rjax.kernels.base import BaseKernel
from rjax.kernels.feature_maps import Landmarks
from rjax.kernels.sample import Sample
from rjax.numerics import backend
from rjax.numerics.backend import compiled, eager, is_traced, on_host, xp
from rjax.numerics.grids import at, map_grid, one_of, spread
from rjax.numerics.memory import device_bytes, too_large
from rjax.routing import definition, statistics
from rjax.routing.diagnostics import announced
from rjax.routing.landmarks import refined, routing_pairs
from rjax.routing.options import NoRidge, Options, Plan, ViewPlan, make_plan, method_of
from rjax.routing.results import Routing, Summary
from rjax.routing.statistics import FittedView, Statistics
from rjax.solvers import moments

# From a cell's routing and its held-out rows, if any, to what is kept: it or its summary, and
# anything more. It must be a pytree.
Finish = Callable[[Routing, Any], tuple[Summary, Any]]


class Choice(NamedTuple):
    """One place on an axis of the grid: a kernel for a layer, a scale, or ridges by role."""

    value: Any
    valid: Valid = True


class Block(NamedTuple):
    """Some layers and ridges, by position. `cells` start with the axes (layers, scales, ridges)."""

    layers: list[int]
    ridges: list[int]
    cells: Any


def read_layers(
    options: Options,
    x: Any,
    layers: Sequence[tuple[str, Any, BaseKernel]],
    y: Any,
    **given: Any,
) -> tuple[Rows, list[Choice]]:
    """The checked rows, where layer i of (name, view, kernel) is "h[i]"; and their kernels."""
    labels = {f"h[{place}]": name for place, (name, *_) in enumerate(layers)}
    views = {"x": x, "y": y} | {name: view for name, view, _ in layers}
    kernels = options.kernels | {name: kernel for name, _, kernel in layers}
    expected = {name: kernels[name].expected() for name in views}
    rows, valid = checked_apart(views, expected, **given)
    rows = rows.only(x="x", y="y", **labels).but(
        groups=rows.groups,
        group_count=rows.group_count,
        layout=rows.layout,
        valid=rows.valid & valid["x"] & valid["y"],
    )
    return rows, [Choice(kernel, valid[name] & kernel.check("h")) for name, _, kernel in layers]


def solve_grid(
    rows: Rows,
    layers: Sequence[Choice],
    options: Options,
    k: tuple[int, int],
    finish: Finish,
    **grid: Any,
) -> tuple[list[Block], Options]:
    """`finish` of every cell, and the options that gave all of them landmarks enough.

    With no `scales` or `ridges` in `grid`, that axis has the options' own.
    """

    def pairs_of(found: tuple[list[Block], Options]) -> list[Any]:
        return [pair for block in found[0] for pair in routing_pairs(block.cells[0])]

    def solve(options: Options) -> tuple[list[Block], Options]:
        return _solve_blocks(rows, layers, options, k, finish, **grid), options

    # One of the layers' kernels stands for all, in choosing how many landmarks come next.
    return refined(
        solve, rows, options.but(kernels=options.kernels | {"h": layers[0].value}), pairs_of
    )


def _solve_blocks(
    rows: Rows,
    layers: Sequence[Choice],
    options: Options,
    k: tuple[int, int],
    finish: Finish,
    *,
    scales: Sequence[Choice] | None = None,
    ridges: Sequence[Choice] | None = None,
    tested: Rows | None = None,
    chunk: int | None = None,
    mesh: Mesh | None = None,
) -> list[Block]:
    ridges = ridges or [Choice(options.ridges)]
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    memory, blocks, count = device_bytes(devices), [], len(scales or [1])
    for piece in _pieces(rows, layers, options, count, ridges, memory // 2):
        held = sum(piece.held_bytes(rows, count))
        largest = max(piece.plans, key=lambda plan: plan.working_bytes(rows.dtype))
        each = largest.working_bytes(rows.dtype)
        if max(each, held) > memory and not is_traced(rows):
            job = f"a sweep by {method_of(list(largest.views.values()))} on {len(rows):,} rows"
            remedy = "use fewer scales, or method=Nystrom(m) with a smaller m"
            raise too_large(job, max(each, held), memory, remedy)
        # XLA on a CPU gains nothing from a batch, and loses its caches to it.
        in_turn = devices[0].platform == "cpu" and not on_host()
        size = 1 if in_turn else max(1, (memory - held) // each // 4)
        size = size if chunk is None else require_count("chunk", chunk)
        size = min(size, sum(map(len, piece.groups)) * count * len(piece.ridges))

        names = {"x": "x", "y": "y"}
        for number, group in enumerate(piece.groups):
            names |= {_name(number, i): f"h[{place}]" for i, place in enumerate(group)}
        own = tested and tested.only(**names).but(
            groups=tested.groups, group_count=tested.group_count
        )
        given = [[layers[place] for place in group] for group in piece.groups]
        chosen = [ridges[place] for place in piece.ridges]
        shared = _Shared(options.but(ridges=chosen[0].value), given, own, finish)
        plans = tuple(tuple(plan.views.values()) for plan in piece.plans)
        found = _solve(rows.only(**names), shared, scales, chosen, plans, k, size, mesh)
        blocks += [
            Block(g, piece.ridges, cells) for g, cells in zip(piece.groups, found, strict=True)
        ]
    return blocks


@eager
def route_layers(
    rows: Rows,
    layers: Sequence[Choice],
    options: Options,
    k: tuple[int, int],
    scales: Sequence[Choice] | None = None,
) -> list[list[Routing]]:
    """What `route` gives for each layer and scale, with X and Y fitted once."""
    found = {}
    whole = jax.tree_util.Partial(_whole)
    blocks, options = solve_grid(rows, layers, options, k, whole, scales=scales)
    for block in blocks:
        for i, place in enumerate(block.layers):
            own, kernel = rows.only(x="x", h=f"h[{place}]", y="y"), layers[place].value
            kernels = [kernel] if scales is None else [kernel.widened(s.value) for s in scales]
            found[place] = []
            for j, kernel in enumerate(kernels):
                cell = announced(cell_at(block.cells[0], (i, j, 0)))
                cell = definition.with_provenance(
                    cell, own, options.but(kernels=options.kernels | {"h": kernel})
                )
                found[place].append(definition.with_layout(cell, own, "xhy"))
    return [found[place] for place in range(len(layers))]


@compiled()
def cell_at(cells: Any, index: tuple[Any, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], cells)


def _whole(routing: Routing, _: None) -> tuple[Routing, None]:
    return routing, None


def _name(group: int, member: int) -> str:
    return f"h[{group}, {member}]"


class _Piece(NamedTuple):
    """Layers, in groups of one shape and plan, and ridges, that share the statistics of X and Y."""

    groups: list[list[int]]
    plans: list[Plan]
    ridges: list[int]

    def held_bytes(self, rows: Rows, scales: int) -> tuple[int, int]:
        """What is kept between cells: of X and Y for all ridges, and of the layers."""
        found = [
            plan.shared_bytes(rows.dtype, rows.views[f"h[{group[0]}]"].shape[1], len(group), scales)
            for group, plan in zip(self.groups, self.plans, strict=True)
        ]
        return found[0][0] * len(self.ridges), sum(by_layer for _, by_layer in found)


def _pieces(
    rows: Rows,
    layers: Sequence[Choice],
    options: Options,
    scales: int,
    ridges: Sequence[Choice],
    memory: int,
) -> Iterator[_Piece]:
    """Split the grid into the fewest parts whose shared statistics fit in `memory` bytes."""
    kinds: dict[tuple, list[int]] = {}
    for place, ridge in enumerate(ridges):  # a literal 0 changes the plan
        kinds.setdefault(tuple(isinstance(ridge.value[n], NoRidge) for n in "xhy"), []).append(
            place
        )
    for places in kinds.values():
        families: dict[Any, dict[Any, tuple[list[int], Plan]]] = {}
        for place, layer in enumerate(layers):
            own = rows.only(x="x", h=f"h[{place}]", y="y")
            kernels = options.kernels | {"h": layer.value}
            widths = {name: view.shape[1] for name, view in own.views.items()}
            plan = make_plan(
                len(rows), widths, options.but(kernels=kernels, ridges=ridges[places[0]].value)
            )
            leaves, structure = jax.tree.flatten(
                (own.views["h"], own.origins["h"], own.names["h"], layer.value)
            )
            shape = structure, *((np.shape(a), getattr(a, "dtype", None)) for a in leaves)
            family = families.setdefault((plan.views["x"], plan.views["y"]), {})
            family.setdefault((shape, plan.views["h"]), ([], plan))[0].append(place)
        for family in families.values():
            whole = _Piece(*map(list, zip(*family.values(), strict=True)), places)  # pyright: ignore[reportCallIssue]
            by_ridge, by_layer = whole.held_bytes(rows, scales)
            parts = [whole]
            if 2 * by_layer > memory:
                alone = [_Piece([group], [plan], places) for group, plan in family.values()]
                parts = [
                    each._replace(groups=[part])
                    for each in alone
                    for part in _even_parts(
                        each.groups[0], 2 * each.held_bytes(rows, scales)[1] / memory
                    )
                ]
            for some in _even_parts(places, 2 * by_ridge / memory):
                yield from (part._replace(ridges=some) for part in parts)


def _even_parts(items: list[int], parts: float) -> list[list[int]]:
    """Of one length, so that they compile once: the last may overlap the one before it."""
    most = max(1, math.floor(len(items) / max(parts, 1)))
    size = math.ceil(len(items) / math.ceil(len(items) / most))
    starts = (min(start, len(items) - size) for start in range(0, len(items), size))
    return [items[start : start + size] for start in starts]


class _Shared(NamedTuple):
    options: Options
    layers: list[list[Choice]]
    tested: Rows | None
    finish: Finish


@compiled(4, 5, 6, 7)
def _solve(
    rows: Rows,
    shared: _Shared,
    scales: Sequence[Choice] | None,
    ridges: list[Choice],
    plans: tuple[tuple[ViewPlan, ...], ...],
    k: tuple[int, int],
    chunk: int,
    mesh: Mesh | None,
) -> list[Any]:
    """The cells of each group of one piece. `plans` has those of x, h and y for each group."""

    def on_rows(rows: Rows, shared: _Shared, scales: Any, ridges: list[Choice]) -> list[Any]:
        def penalties(ridge: Choice) -> Choice:
            own, counted = shared.options.but(ridges=ridge.value), rows.counted()
            return Choice({n: own.penalty(n, counted, rows.dtype) for n in "xhy"}, ridge.valid)

        def cells(
            grid: tuple[list[Array], Choice, Choice], given: tuple[Rows, _Shared]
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


# From a group and a layer's place in it, to a function from a scale's place to the statistics of H.
_Hidden = Callable[[int, Any], Callable[[Any], Statistics]]


class _Cells:
    """The one path, with each stage mapped over the axes of the grid that it depends on."""

    def __init__(
        self,
        rows: Rows,
        shared: _Shared,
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
        self.outer = statistics.fit_views(rows.only(x="x", y="y"), shared.options, plan)

    def solve(self) -> list[Any]:
        outer, hidden = (
            self._from_grams() if self.plans[0][0].form == "gram" else self._from_moments()
        )
        shape = len(self.scales.value), len(self.ridges.valid)  # pyright: ignore[reportArgumentType]

        def whiten(found: Statistics, role: str, ridge: Any) -> definition.View:
            chosen = at(self.ridges, ridge)
            return definition.whiten(found, chosen.value[role], chosen.valid)

        def by_ridge(name: str) -> definition.View:
            return map_grid(functools.partial(whiten, outer[name], name), shape[1:], self.chunk)

        x, y = backend.in_parallel(by_ridge, "xy")

        def solve_layer(group: int, layer: Any) -> Any:
            at_scale, tested = hidden(group, layer), self.shared.tested
            if tested is not None:
                h = one_of(self._members(group, tested.views), at(self.layers[group], layer))
                tested = tested.but(views={"x": tested.views["x"], "h": h, "y": tested.views["y"]})

            def cell(scale: Any, ridge: Any) -> Any:
                h = whiten(at_scale(scale), "h", ridge)
                found = definition.routing(at(x, ridge), h, at(y, ridge), self.k)
                return self.shared.finish(found, tested)

            return map_grid(cell, shape, self.chunk)

        return [self._by_layer(solve_layer, g, math.prod(shape)) for g in range(len(self.layers))]

    def _from_grams(self) -> tuple[dict[str, Statistics], _Hidden]:
        def outer(name: str) -> Statistics:
            view = self.outer[name]
            return statistics.gram_statistics(self.rows, name, view, self.covariates, self.valid)

        def hidden(group: int, layer: Any) -> Callable[[Any], Statistics]:
            rows, view, valid = self._fit(group, layer, stack=True)
            gram = self._gram_by_scale(view.kernel.kernel, rows.views["h"], rows.views["h"])

            def at_scale(scale: Any) -> Statistics:
                wide, sound = self._widened(view, rows, scale), valid & at(self.scales, scale).valid
                return statistics.gram_statistics(
                    rows, "h", wide, self.covariates, sound, gram(scale)
                )

            return at_scale

        return dict(zip("xy", backend.in_parallel(outer, "xy"), strict=True)), hidden

    def _from_moments(self) -> tuple[dict[str, Statistics], _Hidden]:
        groups, scales = range(len(self.layers)), self.scales.value.shape

        def fit(group: int, layer: Any) -> tuple:
            rows, view, valid = self._fit(group, layer, stack=False)
            wide = map_grid(functools.partial(self._widened, view, rows), scales, self.chunk)
            return view.kernel.kernel, wide, Sample.of(rows, "h").varies(), valid

        size = self.chunk if on_host() else 1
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
        return [by_name[_name(group, i)] for i in range(len(self.shared.layers[group]))]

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
