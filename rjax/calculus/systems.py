"""Several systems on the same inputs, with their outputs whitened in one space."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.rows import Rows
from rjax.numerics.backend import is_traced
from rjax.routing.building_blocks import whiten_as
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.options import Options
from rjax.solvers.interface import Relative


class Outputs(NamedTuple):
    """The whitened outputs Z_Y of each system, in shared coordinates."""

    features: list[Array]
    diagnostics: ViewDiagnostics


def as_system(name: str, system: Any, parts: str = "(h, y)") -> tuple[Any, Any]:
    if not isinstance(system, tuple | list) or len(system) != 2:
        raise ValueError(f"{name} must be a pair {parts}, not {type(system).__name__}")
    return system[0], system[1]


def pool_outputs(
    options: Options, rows: Rows, outputs: Mapping[str, Array | np.ndarray]
) -> Outputs:
    """Whiten the outputs of all systems together, since whitened apart y and −y would look alike.

    Equal outputs give the Z_Y of `route`.
    """
    (first, example), count = next(iter(outputs.items())), len(outputs)
    for name, view in outputs.items():
        if view.shape[1] != example.shape[1]:
            raise ValueError(
                f"{name} has {view.shape[1]} columns, but {first} has {example.shape[1]}: systems "
                "with different output spaces cannot be compared; use translate, or similarity"
            )
    if options.ridges["y"] is None:  # the default goes by one system's rows
        ridge = Relative(options.penalty("y", rows.counted(), rows.dtype).relative)
        options = options.using("y", options.kernels["y"], ridge)
    # From the views as they were given, since the pool needs one origin.
    on_device = is_traced(outputs) or all(isinstance(view, Array) for view in outputs.values())
    pooled = {"y": (jnp if on_device else np).concatenate(list(outputs.values()))}
    weights = None if rows.weights is None else jnp.tile(rows.weights, count)
    view = whiten_as(options.read(pooled, weights=weights, dtype=rows.dtype), options, "y")
    return Outputs(jnp.split(view.z * math.sqrt(count), count), view.diagnostics)
