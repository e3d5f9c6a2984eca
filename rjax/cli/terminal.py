"""What the command shows: progress, the summary table, and errors as one line."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import typer
from jax.errors import JaxRuntimeError
from rich import box
from rich.console import Console
from rich.progress import Progress as Bar
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from rjax.causal.circuits import Circuit, brief
from rjax.causal.variable_effects import Effects
from rjax.numerics.words import shortened
from rjax.report.content import (
    BeliefGeometry,
    ComparisonReport,
    GridView,
    Grokking,
    Layer,
    Report,
    TraceReport,
)
from rjax.workflows.files.output import DOCUMENTS, PAGE, Progress

_MOST_ROWS = 24


@contextlib.contextmanager
def working() -> Iterator[Progress]:
    """Show each stage on stderr, and turn a failure into one line and exit code 1."""
    console = _console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    try:
        if console.is_terminal:
            with Bar(*columns, console=console, transient=True) as bar:
                task = bar.add_task("Starting", total=None)
                yield lambda stage: bar.update(task, description=_printable(stage))
        else:
            yield lambda stage: console.print(_printable(stage), soft_wrap=True)
    except (ValueError, OSError, MemoryError, FloatingPointError, JaxRuntimeError) as error:
        message = " ".join(str(error).split()) or "out of memory"
        console.print(f"error: {_printable(message)}", style="red", soft_wrap=True)
        raise typer.Exit(1) from error


def show(report: Report, out: Path) -> None:
    console = _console(stderr=False)
    if report.findings is not None:
        console.print(_findings(report.findings))
        console.print(_swaps(report.findings))
    for layer in [] if isinstance(report.findings, Grokking) else report.layers:
        title = f"{report.settings['x']} -> {layer.name} -> {report.settings['y']}"
        console.print(_printable(f"Observed routing: {title}"), style="bold")
        console.print(_table(layer))
        _warn(console, layer.warnings)
    if report.grid is not None:
        console.print(_grid_table(report.grid, [layer.name for layer in report.layers]))
    if report.depth is not None:
        angles = np.degrees(report.depth.depth.rotation)
        turns = ", ".join("n/a" if np.isnan(angle) else f"{angle:.0f}" for angle in angles)
        console.print(f"Rotation of R from layer to layer, in degrees: {turns}", soft_wrap=True)
    if report.streaming_note is not None:
        console.print(report.streaming_note, soft_wrap=True)
    _name_files(console, report, out)


def show_comparison(report: ComparisonReport, out: Path) -> None:
    console, found = _console(stderr=False), report.comparison
    title = _printable("Observed routings: " + " against ".join(report.settings["sources"]))
    table = Table(box=box.SIMPLE_HEAD, show_header=False)
    for name, value in {
        "d_IO": found.distance,
        "relative (0 the same, 1 unrelated)": found.relative_distance,
        "largest gap in sigma": np.abs(found.sigma[0] - found.sigma[1]).max(),
        "largest gap in tau": np.abs(found.tau[0] - found.tau[1]).max(),
        "distance between the aligned R": found.routing_distance,
        "CKA of the hidden states": found.similarity.cka,
    }.items():
        table.add_row(name, f"{float(value):.3f}")
    console.print(title, style="bold")
    console.print(table)
    _warn(console, report.warnings)
    _name_files(console, report, out)


def show_trace(report: TraceReport, out: Path) -> None:
    console, found = _console(stderr=False), report.trace
    layers = dict(zip(shortened(list(found.layers)), found.layers.values(), strict=True))
    console.print(_printable(f"Causal routing of {found.settings['source']}"), style="bold")
    whole = {name: (own.present, own.used, own.causal.tau[0]) for name, own in layers.items()}
    console.print(_figures(["layer", "present", "used", "top tau"], whole))
    for variable in next(iter(layers.values())).effects.used:
        rows = {name: (layer.effects, variable) for name, layer in layers.items()}
        console.print(_uses(variable, rows))
    if answers := found.settings.get("answers"):
        spelled = " against ".join(repr("".join(tokens)) for tokens in answers["spelled"])
        line = f"The model gives the answer, such as {spelled}, in {answers['given']:.0%} of texts"
        console.print(_printable(line), soft_wrap=True)
    if checked := {name: own for name, own in found.contrasts.items() if own.swapped is not None}:
        console.print(_figures(["share of the change", "from gradients", "by a swap"], checked))
    if found.circuit is not None:
        console.print(_edges(found.circuit))
    _warn(console, report.warnings)
    _name_files(console, report, out)


def _edges(found: Circuit) -> Table:
    edges, count = list(found.kept[:_MOST_ROWS]), len(found.kept)
    rows = {
        f"{brief(e.source)} -> {brief(e.target)}": (e.score, *e.carries.values()) for e in edges
    }
    table = _figures(
        ["edge", "score", *(f"carries {name}" for name in found.edges.variables)], rows
    )
    table.caption = (
        f"{count:,} of {len(found.edges):,} edges have a faithfulness of "
        f"{found.faithfulness[count]!r}, and as many random ones {found.random[count]:z.3f}"
    )
    return table


def _figures(headings: list[str], rows: Mapping[str, Any]) -> Table:
    table = Table(*map(_printable, headings), box=box.SIMPLE_HEAD)
    for name, values in rows.items():
        table.add_row(_printable(name), *(f"{float(value):z.3f}" for value in values))
    return table


def _uses(title: str, rows: Mapping[str, tuple[Effects, str]]) -> Table:
    """A row for each variable in a layer, and below them what the figures stand on."""
    basis = ", ".join(dict.fromkeys(found.basis[variable] for found, variable in rows.values()))
    headings = _printable(title), "present", "used", "verdict"
    table = Table(*headings, box=box.SIMPLE_HEAD, caption=f"used: from {basis}")
    for name, (found, variable) in rows.items():
        present, curved = f"{found.present[variable]:z.3f}", found.present_nonlinear.get(variable)
        present += "" if curved is None else f", nonlinear {curved:.3f}"
        table.add_row(
            _printable(name), present, repr(found.used[variable]), found.verdict[variable]
        )
    return table


def _warn(console: Console, warnings: list[str]) -> None:
    for warning in warnings:
        console.print(Text.assemble(("warning: ", "yellow"), _printable(warning)), soft_wrap=True)


def _name_files(
    console: Console, report: Report | ComparisonReport | TraceReport, out: Path
) -> None:
    text = f"Wrote {out / PAGE} and {out / DOCUMENTS[type(report)]}"
    console.print(_printable(text), soft_wrap=True)


def _findings(found: Grokking | BeliefGeometry) -> Table:
    if isinstance(found, Grokking):
        keys = np.sort(found.cosines.key_frequencies())
        title = f"Key frequencies: {', '.join(map(str, keys))}"
        headings = ["network", "same-frequency share", "polygon R2", "simplex R2"]
        rows = [
            (
                c.name,
                c.same_frequency_share,
                c.polygons.polygons[keys - 1].mean(),
                c.polygons.simplex,
            )
            for c in found.circuits
        ]
    else:
        probes = found.probes
        title = f"Held-out R2 for the beliefs; the last three tokens give {probes.ngram:.3f}"
        headings = ["layer", "trained", "untrained", "decoy", "shuffled"]
        scores = probes.r2, probes.untrained, probes.decoy, probes.shuffled
        rows = list(zip(probes.layers, *scores, strict=True))
    table = Table(*headings, box=box.SIMPLE_HEAD, title=title, title_style="bold")
    for name, *values in rows:
        table.add_row(name, *(f"{float(value):z.3f}" for value in values))
    return table


def _swaps(found: Grokking | BeliefGeometry) -> Table:
    if isinstance(found, Grokking):
        title, own = "frequency", {name: (found.effects, name) for name in found.effects.used}
    else:
        title, own = "belief in", {n: (e.effects, "belief") for n, e in found.trace.layers.items()}
    return _uses(title, own)


def _grid_table(view: GridView, names: list[str]) -> Table:
    """The cell of each layer whose modes hold up best."""
    title = "Best held-out cells, which look better than they are"
    table = Table("layer", "scale", "ridge", "encoder", "decoder", box=box.SIMPLE_HEAD, title=title)
    for name, encoder, decoder in zip(names, *view.means(), strict=True):
        total = np.nan_to_num(encoder + decoder, nan=-np.inf)
        scale, ridge = best = np.unravel_index(total.argmax(), total.shape)
        cell = f"{view.scales[scale]:g}", view.ridge_names()[ridge]
        found = (*cell, f"{encoder[best]:z.3f}", f"{decoder[best]:z.3f}")
        table.add_row(_printable(name), *(found if np.isfinite(total[best]) else ["n/a"] * 4))
    return table


def _table(layer: Layer) -> Table:
    evidence, routing = layer.validation, layer.validation.routing
    first, second = map(np.asarray, evidence.significant())
    columns = [
        *(("sigma", routing.sigma, first), ("held out", evidence.encoder, first)),
        *(("p", evidence.p_encoder, first), ("tau", routing.tau, second)),
        *(("held out", evidence.decoder, second), ("p", evidence.p_decoder, second)),
        ("spanned", routing.coverage, second),
    ]
    if (ends := layer.intervals) is not None:
        columns.insert(4, (f"{ends.level:.0%}", ends.tau.T, second))
        columns.insert(1, (f"{ends.level:.0%}", ends.sigma.T, first))
    count = max(routing.R.shape)
    more = f"{count - _MOST_ROWS} more modes are in the report" if count > _MOST_ROWS else None
    table = Table(box=box.SIMPLE_HEAD, caption=more, padding=0, pad_edge=False)
    for heading in ("mode", *(column[0] for column in columns)):
        table.add_column(heading, justify="right")
    for mode in range(min(count, _MOST_ROWS)):
        cells = (_cell(np.asarray(values), flags, mode) for _, values, flags in columns)
        table.add_row(str(mode + 1), *cells)
    return table


def _cell(values: np.ndarray, significant: np.ndarray, mode: int) -> Text:
    if mode >= len(values):
        return Text()
    if values.ndim == 2:  # rounded outwards, so that the interval still holds
        low, high = np.floor(100 * values[mode, 0]), np.ceil(100 * values[mode, 1])
        text = f"{low / 100:.2f}-{high / 100:.2f}"
    else:
        text = "n/a" if np.isnan(values[mode]) else f"{values[mode]:z.3f}"
    return Text(text, style="" if significant[mode] else "dim")


def _console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def _printable(text: str) -> str:
    """Names come from the user's file, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
