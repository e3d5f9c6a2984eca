"""`sweep`: routings by layer, bandwidth and ridge, with held-out evidence to choose among them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from rjax.inputs.arguments import as_layers, checked_ranks, require_count, require_scalar
from rjax.inputs.batches import side_by_side
from rjax.inputs.rows import Rows
from rjax.kernels.base import BaseKernel
from rjax.numerics.backend import compiled, eager, is_traced, xp
from rjax.numerics.pytree import pytree, show, static
from rjax.routing import advice
from rjax.routing.cells import Choice
from rjax.routing.diagnostics import warn
from rjax.routing.gradients import with_gradients
from rjax.routing.grid import Block, cell_at, read_layers, solve_grid
from rjax.routing.options import (
    DEFAULT_KERNEL,
    Exact,
    KernelOption,
    Method,
    checked_options,
    checked_ridge,
)
from rjax.routing.results import Routing, Summary
from rjax.solvers.interface import Relative, Ridge
from rjax.stats.evaluate import PERMUTATIONS, evidence_on
from rjax.stats.evidence import Evaluation
from rjax.stats.splits import Design, by_shifts, hold_out

Forms = tuple[str, ...]


@pytree
class Sweep(Summary):
    """A `Summary` whose arrays all start with the axes (layers, scales, ridges).

    Attributes:
        scales: What the bandwidth on H was multiplied by. λ is in `h.ridge`, `x.ridge`, `y.ridge`.
        methods, forms: By layer and ridge, the method that ran and the forms of x, h and y. Where
            they differ, `method` is one that approximates, if any does, and `form` is "mixed".
        layers: The layers' names if `hs` was a dict, and else their positions.
        held_out: An `Evaluation` with the same first axes, if rows were held out.
        padding: How many rows were taken for padding, with no mask to say so.
    """

    scales: Array
    methods: tuple[tuple[Method, ...], ...] = static()
    forms: tuple[tuple[Forms, ...], ...] = static()
    layers: tuple[Any, ...] = static()
    held_out: Evaluation | None = None
    padding: Array | None = None

    def __repr__(self) -> str:
        if not isinstance(self.sigma, Array | np.ndarray) or is_traced(self):
            return Summary.__repr__(self)
        held_out = {} if self.held_out is None else {"held_out": self.held_out}
        return show(
            "Sweep",
            kind=self.kind,
            shape=self.converged.shape,
            scales=self.scales,
            sigma=self.sigma,
            tau=self.tau,
            **held_out,
            converged=np.asarray(self.converged).all(),
            method=self.method,
            approximation_error=np.asarray(self.approximation_error).max(),
            **({"advice": found} if self.converged.ndim == 3 and (found := self.advice()) else {}),
        )

    def cell(self, layer: int, scale: int = 0, ridge: int = 0) -> Summary:
        """One routing of the grid.

        Args:
            layer, scale, ridge: Positions in `hs`, `scales` and `ridges`.

        Returns:
            Its `Summary`.
        """
        shape, index = self.converged.shape, (layer, scale, ridge)
        if len(shape) != 3:
            raise ValueError("this result is a batch of sweeps; vmap over it to take a cell")
        if not all(-size <= place < size for place, size in zip(index, shape, strict=True)):
            raise IndexError(f"a sweep of shape {shape} has no cell {index}")
        whole = Summary(*(getattr(self, field.name) for field in dataclasses.fields(Summary)))
        return _described(
            cell_at(whole, index), self.methods[layer][ridge], self.forms[layer][ridge]
        )

    def problems(self) -> list[str]:
        """Why cells did not converge.

        Returns:
            Each cause once, with the first cell that has it.
        """
        causes: dict[str, tuple[int, ...]] = {}
        for index in np.argwhere(~np.asarray(self.converged)).tolist():
            for cause in self.cell(*index).problems():
                causes.setdefault(cause, tuple(index))
        return [f"in cell {index}, {cause}" for cause, index in causes.items()]

    def sentences(self, names: Sequence[str] = "xhy") -> Iterator[str]:
        """The advice on the rows, and on each layer as its first cell shows it."""
        yield from advice.about_problems(self.problems())
        yield from advice.about_padding(self.padding)
        for place, layer in enumerate(self.layers):
            cell = self.cell(place)
            for name, view in zip(
                ("x", f"layer {layer}", "y"), (cell.x, cell.h, cell.y), strict=True
            ):
                yield from advice.about_view(name, view.traits)
        if self.held_out is not None:
            yield from cell_at(self.held_out, (0, 0, 0)).sentences()

    def table(self) -> list[dict[str, Any]]:
        """The grid as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each cell and `mode`. It has the `layer`, the `scale`, H's `ridge` and
            `relative_ridge`, the `cell`'s position, and the columns of `Summary.table`; with
            held-out rows, those of `Evaluation.table` too.
        """
        rows = []
        for index in np.ndindex(self.converged.shape):
            cell = self.cell(*index)
            values = np.asarray(self.scales)[index[1]], cell.h.ridge, cell.h.relative_ridge
            # Rounded, so that the cells of one scale or ridge can be grouped by it.
            scale, ridge, relative = (float(f"{float(value):.5g}") for value in values)
            place = {"layer": self.layers[index[0]], "scale": scale, "ridge": ridge}
            place |= {"relative_ridge": relative, "cell": index}
            modes = cell.table()
            tested = cell_at(self.held_out, index).table() if self.held_out else [{}] * len(modes)
            rows += [place | mode | more for mode, more in zip(modes, tested, strict=True)]
        return rows


@eager
def sweep(
    x: ArrayLike,
    hs: Sequence[ArrayLike] | Mapping[Any, ArrayLike] | ArrayLike,
    y: ArrayLike | None = None,
    *,
    gradients: Sequence[ArrayLike] | Mapping[Any, ArrayLike] | ArrayLike | None = None,
    scales: Sequence[ArrayLike] | ArrayLike = (1.0,),
    ridges: Sequence[Ridge | None] | Ridge = (None,),
    held_out: float | None = None,
    groups: Any = None,
    shifts: bool = False,
    permutations: int = PERMUTATIONS,
    chunk: int | None = None,
    mesh: Mesh | None = None,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Sweep:
    """`route`, or `validate`, for every layer, scale and ridge, with what they share done once.

    Args:
        x, y: Views, as for `route`.
        hs: A list or a dict of layers, whose widths may differ, or one array of them.
        gradients: In the place of `y`, for causal routings: as for `causal.route`, for each layer.
        scales: Each multiplies the bandwidth on H.
        ridges: Each is a `ridge` of `route`, for all three views.
        held_out: The share of the rows to test every cell on. None fits all rows, and tests none.
        groups, shifts, permutations: With `held_out`, as for `validate`.
        chunk: The most cells to solve at once. None is what fits in a quarter of the memory, but 1
            in a program compiled for a CPU.
        mesh: Devices to divide the cells among: those along its axes that do not split the rows.
        k, kernel, method, mask, weights, covariates, key: As for `route`.

    Returns:
        A `Sweep`, whose arrays start with the axes (layers, scales, ridges).

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 4000, 2))
        >>> options = {"ridges": [0.01, 1], "k": 1, "kernel": rjax.Linear(), "held_out": 0.5}
        >>> s = rjax.sweep(x, [x, x + noise], x[:, 0], **options)
        >>> print(np.asarray(s.held_out.encoder[:, 0, :, 0]).round(1))  # layers by ridges
        [[1.  1. ]
         [0.7 0.7]]
    """
    ranks, options = checked_ranks(k), checked_options(kernel, None, method, key)
    if not isinstance(mesh, Mesh | None):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
    if held_out is None and (groups is not None or shifts):
        raise ValueError("groups and shifts say how to hold rows out, so they need held_out")
    if (y is None) == (gradients is None):
        raise ValueError("give either y, or gradients for causal routings")
    if gradients is not None and held_out is not None:
        raise ValueError(
            "held_out tests correlations with y; test what is used with causal.effects"
        )
    options = options if gradients is None else options.causal()
    named = [(name, view, options.kernels["h"]) for name, view in as_layers("hs", hs).items()]
    given = {"mask": mask, "weights": weights, "covariates": covariates, "groups": groups}
    rows, layers = read_layers(options, x, named, y, **given)
    factors = checked_scales(scales, options.kernels["h"])
    finite = all(each.feature_count(1) for each in options.kernels.values())
    grid: dict[str, Any] = {"scales": factors, "ridges": _checked_ridges(ridges, finite)}

    keep, found = _Kept(None, None, require_count("permutations", permutations)), rows.padding
    if held_out is not None:
        shifts = by_shifts(rows, groups, shifts)
        split, rows, grid["tested"] = hold_out(rows, options.seed, shifts, held_out)
        options = options.but(seed=split.fit_seed)
        keep = _Kept(split.design, split.test_seed, keep.permutations)
    grid |= {"chunk": chunk, "mesh": mesh}
    if gradients is None:
        blocks, _ = solve_grid(rows, layers, options, ranks, keep, **grid)
    else:
        blocks = [
            block._replace(layers=[place])
            for place, own in enumerate(_causal_layers(rows, hs, gradients))
            for block in solve_grid(own, [layers[place]], options, ranks, keep, **grid)[0]
        ]

    values = xp.asarray([each.value for each in factors] if factors else [1], rows.dtype)
    result = _assemble(blocks, values, tuple(hs if isinstance(hs, Mapping) else range(len(named))))
    result = dataclasses.replace(
        result, padding=xp.asarray(0 if found is None else found, np.int32)
    )
    if not is_traced(result) and (failed := np.count_nonzero(~np.asarray(result.converged))):
        warn(f"{failed} of {result.converged.size} cells did not converge: {result.problems()[0]}")
    return result


def _causal_layers(rows: Rows, hs: Any, gradients: Any) -> Iterator[Rows]:
    """The rows of each layer alone, with its own gradients."""
    layers, given = as_layers("gradients", hs), as_layers("gradients", gradients)
    if layers.keys() != given.keys():
        raise ValueError("gradients must have an entry for each layer of hs, under the same key")
    for place, (name, layer) in enumerate(layers.items()):
        own = rows.only(**{"x": "x", "h[0]": f"h[{place}]"}).but(layout=rows.layout)
        yield with_gradients(own, side_by_side(name, given[name], np.shape(layer)), name)


def checked_scales(scales: Any, kernel: BaseKernel) -> list[Choice] | None:
    """None if there is nothing to multiply."""
    values = _as_list("scales", scales)
    found = [Choice(each, require_scalar(f"scales[{i}]", each)) for i, each in enumerate(values)]
    if len(values) == 1 and (not kernel.has_bandwidth if is_traced(values) else values[0] == 1):
        return None
    if not kernel.has_bandwidth:
        raise ValueError(f"scales multiply the bandwidth on H, and {kernel!r} has none")
    return found


def _checked_ridges(ridges: Any, finite: bool) -> list[Choice]:
    found = []
    for place, given in enumerate(_as_list("ridges", ridges)):
        if isinstance(given, tuple | list):
            raise ValueError(f"ridges[{place}] must be one ridge for all views, not {given!r}")
        ridge, valid = checked_ridge(f"every view, ridges[{place}],", given, finite=finite)
        found.append(Choice(dict.fromkeys("xhy", ridge), valid))
    return found


def _as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, Relative) and np.ndim(values.rho) == 1:
        return [Relative(rho) for rho in _as_list(name, values.rho)]
    if isinstance(values, Array | np.ndarray) and values.ndim == 1:
        values = list(values if is_traced(values) else np.asarray(values))
    if not isinstance(values, Sequence) or isinstance(values, str) or not values:
        raise ValueError(f"{name} must be a list of at least one value, not {values!r}")
    return list(values)


@pytree
class _Kept:
    """What a sweep keeps of a cell: its summary, and its evidence on any held-out rows."""

    design: Design | None
    seed: Any
    permutations: int = static()

    def __call__(self, routing: Routing, tested: Rows | None) -> tuple[Summary, Evaluation | None]:
        if tested is None or self.design is None:
            return routing.summary, None
        return routing.summary, evidence_on(
            routing, tested, self.design, self.seed, self.permutations
        )


def _assemble(blocks: Sequence[Block], scales: Array, layers: tuple[Any, ...]) -> Sweep:
    shape = len(layers), 1 + max(max(block.ridges) for block in blocks)
    sources, owners, start = np.zeros(shape, np.int32), np.zeros(shape, int), 0
    for number, block in enumerate(blocks):
        places, count = np.ix_(block.layers, block.ridges), len(block.layers) * len(block.ridges)
        sources[places] = np.arange(start, start + count).reshape(len(block.layers), -1)
        owners[places], start = number, start + count
    summaries = [block.cells[0] for block in blocks]
    forms = [(each.x.form, each.h.form, each.y.form) for each in summaries]

    ran = [summaries[number].method for number in owners.flat]
    method = next((each for each in ran if not isinstance(each, Exact)), ran[0])
    common = tuple(each[0] if len(set(each)) == 1 else "mixed" for each in zip(*forms, strict=True))
    ranked = all(each.h.rank is not None for each in summaries)
    alike = [(_described(b.cells[0], method, common, ranked), b.cells[1]) for b in blocks]
    summary, held_out = alike[0] if len(alike) == 1 else _join(alike, sources)
    return Sweep(
        **vars(summary),
        scales=scales,
        methods=tuple(tuple(summaries[number].method for number in row) for row in owners),
        forms=tuple(tuple(forms[number] for number in row) for row in owners),
        layers=layers,
        held_out=held_out,
    )


def _described(summary: Summary, method: Method, forms: Forms, ranked: bool = True) -> Summary:
    changes: dict = {"method": method}
    for name, form in zip("xhy", forms, strict=True):
        view = getattr(summary, name)
        changes[name] = dataclasses.replace(view, form=form, rank=view.rank if ranked else None)
    return dataclasses.replace(summary, **changes)


@compiled()
def _join(blocks: list[Any], sources: np.ndarray) -> Any:
    def join(*parts: Array) -> Array:
        flat = [p.swapaxes(1, 2).reshape(-1, p.shape[1], *p.shape[3:]) for p in parts]
        return xp.concatenate(flat)[sources].swapaxes(1, 2)

    return jax.tree.map(join, *blocks)
