"""What the page of a trace shows."""

import functools
from collections.abc import Sequence
from typing import Any

from rjax.causal.traces import Extreme, Findings, LayerTrace
from rjax.numerics.words import shortened
from rjax.report import figures, usage
from rjax.report.content import Example, TraceReport
from rjax.report.images import figure, image
from rjax.routing.advice import ON_SINGLE_MODES, spelled
from rjax.sites.names import HEADS

_MOST_DRAWN, _MOST_RANKED, _SHOWN, _CONTEXT = 16, 15, 5, 8


def present_trace(report: TraceReport) -> dict[str, Any]:
    found, names = report.trace, list(report.trace.layers)
    by_strength = sorted(names, key=lambda name: -float(found.layers[name].causal.decoder.total))  # pyright: ignore
    drawn = by_strength[:_MOST_DRAWN]

    def along(draw: Any, *given: Any, width: float = 5.6) -> str:
        return image(lambda axes: draw(axes, *given), 3.8, width)

    return {
        "trace": found,
        "settings": found.settings,
        "warnings": report.warnings,
        "headline": _headline(found),
        "whole": along(usage.draw_present_and_used, found, width=11 if len(names) > 16 else 5.6),
        "sensitivity": along(usage.draw_sensitivity, found),
        "variables": {
            name: along(usage.draw_present_and_used, found, name)
            for name in found.layers[names[0]].effects.used
        },
        "verdict": found.interchange
        and figure(lambda each: usage.draw_interchange(each, found.interchange), 7, 3.8),  # pyright: ignore
        "subspaces": along(usage.draw_subspaces, found),
        "similarity": along(usage.draw_similarity, found.similarity, names, names),
        "contrasts": found.contrasts and along(usage.draw_contrasts, found.contrasts, names),
        "ranked": [
            (name, each)
            for heads in (True, False)
            for name, each in [
                pair for pair in found.contrasts.items() if (HEADS in pair[0]) == heads
            ][: _MOST_RANKED if heads else _SHOWN]
        ],
        "heads": _heads(found),
        "short": dict(zip(names, shortened(names), strict=True)),
        "chosen": drawn[0],
        "drawn": {n: _present(found.layers[n], report.tokens) for n in names if n in drawn},
    }


def _headline(found: Findings) -> dict[str, str | None]:
    """The first layer at which each figure is surely over a half."""
    return {
        field: next((n for n, each in found.layers.items() if getattr(each, field).low > 0.5), None)
        for field in ("present", "used")
    }


def _heads(found: Findings) -> str | None:
    values = {name: each.estimate for name, each in found.contrasts.items() if HEADS in name}
    label, order = "share of the change, from gradients", found.settings["heads"]
    if not values:
        values = {name: each.used for name, each in found.layers.items() if HEADS in name}
        label, order = "used", list(values)
    return image(lambda axes: usage.draw_heads(axes, values, order, label), 3.8) if values else None


def _present(layer: LayerTrace, tokens: Any) -> dict[str, Any]:
    routing, sides = layer.causal, figures.sides(layer.causal, None)
    height = min(7.0, max(3.4, 0.27 * max(routing.R.shape)))
    example = functools.partial(_examples, tokens)
    flow = functools.partial(figures.draw_flow, routing=routing, encoder=sides[0], decoder=sides[1])
    matrix = functools.partial(figures.draw_matrix, routing=routing)
    notes = (sentence for sentence in layer.sentences() if sentence.startswith(ON_SINGLE_MODES))
    return {
        "notes": spelled(notes, command=True),
        "flow": layer.has_x and image(flow, height, margins=(0.2, 0.05, 0.2, 0.05)),
        "matrix": layer.has_x and image(matrix, height, margins=(0.6, 0.5, 0.45, 0.1)),
        "ends": list(zip(map(example, layer.highest), map(example, layer.lowest), strict=True)),
    }


def _examples(tokens: Any, rows: Sequence[Extreme]) -> list[Example]:
    found = []
    for sequence, position, score in rows[:_SHOWN]:
        place = f"sequence {sequence}, position {position}"
        if tokens is None:
            found.append(Example(place, "", place, score, 1))
            continue
        pieces = list(map(str, tokens[sequence]))
        before = "…" * (position > _CONTEXT) + "".join(
            pieces[max(0, position - _CONTEXT) : position]
        )
        # A first token stands for all of its text.
        after = "".join(pieces[position + 1 : position + 1 + (2 if position else 3 * _CONTEXT)])
        found.append(
            Example("".join(pieces[position : position + 1]), before, place, score, 1, after)
        )
    return found
