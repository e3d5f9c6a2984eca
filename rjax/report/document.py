"""A report as JSON."""

import dataclasses
import json
from typing import Any

import numpy as np

from rjax.causal.circuits import Circuit, Edge
from rjax.causal.maps import Map
from rjax.causal.traces import Findings, LayerTrace
from rjax.causal.variable_effects import Effects
from rjax.report.content import (
    BeliefGeometry,
    ComparisonReport,
    GridView,
    Grokking,
    Layer,
    Report,
    TraceReport,
)
from rjax.routing.advice import spelled

FORMAT = 1
_MOST_EDGES = 1000
_INTERVALS = "level", "sigma", "tau", "principal_angles", "R"


def to_json(report: Report | ComparisonReport | TraceReport) -> str:
    if isinstance(report, TraceReport):
        body = {"kind": "causal", "settings": report.trace.settings, "warnings": report.warnings}
        body |= _trace(report.trace)
    else:
        body = {"kind": "observed", "settings": report.settings}
        body |= _routings(report) if isinstance(report, Report) else _comparison(report)
    return json.dumps({"format": FORMAT} | body, indent=1, allow_nan=False) + "\n"


def _trace(found: Findings) -> dict[str, Any]:
    tested = found.interchange
    return {
        "layers": [_traced_layer(name, layer) for name, layer in found.layers.items()],
        "similarity": _plain(found.similarity),
        "against": [{"name": n, **_estimates(own._asdict())} for n, own in found.contrasts.items()],
        "interchange": tested
        and _fields(tested, "verdict", "reason", "algorithm", "layer")
        | {"trials": [{n: _plain(v) for n, v in row.items()} for row in tested.table()]},
        "maps": [_map(variable, each) for variable, each in found.maps.items()],
        "circuit": found.circuit and _circuit(found.circuit),
        "control": found.control and _trace(found.control),
    }


def _map(variable: str | None, found: Map) -> dict[str, Any]:
    names = "layers", "positions", "basis", "shares", "low", "high", "swapped"
    return {"variable": variable} | _fields(found, *names)


def _circuit(found: Circuit) -> dict[str, Any]:
    """The kept edges, and the largest of the others."""
    kept = {(edge.source, edge.target): edge for edge in found.kept}
    edges = kept | {(edge.source, edge.target): edge for edge in found.edges[:_MOST_EDGES]}
    return {
        "edges": [
            _edge(edge) | {"kept": names in kept}
            for names, edge in sorted(edges.items(), key=lambda pair: -abs(pair[1].score))
        ],
        "all_edges": len(found.edges),
        "kept": len(kept),
        "faithfulness": [
            {"edges": count} | _estimates({"faithfulness": share, "random": found.random[count]})
            for count, share in found.faithfulness.items()
        ],
        **_estimates({"misfit": found.misfit, "input_share": found.input_share}),
        "alike": found.alike,
        "pairs": found.pairs,
    }


def _edge(edge: Edge) -> dict[str, Any]:
    figures = _estimates({"score": edge.score, "rest": edge.rest})
    figures["intervals"]["carries"] = {n: _plain([s.low, s.high]) for n, s in edge.carries.items()}
    return {
        **_fields(edge, "source", "target"),
        **figures,
        "carries": {name: _plain(share) for name, share in edge.carries.items()},
        "positions": edge.positions,
        "routing": edge.routing and _fields(edge.routing, "sigma", "R", "tau", "converged"),
    }


def _traced_layer(name: str, layer: LayerTrace) -> dict[str, Any]:
    figures = {n: getattr(layer, n) for n in ("present", "used", "by_modes", "by_components")}
    return {
        "name": name,
        **_fields(layer.causal, "sigma", "R", "tau", "noise", "converged"),
        **_fields(layer.causal.decoder, "total"),
        **_estimates(figures | {"unexplained": layer.effects.unexplained}),
        "variables": _variables(layer.effects),
        "warnings": spelled(layer.sentences(), command=True),
        "observed": _fields(layer.observed, "R", "tau") | _fields(layer, "encoder", "decoder"),
    }


