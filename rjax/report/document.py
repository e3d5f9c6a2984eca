"""A report as `routing.json`."""

import json
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from rjax.report.content import Layer, Report

FORMAT = 1


def to_json(report: Report) -> str:
    document = {
        "format": FORMAT,
        "settings": report.settings,
        "layers": [_layer(layer) for layer in report.layers],
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _layer(layer: Layer) -> dict[str, Any]:
    evidence, routing = layer.validation, layer.validation.routing
    held_out = (
        "encoder",
        "decoder",
        "p_encoder",
        "p_decoder",
        "testable_encoder",
        "testable_decoder",
    )
    return {
        "name": layer.name,
        **_fields(routing, "sigma", "R", "tau"),
        "held_out": _fields(evidence, *held_out),
        "warnings": layer.warnings,
        **_fields(routing, "converged", "coverage", "principal_angles"),
        "method": repr(routing.method),
        "rows": {"fitted": len(evidence.fitted_rows), "held_out": len(evidence.held_out_rows)},
        "pairs": {
            name: _fields(getattr(routing, name), "gaps", "blocks", "splits_tie", "floor")
            for name in ("encoder", "decoder")
        },
        "views": {
            name: _fields(
                getattr(routing, name), "effective_dimension", "ridge", "approximation_error"
            )
            | {"bandwidth": _plain(routing.kernels[name].bandwidth)}
            for name in ("x", "h", "y")
        },
    }


def _fields(owner: object, *names: str) -> dict[str, Any]:
    return {name: _plain(getattr(owner, name)) for name in names}


def _plain(value: ArrayLike | None) -> Any:
    """Lists and numbers, with null for NaN, which JSON lacks."""
    if value is None:
        return None
    array = np.asarray(value)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
