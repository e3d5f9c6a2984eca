"""The result of `sweep`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.display import show
from rjax.numerics.pytree import pytree, static
from rjax.routing.methods import Exact, Method
from rjax.routing.results import Summary

Forms = tuple[str, ...]
_FIELDS = [field.name for field in dataclasses.fields(Summary)]


@pytree
class Sweep(Summary):
    """A `Summary` whose arrays all start with the axes (layers, scales, ridges).

    Attributes:
        scales: What the bandwidth on H was multiplied by. λ is in `h.ridge`, `x.ridge`, `y.ridge`.
        methods, forms: By layer and ridge, the method that ran and the forms of x, h and y. Where
            they differ, `method` is one that approximates, if any does, and `form` is "mixed".
    """

    scales: Array
    methods: tuple[tuple[Method, ...], ...] = static()
    forms: tuple[tuple[Forms, ...], ...] = static()

    def __repr__(self) -> str:
        if not isinstance(self.sigma, Array | np.ndarray):
            return Summary.__repr__(self)
        return show(
            "Sweep",
            shape=self.converged.shape,
            scales=self.scales,
            sigma=self.sigma,
            tau=self.tau,
            converged=self.converged.all(),
            method=self.method,
            approximation_error=self.approximation_error.max(),
        )

    def cell(self, layer: int, scale: int = 0, ridge: int = 0) -> Summary:
        """The summary of one routing, by its position in `hs`, `scales` and `ridges`."""
        shape, index = self.converged.shape, (layer, scale, ridge)
        if len(shape) != 3:
            raise ValueError("this result is a batch of sweeps; vmap over it to take a cell")
        if not all(-size <= place < size for place, size in zip(index, shape, strict=True)):
            raise IndexError(f"a sweep of shape {shape} has no cell {index}")
        summary = _pick(Summary(*(getattr(self, name) for name in _FIELDS)), index)
        return _described(summary, self.methods[layer][ridge], self.forms[layer][ridge])

    def problems(self) -> list[str]:
        """Why cells did not converge, each cause once, with the first cell that has it."""
        causes: dict[str, tuple[int, ...]] = {}
        for index in np.argwhere(~np.asarray(self.converged)).tolist():
            for cause in self.cell(*index).problems():
                causes.setdefault(cause, tuple(index))
        return [f"in cell {index}, {cause}" for cause, index in causes.items()]


def assemble(
    blocks: Sequence[Summary],
    places: Sequence[tuple[list[int], list[int]]],
    scales: Array,
    methods: tuple[tuple[Method, ...], ...],
    forms: tuple[tuple[Forms, ...], ...],
) -> Sweep:
    """From blocks of the grid, each with the positions of its layers and of its ridges."""
    ran = [method for row in methods for method in row]
    method = next((m for m in ran if not isinstance(m, Exact)), ran[0])
    by_view = zip(*(cell for row in forms for cell in row), strict=True)
    common = tuple(each[0] if len(set(each)) == 1 else "mixed" for each in by_view)
    ranked = all(block.h.rank is not None for block in blocks)
    alike = [_described(block, method, common, ranked) for block in blocks]

    sources, start = np.zeros((len(methods), len(methods[0])), np.int32), 0
    for layers, ridges in places:
        count = len(layers) * len(ridges)
        sources[np.ix_(layers, ridges)] = np.arange(start, start + count).reshape(len(layers), -1)
        start += count
    in_order = len(alike) == 1 and (sources.ravel() == np.arange(sources.size)).all()
    summary = alike[0] if in_order else _join(alike, sources)
    return Sweep(**vars(summary), scales=scales, methods=methods, forms=forms)


def _described(summary: Summary, method: Method, forms: Forms, ranked: bool = True) -> Summary:
    changes: dict = {"method": method}
    for name, form in zip("xhy", forms, strict=True):
        view = getattr(summary, name)
        changes[name] = dataclasses.replace(view, form=form, rank=view.rank if ranked else None)
    return dataclasses.replace(summary, **changes)


@jax.jit
def _join(blocks: list[Summary], sources: Array) -> Summary:
    def join(*parts: Array) -> Array:
        flat = [p.swapaxes(1, 2).reshape(-1, p.shape[1], *p.shape[3:]) for p in parts]
        return jnp.concatenate(flat)[sources].swapaxes(1, 2)

    return jax.tree.map(join, *blocks)


@jax.jit
def _pick(summary: Summary, index: tuple[Array, ...]) -> Summary:
    return jax.tree.map(lambda leaf: leaf[index], summary)