def _variables(found: Effects) -> dict[str, Any]:
    def of(name: str) -> dict[str, Any]:
        figures = "present", "present_nonlinear", "used", "control"
        words = {field: getattr(found, field)[name] for field in ("verdict", "reason", "basis")}
        return _estimates({field: getattr(found, field).get(name) for field in figures}) | words

    return {name: of(name) for name in found.used}


def _estimates(named: dict[str, Any]) -> dict[str, Any]:
    ends = {name: _plain([own.low, own.high]) for name, own in named.items() if own is not None}
    return {name: _plain(own) for name, own in named.items()} | {"intervals": ends}


def _routings(report: Report) -> dict[str, Any]:
    body: dict[str, Any] = {"layers": [_layer(layer) for layer in report.layers]}
    if report.findings is not None:
        body["findings"] = _findings(report.findings)
    if report.depth is not None:
        found, rows = report.depth
        body["depth"] = _fields(found, "rotation", "unwhitened") | {"unwhitened_rows": rows}
    if report.grid is not None:
        body["grid"] = _grid(report.grid)
    return body


def _grid(view: GridView) -> dict[str, Any]:
    found = view.sweep
    return {
        "scales": view.scales,
        "ridges": view.ridge_names(),
        "shown": list(view.shown),
        **_fields(found, "sigma", "R", "tau", "converged", "approximation_error"),
        "held_out": _fields(found.held_out, "encoder", "decoder"),
        "views": {n: _fields(getattr(found, n), "effective_dimension", "ridge") for n in "xhy"},
    }


def _comparison(report: ComparisonReport) -> dict[str, Any]:
    shown = [
        field.name for field in dataclasses.fields(report.comparison) if field.name != "traits"
    ]
    layers = report.layers and _fields(report.layers, *report.layers._fields)
    return _fields(report.comparison, *shown) | {"warnings": report.warnings, "layers": layers}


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
        "intervals": layer.intervals and _fields(layer.intervals, *_INTERVALS),
        **_fields(routing, "converged", "coverage", "principal_angles"),
        "method": repr(routing.method),
        "rows": {"fitted": layer.rows[0], "held_out": layer.rows[1]},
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


def _findings(found: Grokking | BeliefGeometry) -> dict[str, Any]:
    history = {name: _plain(log) for name, log in found.curves.history.items()}
    training = _fields(found.curves, "steps", "optimum") | history
    if isinstance(found, BeliefGeometry):
        probes = _fields(
            found.probes, "r2", "untrained", "shuffled", "decoy", "ngram", "next_token"
        )
        for name in ("beyond", "untrained_beyond"):
            probes[name] = {k: _plain(v) for k, v in getattr(found.probes, name).items()}
        swaps = {name: _variables(own.effects) for name, own in found.trace.layers.items()}
        probes = {"layers": found.probes.layers} | probes
        return {"training": training, "probes": probes, "swaps": swaps}
    return {
        "training": training,
        "swaps": _variables(found.effects),
        "key_frequencies": found.cosines.key_frequencies().tolist(),
        "cosines": _fields(found.cosines, "amplitudes", "shares"),
        "networks": {
            circuit.name: _fields(circuit, "same_frequency_share", "blocks")
            | _fields(circuit.polygons, "polygons", "simplex")
            for circuit in found.circuits
        },
    }


def _fields(owner: object, *names: str) -> dict[str, Any]:
    return {name: _plain(getattr(owner, name)) for name in names}


def _plain(value: Any) -> Any:
    """Lists and numbers, with null for NaN, which JSON lacks."""
    if value is None:
        return None
    if np.asarray(value).dtype.kind == "U":
        return value
    if dataclasses.is_dataclass(value):
        return _fields(value, *(field.name for field in dataclasses.fields(value)))
    array = np.asarray(value)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
