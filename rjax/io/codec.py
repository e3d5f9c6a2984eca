"""Results as a JSON tree beside a table of arrays.

The names of these classes and of their fields are part of the file format.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rjax.io.checkpoint import Checkpoint, Digest
from rjax.kernels.base import Sum
from rjax.kernels.custom import Kernel
from rjax.kernels.dot import Linear, Polynomial
from rjax.kernels.feature_maps import Explicit, Landmarks, Sections
from rjax.kernels.fitted import FittedKernel
from rjax.kernels.labels import Delta, Hamming
from rjax.kernels.radial import RBF, Matern, Sinusoids
from rjax.kernels.rescaled import Affine, Standardized, Whitened
from rjax.routing.diagnostics import Drift, ViewDiagnostics
from rjax.routing.featurizer import Featurizer
from rjax.routing.methods import Exact, Fourier, Nystrom
from rjax.routing.problem import NoRidge, ViewOptions
from rjax.routing.readout import Readout
from rjax.routing.results import CCA, Provenance, Routing, Summary
from rjax.routing.signs import SignReference
from rjax.routing.streaming.drift import Baseline
from rjax.routing.streaming.state import Choices, Frame, State, Tally
from rjax.routing.streaming.totals import Count, Totals
from rjax.routing.sweeping.result import Sweep
from rjax.solvers.modes import PairDiagnostics
from rjax.solvers.moments import Moments
from rjax.solvers.ridge import Relative
from rjax.stats.evaluate import Evaluation
from rjax.stats.validate import Validation

_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(Routing, Summary, CCA, Evaluation, Validation, PairDiagnostics, ViewDiagnostics),
        *(Provenance, ViewOptions, Readout, Explicit, Sections),
        *(Exact, Nystrom, Fourier, Relative, NoRidge),
        *(Linear, Polynomial, RBF, Matern, Sinusoids, Delta, Hamming),
        *(Sum, Affine, Standardized, Whitened, FittedKernel),
        *(State, Choices, Frame, Tally, Baseline, Drift, Count, Totals, Checkpoint, Digest),
        *(Featurizer, Landmarks, SignReference, Moments, Sweep),
    )
}
_PROBE_ROWS = 6


def own_kernels(tree: Any) -> Iterator[Kernel]:
    """Every `Kernel` in a tree, in order."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Kernel))
    return (leaf for leaf in leaves if isinstance(leaf, Kernel))


class Encoder:
    """`functions` are the user's kernel functions; the tree refers to them by position."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.functions = functions
        self.arrays: dict[str, np.ndarray] = {}

    def encode(self, node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, np.generic):
            return node.item()
        if isinstance(node, np.ndarray | jax.Array):
            return {"array": self._store(node)}
        if type(node) in (tuple, list):
            return {type(node).__name__: [self.encode(item) for item in node]}
        if type(node) is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in node.items()]}
        if isinstance(node, Kernel):
            return {"function": self.functions.index(node.fn), **self._params(node.params)}
        if _CLASSES.get(type(node).__name__) is not type(node):
            raise TypeError(f"cannot save a {type(node).__name__}")
        fields = {f.name: self.encode(getattr(node, f.name)) for f in dataclasses.fields(node)}
        encoded: dict[str, Any] = {"class": type(node).__name__, "fields": fields}
        if isinstance(node, Sections) and any(own_kernels(node)) and node.means.ndim == 1:
            encoded["probe"] = self.encode(_probe(node))
        return encoded

    def _params(self, params: Any) -> dict[str, Any]:
        try:
            return {"params": self.encode(params)}
        except TypeError:  # a container of the user's own, whose class must be handed back too
            return {"leaves": self.encode(jax.tree.leaves(params))}

    def _store(self, array: np.ndarray | jax.Array) -> str:
        # safetensors writes an array's memory as it lies, so it must be in C order.
        array = np.asarray(array, order="C")
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        name = digest.hexdigest()[:24]
        self.arrays[name] = array
        return name


class Decoder:
    """`kernels` stand for the user's functions, by position."""

    def __init__(self, arrays: Mapping[str, np.ndarray], kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self.arrays = {name: _to_device(array) for name, array in arrays.items()}

    def decode(self, node: Any) -> Any:
        match node:
            case {"array": name}:
                return self.arrays[name]
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"list": items}:
                return list(map(self.decode, items))
            case {"dict": items}:
                return {self.decode(key): self.decode(item) for key, item in items}
            case {"function": number, "params": params}:
                return Kernel(self.kernels[number].fn, self.decode(params))
            case {"function": number, "leaves": leaves}:
                return self._with_leaves(self.kernels[number], self.decode(leaves))
            case {"class": name, "fields": fields}:
                value = _CLASSES[name](**{key: self.decode(item) for key, item in fields.items()})
                if "probe" in node:
                    _require_same(_probe(value), self.decode(node["probe"]))
                return value
        return node

    def _with_leaves(self, kernel: Kernel, leaves: list[Any]) -> Kernel:
        structure = jax.tree.structure(kernel.params)
        if len(jax.tree.leaves(kernel.params)) != len(leaves):
            raise ValueError(
                "kernel: the saved params are in a container of your own; "
                "pass Kernel(fn, params), with params of the same structure"
            )
        return Kernel(kernel.fn, jax.tree.unflatten(structure, leaves))


def _probe(sections: Sections) -> jax.Array:
    """A few values of the kernel, by which a wrong function is noticed on loading."""
    rows = sections.anchors[:_PROBE_ROWS]
    return sections.kernel.gram(rows, rows, sections.means.dtype, reduced=True)


def _require_same(found: jax.Array, saved: jax.Array) -> None:
    if not np.allclose(found, saved, rtol=0, atol=1e-4 * np.abs(saved).max(), equal_nan=True):
        raise ValueError("kernel: the function gives other values than the one that was saved")


def _to_device(array: np.ndarray) -> jax.Array:
    with np.errstate(over="ignore"):
        loaded = jnp.asarray(array)
    if array.dtype.kind in "iu" and not np.array_equal(loaded, array):
        raise ValueError("the file holds 64-bit labels; enable jax_enable_x64 to load it")
    return loaded
