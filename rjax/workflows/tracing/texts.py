"""From a model's name and a file of texts to a trace in a folder."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from rjax.io.pretrained import Loading, Pretrained, load_pretrained
from rjax.io.texts import TEXT, Table, read_texts
from rjax.report.content import TraceReport
from rjax.workflows.files.output import Progress, write_report
from rjax.workflows.tracing.text_outputs import DEFAULT, output_for, splits_of
from rjax.workflows.tracing.text_positions import TextPositions, names_a_column
from rjax.workflows.tracing.trace import trace

LENGTH, FEWEST_TEXTS = 256, 8
_AT_ONCE = 256


class Request(NamedTuple):
    """The options of `rjax trace`."""

    y: str
    layers: Sequence[str]
    at: Sequence[str]
    y_at: str | None
    variables: Sequence[str]
    against: Sequence[str]
    control: bool
    tokens: int | None
    length: int | None
    cotangents: int | None
    k: tuple[int, int]
    seed: int
    loading: Loading


class Texts(NamedTuple):
    """The `rows` of a table that are traced, with their `ids`, and counts of what was left out."""

    rows: list[int]
    ids: list[list[int]]
    counts: dict[str, int]


def trace_texts(
    source: str, path: Path, request: Request, out: Path, progress: Progress
) -> TraceReport:
    table = read_texts(path)
    changed = _counterfactual_columns(request, table)
    request = request._replace(
        variables=list(dict.fromkeys([*request.variables, *filter(None, changed)]))
    )
    columns = {name: table.values(name) for name in request.variables}
    others = {name: table.cells(column) for name, column in changed.items()}
    progress(f"Loading {source}")
    loaded = load_pretrained(source, request.loading)
    if request.length and request.length > loaded.context:
        raise ValueError(
            f"--length is {request.length}, but {source} takes {loaded.context} tokens"
        )
    length = request.length or min(LENGTH, loaded.context)
    texts = _chosen(table, loaded, length, request._replace(against=list(changed.values())))
    against = {n: _lined_up(cells, texts, table, loaded, length) for n, cells in others.items()}
    y = output_for(request.y, loaded, table, texts.rows)
    positions = TextPositions(table, texts.rows, texts.ids, loaded)
    y_at = _y_at(request, loaded, positions)

    first: dict[tuple[int, ...], int] = {}
    found = trace(
        loaded.model,
        _padded(texts.ids, loaded),
        layers=request.layers,
        y=y,  # pyright: ignore[reportArgumentType]
        at=positions.several(request.at),
        y_at=None if y_at is None else positions.one(y_at, "--y-at"),
        variables={name: values[texts.rows] for name, values in columns.items()},
        against=against or None,
        untrained=loaded.untrained(request.seed) if request.control else None,
        groups=[first.setdefault(tuple(ids), len(first)) for ids in texts.ids],
        cotangents=request.cotangents,
        k=request.k,
        checkpoint=out,
        progress=progress,
        key=jax.random.key(request.seed),
    )
    described = {
        "source": Path(source).name if Path(source).is_dir() else source,
        "revision": request.loading.revision,
        "device": str(loaded.model.device),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "file": path.name,
        "y": f"the embedding ({loaded.pooling.mode})"
        if loaded.pooling and request.y == DEFAULT
        else request.y,
        "at": ", ".join(request.at),
        "y_at": found.settings["y_at"] if y_at in (None, "last") else y_at,
        "against": changed.get(None),
        "counterfactuals": {name: column for name, column in changed.items() if name},
        "seed": request.seed,
        "length": length,
        "tokens": sum(map(len, texts.ids)),
        "texts": texts.counts,
    }
    found = dataclasses.replace(found, settings=found.settings | described)
    notes = [*_notes(texts.counts, length), *dict.fromkeys(positions.notes)]
    report = TraceReport(found, _Pieces(texts.ids, loaded), notes)
    write_report(report, out, progress)
    return report


def _counterfactual_columns(request: Request, table: Table) -> dict[str | None, str]:
    """Return the column for each variable that has one, and under None that to rank by."""
    found, spelled = {}, {name.casefold(): name for name in request.variables}
    for given in request.against:
        name, sign, column = map(str.strip, given.partition("="))
        name, column = (None, given) if not sign or table.has(given) else (name, column)
        if (name := name and spelled.get(name.casefold(), name)) in found:
            raise ValueError(f"--against is given twice {f'for {name}' if name else 'to rank by'}")
        found[name] = column
    return found


def _y_at(request: Request, loaded: Pretrained, positions: TextPositions) -> str | None:
    """Return where Y is read: an answer is at the mask if every text has one, or the end."""
    if loaded.pooling is not None and request.y == DEFAULT:
        if request.y_at not in (None, "all"):
            raise ValueError(
                "--y-at does not apply to an embedding, which is pooled from all tokens"
            )
        return "all"
    if request.y_at is not None or loaded.decoder_start:
        return request.y_at or "last"
    if not splits_of(request.y) and list(request.at) in (["all"], ["first"], ["last"]):
        return None
    token = loaded.tokenizer.mask_token
    return token if token and positions.masks().any(1).all() else "last"


def _lined_up(
    cells: list[str], texts: Texts, table: Table, loaded: Pretrained, length: int
) -> dict[str, np.ndarray]:
    """Return the counterfactual texts as inputs."""
    others = _encoded([cells[row] for row in texts.rows], loaded, length)[0]
    for row, ids, other in zip(texts.rows, texts.ids, others, strict=True):
        if len(ids) != len(other):
            raise ValueError(
                f"--against needs texts that line up token for token, but in line "
                f"{table.lines[row]} they have {len(ids)} and {len(other)}"
            )
    return _padded(others, loaded)


def _chosen(table: Table, loaded: Pretrained, length: int, request: Request) -> Texts:
    """Take each row once; and under `--tokens` a random choice, since a file may be sorted."""
    names = [TEXT, *request.variables, *request.against]
    names += [side for pair in splits_of(request.y) for side in pair if table.has(side)]
    names += [what for what in (*request.at, request.y_at or "all") if names_a_column(what, table)]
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
    """Return the ids of each text, and whether it was cut."""
    ids, longer = (
        loaded.tokenizer(texts, truncation=True, max_length=most)["input_ids"]
        for most in (length, length + 1)
    )
    return ids, [len(each) > length for each in longer]


def _padded(ids: list[list[int]], loaded: Pretrained) -> dict[str, np.ndarray]:
    lengths = np.array(list(map(len, ids)))
    real = np.arange(lengths.max()) < lengths[:, None]
    table = np.full(real.shape, loaded.model.config.pad_token_id, np.int32)
    table[real] = np.concatenate(ids)
    start = loaded.decoder_start
    decoder = {"decoder_input_ids": np.tile(start, (len(ids), 1))} if start else {}
    return {"input_ids": table, "attention_mask": real.astype(np.int8), **decoder}


def _notes(counts: dict[str, int], length: int) -> Iterator[str]:
    sentences = {
        "cut": f"Texts cut to their first {length} tokens, which --length sets: {{:,}}.",
        "repeated": "Rows left out because they repeat an earlier one: {:,}.",
        "blank": "Rows left out because they have no text: {:,}.",
        "beyond_tokens": "Texts left out at random, to stay within --tokens: {:,}.",
    }
    return (sentence.format(counts[name]) for name, sentence in sentences.items() if counts[name])


class _Pieces:
    """The text of each token of a sequence, with its space, decoded only when a page asks."""

    def __init__(self, ids: list[list[int]], loaded: Pretrained) -> None:
        self._ids, self._decode = ids, functools.cache(lambda *ids: loaded.tokenizer.decode([*ids]))

    def __getitem__(self, sequence: int) -> list[str]:
        ids = self._ids[sequence]
        before = [ids[max(0, place - 1) : place] for place in range(len(ids))]
        return [
            self._decode(*last, token).removeprefix(self._decode(*last))
            for last, token in zip(before, ids, strict=True)
        ]
