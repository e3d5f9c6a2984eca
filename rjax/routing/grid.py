"""Routings for a grid of layers, scales and ridges, cut into parts that fit in memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from rjax.inputs.arguments import all_of, require_count
from rjax.inputs.rows import Rows, checked_apart
from rjax.kernels.base import BaseKernel
from rjax.numerics.backend import compiled, eager, is_traced
from rjax.numerics.grids import in_threads
from rjax.numerics.memory import device_bytes, too_large
from rjax.routing import definition
from rjax.routing.cells import Choice, Finish, Shared, member_name, solve_cells
from rjax.routing.diagnostics import announced
from rjax.routing.landmarks import refined, routing_pairs
from rjax.routing.options import NoRidge, Options, Plan, make_plan, method_of
from rjax.routing.results import Routing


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
    """The checked rows, where layer i of (name, view, kernel) is "h[i]"; and their kernels.

    For a causal routing there is no `y` yet.
    """
    labels = {f"h[{place}]": name for place, (name, *_) in enumerate(layers)}
    outer = {"x": x} if options.is_causal else {"x": x, "y": y}
    views = outer | {name: view for name, view, _ in layers}
    kernels = options.kernels | {name: kernel for name, _, kernel in layers}
    expected = {name: kernels[name].expected() for name in views}
    rows, valid = checked_apart(views, expected, **given)
    rows = rows.only(**{name: name for name in outer}, **labels).but(
        groups=rows.groups,
        group_count=rows.group_count,
        layout=rows.layout,
        valid=rows.valid & all_of(valid[name] for name in outer),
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
        each = largest._replace(needs_factors=True).working_bytes(rows.dtype)  # H's are held
        if max(each, held) > memory and not is_traced(rows):
            job = f"a sweep by {method_of(list(largest.views.values()))} on {len(rows):,} rows"
            remedy = "use fewer scales, or method=Nystrom(m) with a smaller m"
            raise too_large(job, max(each, held), memory, remedy)
        # XLA on a CPU gains nothing from a batch, and loses its caches to it.
        size = max(1, (memory - held) // each // 4)
        size = in_threads(size) if devices[0].platform == "cpu" else size
        size = size if chunk is None else require_count("chunk", chunk)
        size = min(size, sum(map(len, piece.groups)) * count * len(piece.ridges))

        names = {"x": "x", "y": "y"}
        for number, group in enumerate(piece.groups):
            names |= {member_name(number, i): f"h[{place}]" for i, place in enumerate(group)}
        own = tested and tested.only(**names).but(
            groups=tested.groups, group_count=tested.group_count
        )
        given = [[layers[place] for place in group] for group in piece.groups]
        chosen = [ridges[place] for place in piece.ridges]
        shared = Shared(options.but(ridges=chosen[0].value), given, own, finish)
        plans = tuple(tuple(plan.views.values()) for plan in piece.plans)
        found = solve_cells(rows.only(**names), shared, scales, chosen, plans, k, size, mesh)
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
