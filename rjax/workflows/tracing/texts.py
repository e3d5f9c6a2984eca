"""From a model's name and a file of texts to a trace in a folder."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rjax.io.journal import Kept
from rjax.io.pretrained import Loading, Pretrained, load_pretrained
from rjax.io.table_formats import TEXT, Wanted, folded
from rjax.io.texts import Table, read_texts
from rjax.numerics.devices import is_out_of_memory
from rjax.report.content import TraceReport
from rjax.sites.inputs import alignment
from rjax.workflows.files.output import Progress, write_report
from rjax.workflows.tracing import text_answers
from rjax.workflows.tracing.prompts import Pieces, Prompt, Prompter, as_inputs, variable_in
from rjax.workflows.tracing.text_outputs import DEFAULT, output_for, sides_of, splits_of
from rjax.workflows.tracing.text_positions import TextPositions, may_name_a_column
from rjax.workflows.tracing.trace import trace

LENGTH, FEWEST_TEXTS = 256, 8
_AT_ONCE = 256


class Request(NamedTuple):
    """The options of `rjax trace`."""

    texts: Sequence[str]
    chat: bool
    y: str
    answer: str | None
    layers: Sequence[str]
    at: Sequence[str]
    y_at: str | None
    variables: Sequence[str]
    against: Sequence[str]
    circuit: bool
    maps: bool | None
    control: bool
    tokens: int | None
    length: int | None
    cotangents: int | None
    k: tuple[int, int]
    seed: int
    loading: Loading


class Texts(NamedTuple):
    """The `rows` of a table that are traced, and counts of what was cut or left out.

    Attributes:
        changed: The counterfactuals of each variable, and under None those to rank by.
    """

    rows: list[int]
    prompts: list[Prompt]
    changed: dict[str | None, list[Prompt]]
    counts: dict[str, int]


def trace_texts(
    source: str, path: Path, request: Request, out: Path, progress: Progress
) -> TraceReport:
    """The journals stay until the page is written."""
    table, request, columns = _read(path, request)
    progress(f"Loading {source}")
    loaded = load_pretrained(source, request.loading)
    with Kept(out) as journals, _in_one_line(source):
        report = _traced(source, loaded, table, request, columns, journals, progress)
        write_report(report, out, progress)
    return report


def _traced(
    source: str,
    loaded: Pretrained,
    table: Table,
    request: Request,
    columns: dict[str | None, list[str]],
    journals: Kept,
    progress: Progress,
) -> TraceReport:
    if request.length and request.length > loaded.context:
        raise ValueError(
            f"--length is {request.length}, but {source} takes {loaded.context} tokens"
        )
    sides = sides_of(request.y, request.answer, loaded, table)
    room = loaded.context - max((side.longest - 1 for side in sides), default=0) * loaded.is_causal
    length = min(request.length or LENGTH, room)
    prompter = Prompter(
        loaded, table, request.texts, length, chat=request.chat, has_answer=bool(sides)
    )
    texts = _chosen(table, prompter, request, columns)
    every = [prompt.ids for each in (texts.prompts, *texts.changed.values()) for prompt in each]
    loaded.prepare_for(np.concatenate(every))
    width = max(map(len, every))
    inputs = as_inputs(texts.prompts, loaded, width)
    variables = {
        n: variable_in(table, n, texts.rows, prompter, texts.prompts, width)
        for n in request.variables
    }

    in_against = _in_against(table, request, columns, texts, prompter, width)
    variables |= {name: (old, variables[name][1]) for name, (old, _) in in_against.items()}

    positions = TextPositions(table, texts.rows, texts.prompts, loaded, width)
    at, y_at = positions.several(request.at), _y_at(request, loaded, positions, sides)
    read = None if y_at is None else positions.one(y_at, "--y-at")
    if sides:
        progress("Scoring the answers")
        sides = [side._replace(tokens=side.tokens[:, texts.rows]) for side in sides]
        y, answers = text_answers.scored(sides, loaded, inputs, request.layers, read)
        if y.answers and y_at != "last":
            raise ValueError(
                "--y-at does not apply to answers of several tokens, which follow the text"
            )
    else:
        y, answers = output_for(request.y, loaded), None

    first: dict[tuple[int, ...], int] = {}
    found = trace(
        loaded.model,
        inputs,
        layers=request.layers,
        y=y,  # pyright: ignore[reportArgumentType]
        at=at,
        y_at=read,
        variables={name: values for name, (values, _) in variables.items()},
        against={n: as_inputs(each, loaded, width) for n, each in texts.changed.items()} or None,
        in_against={name: new for name, (_, new) in in_against.items()} or None,
        circuit=request.circuit,
        maps=request.maps,
        untrained=loaded.untrained(request.seed) if request.control else None,
        groups=[first.setdefault(tuple(prompt.ids), len(first)) for prompt in texts.prompts],
        cotangents=request.cotangents,
        k=request.k,
        checkpoint=journals,
        progress=progress,
        key=jax.random.key(request.seed),
    )
    pieces = Pieces(texts.prompts, loaded.tokenizer.decode)
    described = _described(source, loaded, request) | {
        "file": table.path.name,
        "y_at": found.settings["y_at"] if y_at in (None, "last") else y_at,
        "against": ", ".join(columns.get(None, ())) or None,
        "counterfactuals": {name: ", ".join(each) for name, each in columns.items() if name},
        "columns": {name: how for name, (_, how) in variables.items()},
        "answers": answers,
        "chat": prompter.is_chat,
        "example": pieces[0],
        "length": length,
        "tokens": sum(len(prompt.ids) for prompt in texts.prompts),
        "texts": texts.counts,
    }
    notes = text_answers.sentences(answers) if answers else []
    notes += [*_notes(texts.counts, prompter), *dict.fromkeys(positions.notes)]
    return TraceReport(
        dataclasses.replace(found, settings=found.settings | described), pieces, notes
    )


def _read(path: Path, request: Request) -> tuple[Table, Request, dict[str | None, list[str]]]:
    """Return the table, the request with the variables that --against adds, and its columns."""
    if len(texts := request.texts or [TEXT]) > 2:
        raise ValueError("give --text once, or twice for pairs")
    if request.answer and request.y != DEFAULT:
        raise ValueError("give --answer or --y, not both")
    columns: dict[str | None, list[str]] = {}
    spelled = {folded(name): name for name in request.variables}
    for given in request.against:
        name, _, names = (part.strip() for part in given.rpartition("="))
        if (name := spelled.get(folded(name), name) or None) in columns:
            raise ValueError(f"--against is given twice {f'for {name}' if name else 'to rank by'}")
        columns[name] = [names] if len(texts) == 1 else [part.strip() for part in names.split(",")]
        if len(columns[name]) != len(texts):
            raise ValueError(f"for pairs, --against takes two columns, as {names},{texts[1]}")
    if request.circuit and None not in columns:
        raise ValueError("--circuit needs --against COLUMN, the counterfactual texts")
    variables = list(dict.fromkeys([*request.variables, *filter(None, columns)]))
    needed = [*texts, *variables, *filter(None, [request.answer]), *sum(columns.values(), [])]  # noqa: RUF017
    optional = [side for pair in splits_of(request.y) for side in pair]
    optional += filter(may_name_a_column, (*request.at, request.y_at or "all"))
    optional += [column for name in variables for column in _columns_for(name, columns)]
    wanted = Wanted(needed, optional, request.length or LENGTH, request.tokens, request.seed)
    table = read_texts(path, wanted)
    for name in variables if request.circuit else ():
        if not any(map(table.has, expected := _columns_for(name, columns))):
            raise ValueError(
                f"--circuit needs the values of {name} in the counterfactuals, but {path} has no "
                f"column {expected[0]!r}; it has {', '.join(table.names)}"
            )
    return table, request._replace(texts=texts, variables=variables), columns


def _columns_for(variable: str, columns: dict[str | None, list[str]]) -> list[str]:
    """Return the names that a variable's column of values in the counterfactuals may have."""
    return [f"{name}_{variable}" for name in (*columns[None], "against")] if None in columns else []


