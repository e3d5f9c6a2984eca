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

from rjax.report import figures
from rjax.report.content import TOP_ROWS, Layer, Report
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
    return environment.get_template("report.html").render(
        settings=report.settings,
        layers=[_present(layer) for layer in report.layers],
        level=SIGNIFICANCE,
        top_rows=TOP_ROWS,
    )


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
    """A figure as the address of an SVG image, the same from run to run."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "rjax", "text.usetex": False}):
        figure = Figure(figsize=(5.6, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _number(value: Any, digits: int = 3) -> str:
    return "–" if math.isnan(value) else f"{float(value):z.{digits}f}".replace("-", "−")


def _visible(text: str) -> str:
    shortened = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
    return shortened.translate(_VISIBLE)
