"""A report as one HTML page that needs no other file and no network."""

import math
from typing import Any

import jinja2
import numpy as np

from rjax.report import comparisons, figures, networks, series, usage
from rjax.report.content import (
    TOP_ROWS,
    BeliefGeometry,
    ComparisonReport,
    DepthView,
    Grokking,
    Layer,
    Report,
    TraceReport,
)
from rjax.report.grid_table import present_grid
from rjax.report.images import figure, image
from rjax.report.shown import number, visible, with_interval
from rjax.report.trace_page import present_trace
from rjax.stats.evidence import SIGNIFICANCE


def to_html(report: Report | ComparisonReport | TraceReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "visible": visible, "with_interval": with_interval}
    environment.filters["in_full"] = lambda text: visible(text, math.inf)
    if isinstance(report, TraceReport):
        return environment.get_template("trace.html").render(present_trace(report))
    if isinstance(report, ComparisonReport):
        return environment.get_template("comparison.html").render(_present_comparison(report))
    template, parts = "report.html", {"depth": _present_depth(report.depth, report.layers)}
    parts["grid"] = report.grid and present_grid(report.grid, [n.name for n in report.layers])
    if isinstance(report.findings, Grokking):
        template, parts = "grokking.html", _present_grokking(report.findings)
    elif isinstance(report.findings, BeliefGeometry):
        template, parts = "beliefs.html", _present_beliefs(report.findings)
    shown = [] if isinstance(report.findings, Grokking) else report.layers
    return environment.get_template(template).render(
        settings=report.settings,
        findings=report.findings,
        streaming_note=report.streaming_note,
        warnings=[warning for layer in report.layers for warning in layer.warnings],
        layers=[_present(layer) for layer in shown],
        level=SIGNIFICANCE,
        top_rows=TOP_ROWS,
        **parts,
    )


def _present_comparison(report: ComparisonReport) -> dict[str, Any]:
    found, layers = report.comparison, report.layers
    height = min(7.0, max(3.8, 0.27 * max(found.aligned_R.shape)))
    return {
        "settings": report.settings,
        "warnings": report.warnings,
        "found": found,
        "map": layers,
        "similarity": layers
        and image(lambda axes: usage.draw_similarity(axes, layers.cka, *layers[:2]), 4.4),
        "angles": np.degrees(found.angles.angles)[: int(found.angles.ranks.min())],
        "spectra": figure(lambda own: comparisons.draw_spectra(own, found), 11, 3.4),
        "overlaps": figure(lambda own: comparisons.draw_overlaps(own, found), 11, height),
        "routings": figure(lambda own: comparisons.draw_routings(own, found), 11, height),
    }


def _present_depth(view: DepthView | None, layers: list[Layer]) -> dict[str, Any] | None:
    if view is None:
        return None

    def held_out(side: str) -> str:
        values = np.array([getattr(layer.validation, side) for layer in layers])
        text = {"title": side.capitalize(), "ylabel": "held-out correlation"}
        return image(lambda axes: series.draw_by_layer(axes, values, **text), 3.2)

    return {
        "rows": view.rows,
        "rotation": np.degrees(view.depth.rotation),
        "significant": [[int(side.sum()) for side in n.validation.significant()] for n in layers],
        "held_out": [held_out("encoder"), held_out("decoder")],
        "spectra": figure(lambda own: series.draw_depth(own, view.depth), 11, 6.8),
    }


def _present_grokking(found: Grokking) -> dict[str, Any]:
    keys = found.cosines.key_frequencies()
    return {
        "keys": np.sort(keys),
        "explained": np.asarray(found.cosines.shares)[keys - 1].sum(),
        "usage": image(lambda axes: usage.draw_effect_bars(axes, found.effects), 3.2, 11),
        "training": image(lambda axes: networks.draw_accuracy(axes, found.curves), 3),
        "cosines": image(lambda axes: networks.draw_cosines(axes, found.cosines), 3),
        "polygons": figure(
            lambda own: networks.draw_polygons(own, found.p, np.sort(keys), found.circuits),
            11,
            4.2,
        ),
        "scores": figure(
            lambda own: networks.draw_polygon_scores(own.add_subplot(), found.circuits),
            11,
            2.6,
        ),
        "blocks": figure(lambda own: networks.draw_blocks(own, found.circuits), 11, 4.6),
    }


def _present_beliefs(found: BeliefGeometry) -> dict[str, Any]:
    return {
        "usage": image(lambda axes: usage.draw_present_and_used(axes, found.trace, "belief"), 3.8),
        "training": image(lambda axes: networks.draw_loss(axes, found.curves), 3.6),
        "controls": image(lambda axes: networks.draw_probes(axes, found.probes), 3.6),
        "fractals": figure(lambda own: networks.draw_beliefs(own, found), 11, 3.7),
    }


def _present(layer: Layer) -> dict[str, Any]:
    evidence, routing = layer.validation, layer.validation.routing
    encoder, decoder = figures.sides(routing, evidence)
    height = min(7.0, max(3.8, 0.27 * max(routing.R.shape)))
    live = min(np.count_nonzero(encoder.fitted), np.count_nonzero(decoder.fitted))
    ends = layer.intervals
    return {
        "name": layer.name,
        "level": ends and ends.level,
        "angle_ends": ends and np.degrees(ends.principal_angles),
        "sure_entries": ends and int(np.sum(ends.R[0] * ends.R[1] > 0)),
        "warnings": layer.warnings,
        "routing": routing,
        "rows": layer.rows,
        "angles": np.degrees(routing.principal_angles)[:live],
        "flow": image(lambda axes: figures.draw_flow(axes, routing, encoder, decoder), height),
        "matrix": image(lambda axes: figures.draw_matrix(axes, routing, ends), height),
        "sides": [
            {
                "side": side,
                "p": np.asarray(p),
                "coverage": coverage,
                "ends": ends and np.asarray(getattr(ends, name)),
                "examples": examples,
                "image": image(lambda axes, side=side: figures.draw_spectrum(axes, side), 3.3),
            }
            for name, side, p, coverage, examples in (
                ("sigma", encoder, evidence.p_encoder, None, layer.encoder_rows),
                (
                    "tau",
                    decoder,
                    evidence.p_decoder,
                    np.asarray(routing.coverage),
                    layer.decoder_rows,
                ),
            )
        ],
    }