def _in_against(
    table: Table,
    request: Request,
    columns: dict[str | None, list[str]],
    texts: Texts,
    prompter: Prompter,
    width: int,
) -> dict[str, list[np.ndarray]]:
    """Read each variable's two columns as one, so that both are categories or both a quantity."""
    found = {}
    for name in request.variables:
        if (other := next(filter(table.has, _columns_for(name, columns)), None)) is not None:
            cells = [cell for each in (name, other) for cell in table.cells(each, filled=False)]
            both = table._replace(columns={folded(name): cells}, lines=table.lines * 2)
            rows = [*texts.rows, *(row + len(table.lines) for row in texts.rows)]
            values = variable_in(
                both, name, rows, prompter, texts.prompts + texts.changed[None], width
            )[0]
            found[name] = [values[: len(texts.rows)], values[len(texts.rows) :]]
    return found


def _chosen(
    table: Table, prompter: Prompter, request: Request, columns: dict[str | None, list[str]]
) -> Texts:
    """Under --tokens take rows at random, since a file may be sorted."""
    found, room, unaligned = {}, request.tokens or np.inf, []

    def encoded() -> Iterator[tuple]:
        for start in range(0, len(table.turns), _AT_ONCE):
            rows = table.turns[start : start + _AT_ONCE]
            yield from zip(
                rows, *(prompter(n, rows) for n in (request.texts, *columns.values())), strict=True
            )

    for row, prompt, *others in encoded():
        if not all(_lines_up(prompt, other) for other in others):
            unaligned.append(table.lines[row])
        elif (room := room - len(prompt.ids)) < 0:
            break
        else:
            found[row] = prompt, *others
    beyond = table.counts["beyond_tokens"] + len(table.lines) - len(found) - len(unaligned)
    if len(found) < FEWEST_TEXTS:
        cause = f"{table.path} has {len(table.lines)}; bring more, or cut long ones into parts"
        if beyond:
            cause = f"{len(found)} fit in --tokens, which counts all texts; --length cuts each"
        if unaligned:
            cause = f"{len(unaligned)} share no start or end with their counterfactual"
            cause += f", as in line {min(unaligned)}"
        raise ValueError(f"to hold some out takes {FEWEST_TEXTS} different texts, and {cause}")
    prompts, *changed = map(list, zip(*(found[row] for row in sorted(found)), strict=True))
    counts = table.counts | {"cut": sum(p.is_cut for p in prompts), "beyond_tokens": beyond}
    if columns:
        unlike = (any(len(o.ids) != len(p.ids) for o in others) for p, *others in found.values())
        counts |= {"aligned": sum(unlike), "unaligned": len(unaligned)}
    return Texts(sorted(found), prompts, dict(zip(columns, changed, strict=True)), counts)


