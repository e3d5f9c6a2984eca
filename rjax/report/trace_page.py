"""What the page of a trace shows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.circuits import Circuit, brief
from rjax.causal.estimates import Extreme
from rjax.causal.maps import BY_SWAPS, Map
from rjax.causal.traces import Findings, LayerTrace
from rjax.numerics.words import shortened
from rjax.report import figures, paths, usage
from rjax.report.content import TraceReport
from rjax.report.headlines import headlines, layer_names
from rjax.report.images import figure, image, inline
from rjax.report.shown import visible
from rjax.routing.advice import ON_SINGLE_MODES, spelled
from rjax.sites.names import HEADS

_MOST_DRAWN, _MOST_RANKED, _SHOWN, _MOST_LISTED = 16, 15, 5, 200
_CONTEXT, _OPENING, _SAMPLED = 6, 10, 32
_WIDTH = 4.8  # inches, at which a phone still shows the labels well
_WORTH_EXAMPLES = 0.01


class Passage(NamedTuple):
    """A token in its text. `brief` and `whole` are what comes before it and after it."""

    token: str
    brief: tuple[str, str]
    whole: tuple[str, str]
    place: str
    score: float


class Texts:
    """The tokens of the sequences, if there are any. A start that all share is a template's."""

    def __init__(self, tokens: Any, count: int) -> None:
        self._pieces = functools.cache(
            lambda row: [] if tokens is None else list(map(str, tokens[row]))
        )
        sample = [self._pieces(row) for row in range(0, count, -(-count // _SAMPLED))]
        self._start = int(
            np.cumprod([len(set(each)) == 1 for each in zip(*sample, strict=False)]).sum()
        )

    def passages(self, rows: Sequence[Extreme]) -> list[Passage]:
        return [self._passage(*row) for row in rows[:_SHOWN]]

    def labels(self, positions: Sequence[str]) -> list[str]:
        """Add to numbered positions their token in the first text."""
        pieces = dict(enumerate(self._pieces(0)))
        tokens = (pieces.get(int(name), "") if name.isdecimal() else "" for name in positions)
        return [
            f"{n} “{visible(t.strip(' '), 14)}”" if t else visible(n, 20)
            for n, t in zip(positions, tokens, strict=True)
        ]

    def _passage(self, sequence: int, position: int, score: float) -> Passage:
        place, pieces = f"sequence {sequence}, position {position}", self._pieces(sequence)
        if not pieces:
            return Passage(place, ("", ""), ("", ""), place, score)
        # How a text opens tells it from others that end alike, as a chat's do.
        places = np.arange(len(pieces))
        is_shown = (abs(places - position) <= _CONTEXT) | (
            (places >= self._start) & (places < self._start + _OPENING)
        )
        is_shown |= np.sum(~is_shown) < _CONTEXT
        short = [
            p if is_shown[n] else " … " * bool(n == 0 or is_shown[n - 1])
            for n, p in enumerate(pieces)
        ]
        brief, whole = (
            ("".join(each[:position]), "".join(each[position + 1 :])) for each in (short, pieces)
        )
        return Passage("".join(pieces[position : position + 1]), brief, whole, place, score)


def present_trace(report: TraceReport) -> dict[str, Any]:
    found, names = report.trace, list(report.trace.layers)
    by_strength = sorted(names, key=lambda name: -float(found.layers[name].causal.decoder.total))  # pyright: ignore
    drawn, texts = by_strength[:_MOST_DRAWN], Texts(report.tokens, found.settings["sequences"])
    labels: dict[str | None, Sequence[str]] = {
        n: texts.labels(m.positions) for n, m in found.maps.items()
    }

    def along(draw: Any, *given: Any, width: float = _WIDTH) -> str:
        return image(lambda axes: draw(axes, *given), 3.6, width)

    return {
        "trace": found,
        "settings": found.settings,
        "warnings": report.warnings,
        "headlines": list(headlines(found, labels)),
        "maps": {
            name: _present_map(found.maps[name], labels[name], f"map-{number}", texts)
            for number, name in enumerate(sorted(found.maps, key=lambda name: name is None))
        },
        "circuit": found.circuit and _present_circuit(found.circuit, texts),
        "whole": along(usage.draw_present_and_used, found, width=11 if len(names) > 16 else _WIDTH),
        "sensitivity": along(usage.draw_sensitivity, found),
        "variables": {
            name: along(usage.draw_present_and_used, found, name)
            for name in found.layers[names[0]].effects.used
        },
        "verdict": found.interchange
        and figure(lambda each: usage.draw_interchange(each, found.interchange), _WIDTH, 3.6),  # pyright: ignore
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
        "drawn": {n: _present(found.layers[n], texts) for n in names if n in drawn},
    }


def _present_map(found: Map, positions: Sequence[str], name: str, texts: Texts) -> dict[str, Any]:
    layers, height = layer_names(found.layers), np.clip(1.6 + 0.17 * len(found.layers), 2.6, 7)
    width = max(_WIDTH, 1.4 + 0.17 * min(len(positions), 32))
    return {
        "name": name,
        "is_swapped": found.basis == BY_SWAPS,
        "basis": found.basis,
        "picture": inline(lambda each: paths.draw_map(each, found, positions, name), width, height),
        "chosen": int(np.nan_to_num(found.shares).argmax()),
        "cells": [
            {
                "title": f"{layers[row]} at {positions[column]}",
                "share": (share := found.share(row, column)),
                "swapped": found.swapped[row, column],
                "examples": texts.passages(
                    found.examples(row, column) * (abs(share) > _WORTH_EXAMPLES)
                ),
            }
            for row, column in np.ndindex(found.shares.shape)
        ],
    }


def _present_circuit(found: Circuit, texts: Texts) -> dict[str, Any]:
    edges = list(found.kept[:_MOST_LISTED])
    drawn, labels = edges[: paths.MOST_EDGES], texts.labels(found.edges.positions)
    return {
        "picture": inline(lambda each: paths.draw_circuit(each, drawn), *paths.size_of(drawn)),
        "faithfulness": image(lambda axes: paths.draw_faithfulness(axes, found), 3.2, _WIDTH),
        "drawn": len(drawn),
        "edges": [
            {
                "edge": edge,
                "title": f"{brief(edge.source)} → {brief(edge.target)}",
                "positions": [
                    (label, share)
                    for label, share in zip(labels, edge.positions.values(), strict=True)
                    if abs(share) > abs(edge.score) / 20
                ],
                "examples": texts.passages(edge.examples),
            }
            for edge in edges
        ],
    }


def _heads(found: Findings) -> str | None:
    values = {name: each.estimate for name, each in found.contrasts.items() if HEADS in name}
    label, order = "share of the change, from gradients", found.settings["heads"]
    if not values:
        values = {name: each.used for name, each in found.layers.items() if HEADS in name}
        label, order = "used", list(values)
    return (
        image(lambda axes: usage.draw_heads(axes, values, order, label), 3.6, _WIDTH)
        if values
        else None
    )


def _present(layer: LayerTrace, texts: Texts) -> dict[str, Any]:
    routing, sides = layer.causal, figures.sides(layer.causal, None)
    height = min(7.0, max(3.4, 0.27 * max(routing.R.shape)))
    flow = functools.partial(figures.draw_flow, routing=routing, encoder=sides[0], decoder=sides[1])
    matrix = functools.partial(figures.draw_matrix, routing=routing)
    notes = (sentence for sentence in layer.sentences() if sentence.startswith(ON_SINGLE_MODES))
    ends = (map(texts.passages, each) for each in (layer.highest, layer.lowest))
    return {
        "notes": spelled(notes, command=True),
        "flow": layer.has_x and image(flow, height, _WIDTH, margins=(0.2, 0.05, 0.2, 0.05)),
        "matrix": layer.has_x and image(matrix, height, _WIDTH, margins=(0.6, 0.5, 0.55, 0.1)),
        "ends": list(zip(*ends, strict=True)),
    }
