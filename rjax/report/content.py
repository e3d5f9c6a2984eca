"""What a report holds."""

from typing import Any, NamedTuple

from rjax.stats.validate import Validation

TOP_ROWS = 50


class Example(NamedTuple):
    """One row that scores high or low on a mode.

    `context` is the text that leads up to it, and `repeats` counts its label in the top rows.
    """

    label: str
    context: str
    place: str
    score: float
    repeats: int


class Extremes(NamedTuple):
    highest: list[Example]
    lowest: list[Example]


class Layer(NamedTuple):
    name: str
    validation: Validation
    warnings: list[str]
    encoder_rows: list[Extremes]
    decoder_rows: list[Extremes]


class Report(NamedTuple):
    settings: dict[str, Any]
    layers: list[Layer]