def _lines_up(prompt: Prompt, other: Prompt) -> bool:
    """Tokens that the tokenizer adds are no sign of it."""
    written = (np.array(each.ids)[~each.is_added] for each in (prompt, other))
    return len(prompt.ids) == len(other.ids) or alignment(*written) is not None


def _y_at(
    request: Request,
    loaded: Pretrained,
    positions: TextPositions,
    sides: Sequence[text_answers.Spellings],
) -> str | None:
    """Return where Y is read: an answer is at the mask if every text has one, or the end."""
    if loaded.pooling is not None and request.y == DEFAULT:
        if request.y_at not in (None, "all"):
            raise ValueError(
                "--y-at does not apply to an embedding, which is pooled from all tokens"
            )
        return "all"
    if request.y_at is not None or loaded.decoder_start:
        return request.y_at or "last"
    if not sides and list(request.at) in (["all"], ["first"], ["last"]):
        return None
    token = loaded.tokenizer.mask_token
    return token if token and positions.masks().any(1).all() else "last"


def _described(source: str, loaded: Pretrained, request: Request) -> dict[str, Any]:
    y = f"the log-probability of {request.answer}" if request.answer else request.y
    return {
        "source": Path(source).name if Path(source).is_dir() else source,
        "revision": request.loading.revision,
        "device": str(loaded.model.device),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "text": list(request.texts),
        "y": f"the embedding ({loaded.pooling.mode})" if loaded.pooling and y == DEFAULT else y,
        "at": ", ".join(request.at),
        "seed": request.seed,
    }


def _notes(counts: dict[str, int], prompter: Prompter) -> Iterator[str]:
    kept = f"{prompter.kept_end} {prompter.length}"
    sentences = {
        "cut": f"Texts cut to their {kept} tokens, which --length sets",
        "repeated": "Rows left out because they repeat an earlier one",
        "blank": "Rows left out because they have no text",
        "beyond_tokens": "Texts left out at random, to stay within --tokens",
        "aligned": "Counterfactuals of another length, aligned by their shared start and end",
        "unaligned": "Rows left out because their counterfactual has another length, start and end",
    }
    return (f"{start}: {counts[name]:,}." for name, start in sentences.items() if counts.get(name))


@contextlib.contextmanager
def _in_one_line(source: str) -> Iterator[None]:
    """A model fails with whatever its own code raises."""
    try:
        yield
    except (RuntimeError, IndexError, TypeError, KeyError, AttributeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise MemoryError(
                f"there is too little memory for {source}; lower --length, name fewer --layers, or "
                "give --dtype bfloat16"
            ) from error
        raise ValueError(
            f"{source} failed on these texts ({type(error).__name__}: {error!s:.300}); try "
            "--dtype float32 or a lower --length, or call rjax.trace from Python for the traceback"
        ) from error
