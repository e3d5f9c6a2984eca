"""Several systems on the same inputs, with their outputs whitened in one space."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.control import is_traced
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.options import Options
from rjax.routing.problem import concrete_ridge, pose
from rjax.routing.weights import checked_weights
from rjax.solvers.ridge import Relative


class Outputs(NamedTuple):
    """Z_Y of each system, in shared coordinates."""

    features: list[Array]
    diagnostics: ViewDiagnostics


def as_system(name: str, system: Any, parts: str = "(h, y)") -> tuple[Any, Any]:
    if not isinstance(system, tuple | list) or len(system) != 2:
        raise ValueError(f"{name} must be a pair {parts}, not {type(system).__name__}")
    return system[0], system[1]


def as_layers(name: str, layers: Any) -> dict[str, Any]:
    """Views by the names that errors should use."""
    is_stack = isinstance(layers, Array | np.ndarray) and layers.ndim == 3
    if not (is_stack or isinstance(layers, Sequence | Mapping)) or not len(layers):
        raise ValueError(f"{name} must be a list of one or more views, each (N, d) or (N,)")
    items = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    return {f"{name}[{place!r}]": layer for place, layer in items}


def pool_outputs(options: Options, outputs: Mapping[str, Array | np.ndarray]) -> Outputs:
    """Whitened apart, y and −y would look alike. Equal outputs give the Z_Y of `route`."""
    (first, example), count = next(iter(outputs.items())), len(outputs)
    for name, view in outputs.items():
        if view.shape[1] != example.shape[1]:
            raise ValueError(
                f"{name} has {view.shape[1]} columns, but {first} has {example.shape[1]}: systems "
                "with different output spaces cannot be compared; use translate, or similarity"
            )
        pose({name: view}, kernel=options.kernels["y"])  # so that an error names the caller's row

    rows, ridge = len(example), options.ridges["y"]
    weights, _ = checked_weights(options.weights, rows, options.dtype)
    if ridge is None:  # the default goes by one system's rows
        ridge = Relative(concrete_ridge(None, rows, weights, options.dtype).relative)
    on_device = is_traced(outputs) or all(isinstance(view, Array) for view in outputs.values())
    pooled = (jnp if on_device else np).concatenate(list(outputs.values()))
    options = options.but(weights=None if weights is None else jnp.tile(weights, count))
    view = options.using("y", kernel=options.kernels["y"], ridge=ridge).whiten("y", pooled)
    return Outputs(jnp.split(view.z * math.sqrt(count), count), view.diagnostics)
