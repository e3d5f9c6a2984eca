"""Figures as SVG for a page, which are the same from run to run."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Literal

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Margins = tuple[float, float, float, float]  # left, bottom, right and top, in inches


def image(
    draw: Callable[[Axes], None],
    height: float,
    width: float = 5.6,
    *,
    margins: Margins | None = None,
) -> str:
    """Known `margins` save finding a layout, which draws everything twice more."""
    if margins is None:
        return figure(lambda whole: draw(whole.add_subplot()), width, height)
    left, bottom, right, top = np.divide(margins, (width, height) * 2)
    place = left, bottom, 1 - left - right, 1 - bottom - top
    return figure(lambda whole: draw(whole.add_axes(place)), width, height, layout=None)


def figure(
    draw: Callable[[Figure], None],
    width: float,
    height: float,
    layout: Literal["constrained"] | None = "constrained",
) -> str:
    svg = _drawn(draw, Figure(figsize=(width, height), layout=layout), "path")
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def inline(draw: Callable[[Figure], None], width: float, height: float) -> Markup:
    """Return an SVG element, whose parts can be chosen. Matplotlib escapes the text in it."""
    svg = _drawn(draw, Figure(figsize=(width, height), layout="constrained"), "none").decode()
    return Markup(svg[svg.index("<svg") :])


def _drawn(draw: Callable[[Figure], None], whole: Figure, fonts: str) -> bytes:
    svg = io.BytesIO()
    with (
        matplotlib.rc_context(
            {"svg.hashsalt": "rjax", "svg.fonttype": fonts, "text.usetex": False}
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables have the names
        draw(whole)
        whole.savefig(
            svg,
            format="svg",
            dpi=200,
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    return svg.getvalue()
