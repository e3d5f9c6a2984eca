"""The sentences that the page of a trace starts with."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rjax.causal.circuits import Circuit
from rjax.causal.estimates import Estimate
from rjax.causal.maps import BY_SWAPS, Map
from rjax.causal.traces import Findings
from rjax.causal.variable_effects import NOT_USED, USED
from rjax.numerics.words import shortened
from rjax.report.shown import number, with_interval

_VARIES, _MATTERS, _LEAST = 0.1, 0.25, 0.01
_PLACES = {
    "before": "the tokens before any that differ",
    "the change": "the tokens that differ",
    "first change": "the first tokens that differ",
    "last change": "the last tokens that differ",
    "first": "the first token",
    "last": "the last token",
}
_ALONG_LAYERS = {
    "used": "The effect on Y of swapping a layer",
    "present": "The correlation with which Y can be read from a layer",
    "by_modes": "The effect on Y of swapping a layer's causal modes alone",
}


class Headline(NamedTuple):
    """A sentence in three parts. The `subject` and the `word` stand out."""

    subject: str
    word: str
    rest: str


def headlines(found: Findings, positions: dict[str | None, Sequence[str]]) -> Iterator[Headline]:
    """`positions` are the names that the page gives to the columns of each map."""
    names = dict(zip(found.layers, layer_names(list(found.layers)), strict=True))
    variables = next(iter(found.layers.values())).effects.used
    for variable in variables:
        line = _of_variable(found, variable, names)
        if line.word != NOT_USED and variable in found.maps:
            way = _way("On the map it", found.maps[variable], positions[variable])
            line = line._replace(rest=f"{line.rest} {way}")
        yield line
    if not variables:
        way = (
            _way("What changes Y", found.maps[None], positions[None]) if None in found.maps else ""
        )
        yield Headline("", "", way or _of_layers(found, names))
    if found.interchange is not None:
        yield Headline("The verdict on the algorithms", found.interchange.verdict, "")
    if found.circuit is not None:
        yield _of_circuit(found.circuit)


def layer_names(layers: Sequence[str]) -> list[str]:
    """Return short names that still say what they are."""
    short = [f"layer {name}" if name[0].isdecimal() else name for name in shortened(layers)]
    return [" at ".join(name.rsplit("@", 1)) for name in short]


def _of_variable(found: Findings, variable: str, names: dict[str, str]) -> Headline:
    effects = {names[name]: layer.effects for name, layer in found.layers.items()}
    verdicts = [each.verdict[variable] for each in effects.values()]
    among = [n for n, each in effects.items() if each.verdict[variable] == USED] or list(effects)
    where = max(among, key=lambda name: np.nan_to_num(effects[name].used[variable]))
    figure, count = with_interval(effects[where].used[variable]), verdicts.count(USED)
    if count:
        place = f"in {count} of {len(verdicts)} places, and most in" if count > 1 else "in"
        rest = f"{place} {where}: its change there moves Y by {figure} of what another input would."
        return Headline(variable, USED, rest)
    present = max(np.nan_to_num(each.present[variable]) for each in effects.values())
    largest = (
        f"at most {figure}, in {where}; a probe reads it with an R² of up to {number(present)}."
    )
    if set(verdicts) == {NOT_USED}:
        return Headline(variable, NOT_USED, f"in any of these layers. Its effect on Y is {largest}")
    return Headline(variable, "cannot tell", f"whether it is used. The effect found is {largest}")


def _way(subject: str, found: Map, positions: Sequence[str]) -> str:
    """Say where most of a map's share is, in the first and the last layers that surely have any."""
    sure = np.where(found.low > _LEAST, found.shares, 0)
    rows = np.flatnonzero(sure.max(1) > _MATTERS * sure.max())
    if not len(rows):
        return ""
    tops, layers = sure.argmax(1)[rows], layer_names(found.layers)
    arrival = int(rows[np.flatnonzero(tops != tops[-1]).max(initial=-1) + 1])
    start, end = (_place(positions[int(top)]) for top in tops[[0, -1]])
    cell = arrival, tops[-1]
    by = "" if found.basis == BY_SWAPS else " by gradients"
    share = f"from {layers[arrival]} on, where{by} {with_interval(found.share(*cell))} passes"
    swapped = found.swapped[cell]
    share += "." if np.isnan(swapped) else f", and by a real swap {number(swapped)}."
    if start == end:
        return f"{subject} is mostly at {end} {share}"
    return f"{subject} moves from {start} in {layers[rows[0]]} to {end} {share}"


def _place(column: str) -> str:
    return f"position {column}" if column[0].isdecimal() else _PLACES.get(column, f"“{column}”")


def _of_layers(found: Findings, names: dict[str, str]) -> str:
    """Take the first figure that differs much along the layers, or else that which differs most."""
    series: dict[str, dict[str, Estimate]] = {
        text: {names[name]: getattr(layer, field) for name, layer in found.layers.items()}
        for field, text in _ALONG_LAYERS.items()
    }
    text = max(
        series, key=lambda each: min(_VARIES, np.ptp(np.nan_to_num(list(series[each].values()))))
    )
    ends = [end(series[text], key=lambda n: np.nan_to_num(series[text][n])) for end in (min, max)]
    first, *last = (f"{with_interval(series[text][n])} in {n}" for n in names.values() if n in ends)
    return f"{text} goes from {first} to {last[0]}." if last else f"{text} is {first}."


def _of_circuit(found: Circuit) -> Headline:
    count = len(found.kept)
    return Headline(
        "The circuit",
        f"{count:,} of {len(found.edges):,} edges",
        f"give {with_interval(found.faithfulness[count])} of the change in Y on held-out pairs. As "
        f"many random ones give {number(found.random[count])}.",
    )
