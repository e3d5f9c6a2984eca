"""A report as one HTML page that needs no other file, no network and no script."""

import base64
import io
import math
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rjax.report import figures, networks
from rjax.report.content import TOP_ROWS, BeliefGeometry, Grokking, Layer, Report
from rjax.stats.evaluate import SIGNIFICANCE

_LONGEST_TEXT = 60
# Unicode has a picture for each control character; a newline and a tab get plainer ones.
_VISIBLE = {code: 0x2400 + code for code in range(32)} | {10: ord("↵"), 9: ord("⇥"), 127: 0x2421}


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "visible": _visible}
    template, parts = "report.html", {}
    if isinstance(report.findings, Grokking):
        template, parts = "grokking.html", _present_grokking(report.findings)
    elif isinstance(report.findings, BeliefGeometry):
        template, parts = "beliefs.html", _present_beliefs(report.findings)
    shown = [] if isinstance(report.findings, Grokking) else report.layers
    return environment.get_template(template).render(
        settings=report.settings,
        findings=report.findings,
        warnings=[warning for layer in report.layers for warning in layer.warnings],
        layers=[_present(layer) for layer in shown],
        level=SIGNIFICANCE,
        top_rows=TOP_ROWS,
        **parts,
    )


def _present_grokking(found: Grokking) -> dict[str, Any]:
    keys = found.cosines.key_frequencies()
    return {
        "keys": np.sort(keys),
        "explained": np.asarray(found.cosines.shares)[keys - 1].sum(),
        "training": _image(lambda axes: networks.draw_accuracy(axes, found.curves), 3),
        "cosines": _image(lambda axes: networks.draw_cosines(axes, found.cosines), 3),
        "polygons": _figure(
            lambda figure: networks.draw_polygons(figure, found.p, np.sort(keys), found.circuits),
            11,
            4.2,
        ),
        "scores": _figure(
            lambda figure: networks.draw_polygon_scores(figure.add_subplot(), found.circuits),
            11,
            2.6,
        ),
        "blocks": _figure(lambda figure: networks.draw_blocks(figure, found.circuits), 11, 4.6),
    }


def _present_beliefs(found: BeliefGeometry) -> dict[str, Any]:
    return {
        "training": _image(lambda axes: networks.draw_loss(axes, found.curves), 3.6),
        "controls": _image(lambda axes: networks.draw_probes(axes, found.probes), 3.6),
        "fractals": _figure(lambda figure: networks.draw_beliefs(figure, found), 11, 3.7),
    }


def _present(layer: Layer) -> dict[str, Any]:
    evidence, routing = layer.validation, layer.validation.routing
    encoder, decoder = figures.sides(routing, evidence)
    height = min(7.0, max(3.8, 0.27 * max(routing.R.shape)))
    live = min(np.count_nonzero(encoder.fitted), np.count_nonzero(decoder.fitted))
    return {
        "name": layer.name,
        "warnings": layer.warnings,
        "routing": routing,
        "rows": (len(evidence.fitted_rows), len(evidence.held_out_rows)),
        "angles": np.degrees(routing.principal_angles)[:live],
        "flow": _image(lambda axes: figures.draw_flow(axes, routing, encoder, decoder), height),
        "matrix": _image(lambda axes: figures.draw_matrix(axes, routing), height),
        "sides": [
            {
                "side": side,
                "p": np.asarray(p),
                "coverage": coverage,
                "examples": examples,
                "image": _image(lambda axes, side=side: figures.draw_spectrum(axes, side), 3.3),
            }
            for side, p, coverage, examples in (
                (encoder, evidence.p_encoder, None, layer.encoder_rows),
                (decoder, evidence.p_decoder, np.asarray(routing.coverage), layer.decoder_rows),
            )
        ],
    }


def _image(draw: Callable[[Axes], None], height: float) -> str:
    return _figure(lambda figure: draw(figure.add_subplot()), 5.6, height)


def _figure(draw: Callable[[Figure], None], width: float, height: float) -> str:
    """A figure as the address of an SVG image, the same from run to run."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "rjax", "text.usetex": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure)
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _number(value: Any, digits: int = 3) -> str:
    return "–" if math.isnan(value) else f"{float(value):z.{digits}f}".replace("-", "−")


def _visible(text: str) -> str:
    shortened = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
    return shortened.translate(_VISIBLE)
