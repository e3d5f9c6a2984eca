"""Several systems on the same inputs, with their outputs whitened in one space."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from rjax.inputs.rows import Rows, checked_rows
from rjax.inputs.tables import names_in, plain
from rjax.numerics.backend import xp
from rjax.routing.diagnostics import ViewDiagnostics
from rjax.routing.options import Options, role_of
from rjax.routing.whitened import whiten_as
from rjax.solvers.interface import Relative


class Outputs(NamedTuple):
    """The whitened outputs Z_Y of each system, in shared coordinates."""

    features: list[Array]
    diagnostics: ViewDiagnostics


def as_system(name: str, system: Any, parts: str = "(h, y)") -> tuple[Any, Any]:
    if not isinstance(system, tuple | list) or len(system) != 2:
        raise ValueError(f"{name} must be a pair {parts}, not {type(system).__name__}")
    return system[0], system[1]


def read_systems(options: Options, views: Mapping[str, Any], **given: Any) -> Rows:
    """Checked rows, in which all outputs are read alike. Views are named as "y of first" is."""
    expected = {name: options.kernels[role_of(name)].expected() for name in views}
    outputs = {name: data for name, data in views.items() if role_of(name) == "y"}
    names = names_in([*outputs.values()], [plain(*output) for output in outputs.items()])
    for name in outputs:
        expected[name] = dataclasses.replace(expected[name], names=expected[name].names or names)
    return checked_rows(views, expected, **given)


def pool_outputs(options: Options, rows: Rows) -> Outputs:
    """Whiten the outputs of all systems together, since whitened apart y and −y would look alike.

    Equal outputs give the Z_Y of `route`.
    """
    outputs = {name: view for name, view in rows.views.items() if role_of(name) == "y"}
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
    origins: list[Any] = [
        0 if rows.origins[name] is None else rows.origins[name] for name in outputs
    ]
    parts = list(outputs.values())
    if any(rows.origins[name] is not None for name in outputs):  # the pool needs one origin
        parts = [
            part.astype(rows.dtype) + (own - origins[0])
            for part, own in zip(parts, origins, strict=True)
        ]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(rows.dtype) for part in parts]
    weights = None if rows.weights is None else xp.tile(rows.weights, count)
    pooled = rows.only(y=first).but(views={"y": xp.concatenate(parts)}, weights=weights)
    view = whiten_as(pooled, options, "y")
    return Outputs(xp.split(view.z * math.sqrt(count), count), view.diagnostics)
