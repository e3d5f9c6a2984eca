"""From a model's name and a file of texts to a trace in a folder."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rjax.io.texts import TEXT, Table, read_texts
from rjax.models.pretrained import Pretrained, load_pretrained
from rjax.report.content import TraceReport
from rjax.workflows.files.output import Progress, write_report
from rjax.workflows.networks.trace import trace
from rjax.workflows.networks.traced_model import At

LENGTH, FEWEST_TEXTS = 256, 8
_AT_ONCE = 256


class Request(NamedTuple):
    """The options of `rjax trace`."""

    y: str
    layers: Sequence[str]
    at: At
    variables: Sequence[str]
    against: str | None
    control: bool
    tokens: int | None
    length: int | None
    cotangents: int | None
    k: tuple[int, int]
    seed: int


class Texts(NamedTuple):
    """The `rows` of a table that are traced, with their `ids`, and counts of what was left out."""

    rows: list[int]
    ids: list[list[int]]
    counts: dict[str, int]


def trace_texts(
    source: str, path: Path, request: Request, out: Path, progress: Progress
) -> TraceReport:
    table = read_texts(path)
    columns = {name: table.values(name) for name in request.variables}
    others = table.cells(request.against) if request.against else None
    progress(f"Loading {source}")
    loaded = load_pretrained(source)
    if request.length and request.length > loaded.context:
        raise ValueError(
            f"--length is {request.length}, but {source} takes {loaded.context} tokens"
        )
    length = request.length or min(LENGTH, loaded.context)
    texts = _chosen(table, loaded, length, request)
    inputs, against = _padded(texts.ids, loaded), None
    if others is not None:
        ids = _encoded([others[row] for row in texts.rows], loaded, length)[0]
        for row, own, other in zip(texts.rows, texts.ids, ids, strict=True):
            if len(own) != len(other):
                raise ValueError(
                    f"--against needs texts that line up token for token, but in line "
                    f"{table.lines[row]} they have {len(own)} and {len(other)}"
                )
        against = _padded(ids, loaded)

    first: dict[tuple[int, ...], int] = {}
    found = trace(
        loaded.model,
        inputs,
        layers=request.layers,
        y=_output(request.y, loaded, table, texts.rows),
        at=request.at,
        variables={name: own[texts.rows] for name, own in columns.items()},
        against=against,
        untrained=loaded.untrained(request.seed) if request.control else None,
        groups=[first.setdefault(tuple(own), len(first)) for own in texts.ids],
        cotangents=request.cotangents,
        k=request.k,
        checkpoint=out,
        progress=progress,
        key=jax.random.key(request.seed),
    )
    described = {
        "source": Path(source).name if Path(source).is_dir() else source,
        "file": path.name,
    }
    described |= {
        "y": request.y,
        "against": request.against,
        "seed": request.seed,
        "length": length,
    }
    described |= {"tokens": sum(map(len, texts.ids)), "texts": texts.counts}
    found = dataclasses.replace(found, settings=found.settings | described)
    report = TraceReport(found, _Pieces(texts.ids, loaded), list(_notes(texts.counts, length)))
    write_report(report, out, progress)
    return report


def _chosen(table: Table, loaded: Pretrained, length: int, request: Request) -> Texts:
    """Each row once; and under `--tokens` a random choice, since a file may be sorted."""
    names = [TEXT, *request.variables, *filter(None, [request.against])]
    names += [side for pair in _splits(request.y) for side in pair if table.has(side)]
    distinct: dict[tuple[str, ...], int] = {}
    for row, cells in enumerate(zip(*map(table.cells, names), strict=True)):
        distinct.setdefault(cells, row)
    order = np.random.default_rng(request.seed).permutation([*distinct.values()]).tolist()
    texts, found, room = table.cells(TEXT), {}, request.tokens or np.inf

    def encoded() -> Iterator[tuple[int, list[int], bool]]:
        for start in range(0, len(order), _AT_ONCE):
            rows = order[start : start + _AT_ONCE]
            yield from zip(
                rows, *_encoded([texts[row] for row in rows], loaded, length), strict=True
            )

    for row, ids, is_cut in encoded():
        if (room := room - len(ids)) < 0:
            break
        if not ids:
            raise ValueError(f"the text in line {table.lines[row]} of {table.path} has no tokens")
        found[row] = ids, is_cut
    if len(found) < FEWEST_TEXTS:
        cause = f"{table.path} has {len(distinct)}; bring more, or cut long ones into parts"
        if len(found) < len(distinct):
            cause = f"{len(found)} fit in --tokens, which counts all texts; --length cuts each"
        raise ValueError(f"to hold some out takes {FEWEST_TEXTS} different texts, and {cause}")
    counts = {"cut": sum(is_cut for _, is_cut in found.values()), "blank": table.blank}
    counts |= {"repeated": len(texts) - len(distinct), "beyond_tokens": len(distinct) - len(found)}
    return Texts(rows := sorted(found), [found[row][0] for row in rows], counts)


def _encoded(
    texts: list[str], loaded: Pretrained, length: int
) -> tuple[list[list[int]], list[bool]]:
    """The ids of each text, and whether it was cut."""
    ids, longer = (
        loaded.tokenizer(texts, truncation=True, max_length=most)["input_ids"]
        for most in (length, length + 1)
    )
    return ids, [len(own) > length for own in longer]


def _padded(ids: list[list[int]], loaded: Pretrained) -> dict[str, np.ndarray]:
    lengths = np.array(list(map(len, ids)))
    real = np.arange(lengths.max()) < lengths[:, None]
    table = np.full(real.shape, loaded.model.config.pad_token_id, np.int32)
    table[real] = np.concatenate(ids)
    return {"input_ids": table, "attention_mask": real.astype(np.int8)}


def _notes(counts: dict[str, int], length: int) -> Iterator[str]:
    sentences = {
        "cut": f"Texts cut to their first {length} tokens, which --length sets: {{:,}}.",
        "repeated": "Rows left out because they repeat an earlier one: {:,}.",
        "blank": "Rows left out because they have no text: {:,}.",
        "beyond_tokens": "Texts left out at random, to stay within --tokens: {:,}.",
    }
    return (sentence.format(counts[name]) for name, sentence in sentences.items() if counts[name])


def _output(what: str, loaded: Pretrained, table: Table, rows: list[int]) -> str | Callable | None:
    """`y` for `trace`: the logits, their entropy, the difference of two, or else a layer."""
    if what == "logits":
        return None
    if what == "entropy":
        return lambda output: (
            -((own := output.logits.float().log_softmax(-1)).exp() * own).sum(-1, True)
        )
    if not (splits := _splits(what)):
        return what
    found = [[_logit(side, loaded, table, rows) for side in pair] for pair in splits]
    found = [pair for pair in found if all(side is not None for side in pair)]
    if len(found) != 1:
        known = (
            "single tokens" if loaded.labels is None else f"classes ({', '.join(loaded.labels)})"
        )
        raise ValueError(f"--y {what} must be A-B, for two {known}, or two columns that hold them")
    pairs = np.stack([np.broadcast_to(side, len(rows)) for side in found[0]], 1)  # pyright: ignore

    def difference(output: Any, rows: np.ndarray) -> Any:
        a, b = (output.logits[np.arange(len(rows)), ..., own] for own in pairs[rows].T)
        return (a.float() - b.float())[..., None]

    return difference


def _splits(what: str) -> list[tuple[str, str]]:
    return [(what[: m.start()], what[m.end() :]) for m in re.finditer("[-,]", what)]


def _logit(name: str, loaded: Pretrained, table: Table, rows: list[int]) -> Any:
    """The place of a class or a token among the logits, or one for each row; else None."""

    @functools.cache
    def place(word: str) -> int | None:
        if (labels := loaded.labels) is not None:
            known = {str(i): i for i in labels.values()} | {
                n.casefold(): i for n, i in labels.items()
            }
            return known.get(word.strip().casefold())
        spellings = loaded.tokenizer([f" {word.strip()}", word.strip()], add_special_tokens=False)
        return next((ids[0] for ids in spellings["input_ids"] if len(ids) == 1), None)

    if not table.has(name):
        return place(name) if name.strip() else None
    cells = table.cells(name)
    for row in (row for row in rows if place(cells[row]) is None):
        raise ValueError(
            f"in line {table.lines[row]}, {name} is {cells[row]!r}, which is not one logit"
        )
    return np.array([place(cells[row]) for row in rows])


class _Pieces:
    """The text of each token of a sequence, with its space, decoded only when a page asks."""

    def __init__(self, ids: list[list[int]], loaded: Pretrained) -> None:
        self._ids, self._decode = ids, loaded.tokenizer.decode

    def __getitem__(self, sequence: int) -> list[str]:
        ids = self._ids[sequence]
        before = [ids[max(0, place - 1) : place] for place in range(len(ids))]
        return [
            self._decode([*last, own]).removeprefix(self._decode(last))
            for last, own in zip(before, ids, strict=True)
        ]
