"""Figures as addresses of SVG images, which are the same from run to run."""

import base64
import io
import warnings
from collections.abc import Callable

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def image(draw: Callable[[Axes], None], height: float, width: float = 5.6) -> str:
    return figure(lambda own: draw(own.add_subplot()), width, height)


def figure(draw: Callable[[Figure], None], width: float, height: float) -> str:
    svg = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.hashsalt": "rjax", "text.usetex": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables have the names
        own = Figure(figsize=(width, height), layout="constrained")
        draw(own)
        own.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
