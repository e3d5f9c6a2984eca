"""The stored form of a result: a JSON tree beside a table of arrays.

A node has a `kind` and its `fields`, whose names `KINDS` fixes apart from any name in the code. A
kernel has the `kernel_kind` that it gives itself. To change a stored name or meaning, raise
`FORMAT`, add a step to `migrations`, and add files of the new format to the tests.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from array_api_compat import is_torch_array

from rjax.causal.circuits import Circuit, Edges
from rjax.causal.directions import Direction
from rjax.causal.estimates import Estimate, Extreme
from rjax.causal.maps import Map
from rjax.causal.rankings import Contrast, Ranking
from rjax.causal.traces import LayerTrace
from rjax.causal.trials import Trial
from rjax.causal.variable_effects import Effects
from rjax.causal.verdicts import Interchange
from rjax.inputs.sequences import Layout
from rjax.inputs.tables import Names
from rjax.inputs.views import Expected
from rjax.io.checkpoint import Checkpoint, Digest
from rjax.kernels import dot, gradients, labels, radial  # noqa: F401  (so that their kernels can be found)
from rjax.kernels.base import BaseKernel
from rjax.kernels.custom import Kernel
from rjax.kernels.feature_maps import Explicit, Landmarks, Sections
from rjax.numerics.backend import to_device
from rjax.numerics.devices import Tensor, to_host
from rjax.routing.diagnostics import Drift, Traits, ViewDiagnostics
from rjax.routing.drift import Baseline
from rjax.routing.options import Exact, Fourier, NoRidge, Nystrom, Options, ViewPlan
from rjax.routing.readout import Readout
from rjax.routing.results import CCA, Provenance, Routing, Summary
from rjax.routing.statistics import FittedView, SignReference
from rjax.routing.stream import State
from rjax.routing.tally import Frame, Tally
from rjax.solvers.interface import PairDiagnostics, Relative
from rjax.solvers.moments import Moments
from rjax.solvers.totals import Count, Totals
from rjax.stats.evidence import Evaluation, PairEvaluation, PairValidation, Validation
from rjax.stats.sweep import Sweep

T = TypeVar("T")

FORMAT = 4

_SUMMARY = "sigma R tau converged encoder decoder x h y method"
_EVIDENCE = "encoder decoder p_encoder p_decoder testable_encoder testable_decoder serial repeats"
_PAIR_EVIDENCE = "correlations p_values testable serial repeats"
# The stored kind; what it is read as; and its stored fields, as `stored:attribute` if they differ.
KINDS: dict[str, tuple[type, str]] = {
    "summary": (Summary, _SUMMARY),
    "routing": (Routing, f"{_SUMMARY} kernels readouts provenance"),
    "sweep": (Sweep, f"{_SUMMARY} scales methods forms layers held_out padding"),
    "cca": (CCA, "correlations converged pair a b method kernels readouts provenance"),
    "evaluation": (Evaluation, _EVIDENCE),
    "validation": (Validation, f"{_EVIDENCE} routing fitted_rows held_out_rows"),
    "about a pair": (
        PairDiagnostics,
        "converged residual floor gaps blocks splits_tie shortfall too_few_landmarks total noise",
    ),
    "about a view": (
        ViewDiagnostics,
        "effective_dimension ridge relative_ridge resolved approximation_error rank form drift "
        "traits",
    ),
    "evaluation of a pair": (PairEvaluation, _PAIR_EVIDENCE),
    "validation of a pair": (PairValidation, f"{_PAIR_EVIDENCE} cca fitted_rows held_out_rows"),
    "about some rows": (Traits, "loud_columns loud_share like_ids masked width unmasked constant"),
    "real rows": (Layout, "mask found shape count"),
    "what entries stand for": (Names, "columns labels floor"),
    "about drift": (Drift, "variance_ratio sample_error poor_landmarks poor_scale new_columns"),
    "how it was fitted": (
        Provenance,
        "options weights covariates fingerprint rows streamed layout padding outer_fingerprints",
    ),
    "options": (Options, "kernels ridges method seed valid landmarks"),
    "exact": (Exact, ""),
    "nystrom": (Nystrom, "m"),
    "fourier": (Fourier, "m"),
    "relative ridge": (Relative, "rho"),
    "no ridge": (NoRidge, ""),
    "modes as functions": (Readout, "basis coefficients offsets"),
    "finite features": (Explicit, "kernel"),
    "kernel at anchors": (Sections, "kernel anchors weights means"),
    "landmark features": (Landmarks, "sections whitener"),
    "stream": (State, "sums:tally frozen:frame baselines"),
    "frozen features": (Frame, "views anchors covariates options names"),
    "frozen view": (FittedView, "kernel features reference fourier_error plan traits"),
    "form of a view": (ViewPlan, "form size features method"),
    "sign function": (SignReference, "means mix"),
    "columns": (Expected, "origin width"),
    "running sums": (Tally, "totals rows present varies valid"),
    "compensated sums": (Totals, "moments rounding unit"),
    "means and products": (Moments, "weight means products"),
    "long integer": (Count, "high low"),
    "about a sample": (Baseline, "variance error varies"),
    "checkpoint": (Checkpoint, "state sample seen last"),
    "projections of rows": (Digest, "rows sums"),
    "effects": (
        Effects,
        "present present_nonlinear used control verdict reason basis layer unexplained alike "
        "guesses serial directions tau",
    ),
    "verdict": (
        Interchange,
        "verdict reason algorithm layer score accuracy closed_form untrained trials guesses",
    ),
    "trial": (Trial, "score accuracy closed_form untrained"),
    "share of a change": (Contrast, "estimate swapped"),
    "traced layer": (
        LayerTrace,
        "observed causal encoder decoder effects by_modes by_components highest lowest",
    ),
    "direction": (Direction, "read write centre mean categories erasure reach"),
    "map": (Map, "layers positions basis shares low high swapped largest"),
    "circuit": (Circuit, "edges kept faithfulness random misfit input_share alike pairs guesses"),
    "edges": (
        Edges,
        "sources targets positions variables ends shares by_position examples routings",
    ),
    "row at an end": (Extreme, "sequence position score"),
}
_KIND_OF = {read_as: kind for kind, (read_as, _) in KINDS.items()}
_PROBE_ROWS = 6


def stored_as(kind: str, fields: str) -> Callable[[type[T]], type[T]]:
    """Add to `KINDS` a class that a later layer defines."""

    def register(read_as: type[T]) -> type[T]:
        KINDS[kind], _KIND_OF[read_as] = (read_as, fields), kind
        return read_as

    return register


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
        if isinstance(node, Estimate):
            return {"estimate": [float(node), node.low, node.high]}
        if isinstance(node, Ranking):
            return {"ranking": self.encode(dict(node)), "guesses": list(node.guesses)}
        if isinstance(node, np.ndarray | jax.Array) or is_torch_array(node):
            return {"array": self._store(node)}
        if type(node) in (tuple, list):
            return {type(node).__name__: [self.encode(item) for item in node]}
        if type(node) is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in node.items()]}
        if isinstance(node, Kernel):
            return {"function": self.functions.index(node.fn), **self._params(node.params)}
        if isinstance(node, BaseKernel):
            return {"kernel_kind": _kernel_name(node), **self._fields(node, _own_fields(node))}
        if type(node) not in _KIND_OF:
            raise TypeError(f"cannot save a {type(node).__name__}")
        kind = _KIND_OF[type(node)]
        encoded = {"kind": kind, **self._fields(node, _attributes(kind))}
        if isinstance(node, Sections) and any(own_kernels(node)) and node.means.ndim == 1:
            encoded["probe"] = self.encode(_probe(node))
        return encoded

    def _fields(self, node: Any, attributes: Mapping[str, str]) -> dict[str, Any]:
        return {
            "fields": {key: self.encode(getattr(node, name)) for key, name in attributes.items()}
        }

    def _params(self, params: Any) -> dict[str, Any]:
        try:
            return {"params": self.encode(params)}
        except TypeError:  # a container of the user's own, whose class must be handed back too
            return {"leaves": self.encode(jax.tree.leaves(params))}

    def _store(self, array: Tensor) -> str:
        # safetensors writes an array's memory as it lies, so it must be in C order.
        array = np.asarray(to_host(array) if is_torch_array(array) else array, order="C")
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
            case {"estimate": figures}:
                return Estimate(*figures)
            case {"ranking": contrasts, "guesses": guesses}:
                return Ranking(self.decode(contrasts), guesses)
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
            case {"kernel_kind": name, "fields": fields}:
                return _kernel_class(name)(
                    **{key: self.decode(item) for key, item in fields.items()}
                )
            case {"kind": kind, "fields": fields}:
                stored = _attributes(kind).items()
                value = KINDS[kind][0](**{name: self.decode(fields[key]) for key, name in stored})
                if "probe" in node:
                    _require_same(_probe(value), self.decode(node["probe"]))
                return value
            case dict():
                raise KeyError(*node)
        return node

    def _with_leaves(self, kernel: Kernel, leaves: list[Any]) -> Kernel:
        structure = jax.tree.structure(kernel.params)
        if len(jax.tree.leaves(kernel.params)) != len(leaves):
            raise ValueError(
                "kernel: the saved params are in a container of your own; "
                "pass Kernel(fn, params), with params of the same structure"
            )
        return Kernel(kernel.fn, jax.tree.unflatten(structure, leaves))


def _attributes(kind: str) -> dict[str, str]:
    return {each.partition(":")[0]: each.rpartition(":")[2] for each in KINDS[kind][1].split()}


def _own_fields(kernel: Any) -> dict[str, str]:
    return {field.name: field.name for field in dataclasses.fields(kernel)}


def _kernel_name(kernel: BaseKernel) -> str:
    if kernel.stored_as is None:
        raise ValueError(f"cannot save {type(kernel).__name__}: it does not say how it is stored")
    return kernel.stored_as


def _kernel_class(name: str) -> type:
    waiting = [BaseKernel]
    for known in waiting:
        if known.stored_as == name:
            return known
        waiting += known.__subclasses__()
    raise ValueError(f"the file has a kernel {name!r}; import the module that defines it first")


def _probe(sections: Sections) -> jax.Array:
    """A few values of the kernel, by which a wrong function is noticed on loading."""
    rows = sections.anchors[:_PROBE_ROWS]
    return sections.kernel.gram(rows, rows, sections.means.dtype, reduced=True)


def _require_same(found: jax.Array, saved: jax.Array) -> None:
    if not np.allclose(found, saved, rtol=0, atol=1e-4 * np.abs(saved).max(), equal_nan=True):
        raise ValueError("kernel: the function gives other values than the one that was saved")


def _to_device(array: np.ndarray) -> jax.Array:
    with np.errstate(over="ignore"):
        loaded = to_device(array)
    if array.dtype.kind in "iu" and not np.array_equal(loaded, array):
        raise ValueError("the file holds 64-bit labels; enable jax_enable_x64 to load it")
    return loaded
