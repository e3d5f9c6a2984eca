"""The command's answers: their tokens, the spelling that the model prefers, and how it does."""

import dataclasses
import difflib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.io.pretrained import Pretrained
from rjax.io.table_formats import folded
from rjax.io.texts import Table
from rjax.numerics.devices import Tensor, beside, kept_where, library_of, to_host
from rjax.sites.adapter import adapter_for
from rjax.sites.inputs import Batch, Inputs
from rjax.sites.opening import Choice, opened
from rjax.sites.outputs import Answer, OfRows
from rjax.sites.positions import At, at_columns

_MOSTLY, _BETTER_THAN_CHANCE = 0.5, 0.6


class Spellings(NamedTuple):
    """Each row's answer, with a space before it and without: (2, rows, tokens), padded by −1."""

    name: str
    tokens: np.ndarray

    @property
    def longest(self) -> int:
        return self.tokens.shape[2]


def side_of(name: str, loaded: Pretrained, table: Table) -> Spellings:
    """Read a column of answers, or else take the name itself for one."""
    rows = range(len(table.lines))
    spellings = functools.cache(functools.partial(_spellings, loaded))
    if table.has(name):
        cells, found = table.cells(name), []
        for row in rows:
            try:
                found.append(spellings(cells[row]))
            except ValueError as error:
                raise ValueError(f"in line {table.lines[row]}, {name}: {error}") from error
    else:
        found = [spellings(name.strip())] * len(rows)
        alike = difflib.get_close_matches(folded(name), map(folded, table.names), 1, 0.8)
        if alike and min(map(len, found[0])) > 1:
            raise ValueError(f"{table.path} has no column {name!r}; is it {alike[0]!r}?")
    tokens = np.full((2, len(rows), max(len(ids) for pair in found for ids in pair)), -1)
    for number, pair in enumerate(found):
        for spelling, ids in enumerate(pair):
            tokens[spelling, number, : len(ids)] = ids
    return Spellings(name, tokens)


def _spellings(loaded: Pretrained, word: str) -> tuple[list[int], list[int]]:
    """An answer that starts with a blank of its own has only that spelling."""
    if (labels := loaded.labels) is not None:
        known = {str(i): i for i in labels.values()} | {folded(n): i for n, i in labels.items()}
        if folded(word) not in known:
            raise ValueError(f"{word!r} is none of the classes, {', '.join(labels)}")
        return [known[folded(word)]], [known[folded(word)]]
    if not word:
        raise ValueError("an answer is empty")
    # After a line break, since some tokenizers put a space before the start of a text.
    texts = [word if word[0].isspace() else f" {word}", word]
    start, *within = loaded.tokenizer(
        ["\n", *(f"\n{text}" for text in texts)], add_special_tokens=False
    )["input_ids"]
    alone = loaded.tokenizer(texts, add_special_tokens=False)["input_ids"]
    found = [
        ids[len(start) :] if ids[: len(start)] == start else bare
        for ids, bare in zip(within, alone, strict=True)
    ]
    tokenizer = loaded.tokenizer
    found = [
        ids
        for ids in found
        if ids and (tokenizer.unk_token_id not in ids or tokenizer.unk_token in word)
    ]
    if not found:
        raise ValueError(f"the tokenizer does not know {word!r}")
    can_write = loaded.is_causal or loaded.decoder_start
    if not (found := [ids for ids in found if can_write or len(ids) == 1]):
        raise ValueError(f"{word!r} is several tokens, and a mask stands for one")
    return found[0], found[-1]


def scored(
    sides: Sequence[Spellings],
    loaded: Pretrained,
    inputs: dict[str, np.ndarray],
    layers: Sequence[str],
    y_at: At | None,
) -> tuple[OfRows, dict[str, Any]]:
    """Return Y, the first side's log-probability less any second's; and what to say of it."""
    longest = max(side.longest for side in sides)
    padding = [((0, 0), (0, 0), (0, longest - side.longest)) for side in sides]
    padded = (np.pad(s.tokens, p, constant_values=-1) for s, p in zip(sides, padding, strict=True))
    candidates = np.concatenate(list(padded))
    chances, is_top = (
        a.reshape(len(sides), 2, -1) for a in _tried(candidates, loaded, inputs, layers, y_at)
    )
    spelling, rows = np.logaddexp.reduce(chances).argmax(0), np.arange(chances.shape[2])
    answers = [_trimmed(side.tokens[spelling, rows]) for side in sides]
    about: dict[str, Any] = {
        "spelled": [_shown(loaded, tokens[0]) for tokens in answers],
        "without_a_space": int(spelling.sum()),
        "given": float(is_top[0, spelling, rows].mean()),
    }
    if len(sides) > 1:
        about["preferred"] = float(np.mean(chances[0, spelling, rows] > chances[1, spelling, rows]))
    table, signed = np.hstack(answers), list(zip(answers, (1, -1), strict=False))
    table = None if (table == table[0]).all() else table
    if max(tokens.shape[1] for tokens in answers) == 1:
        return OfRows(functools.partial(_of_tokens, signed), 1, table=table), about
    parts = tuple(
        Answer(tokens, functools.partial(_of_answer, tokens, sign)) for tokens, sign in signed
    )
    return OfRows(parts[0].function, 1, True, table, parts), about


def sentences(about: dict[str, Any]) -> list[str]:
    """Warn of a task that the model fails."""
    does, share, enough = "gives the answer", about["given"], _MOSTLY
    if "preferred" in about:
        does, share, enough = "prefers the first answer", about["preferred"], _BETTER_THAN_CHANCE
    warning = (
        f"The model {does} in only {share:.0%} of the texts. If that is the right one, the model "
        "fails this task, and a ranking says little of how it is solved."
    )
    return [warning] * (share < enough)


def _tried(
    candidates: np.ndarray,
    loaded: Pretrained,
    inputs: dict[str, np.ndarray],
    layers: Sequence[str],
    y_at: At | None,
) -> np.ndarray:
    """Return (2, candidates, rows): log-probabilities, and whether the model writes them."""
    choice = Choice(layers, OfRows(lambda logits, _: logits), y_at=y_at)
    model = opened(adapter_for(loaded.model, {}), Inputs.of(inputs, None), choice)
    found, is_single = np.zeros((2, *candidates.shape[:2])), (candidates[..., 1:] < 0).all((1, 2))
    groups = [np.flatnonzero(is_single), *np.flatnonzero(~is_single)[:, None]]
    for group in filter(len, groups):
        tables = [_trimmed(tokens) for tokens in candidates[group]]

        def function(logits: Tensor, batch: Batch, tables: list[np.ndarray] = tables) -> Tensor:
            xp, real = library_of(logits), np.asarray(batch.y_real)
            if tables[0].shape[1] == 1:  # at the last of the positions that are read
                logits, real = at_columns(logits, real.sum(1, keepdims=True) - 1), real[:, :1]
            chances = logits.log_softmax(-1)
            picked = xp.stack(
                [kept_where(real, _picked(chances, t[batch.rows])) for t in tables], axis=1
            )
            is_top = picked == kept_where(real, xp.max(chances, axis=-1))[:, None]
            return xp.stack([xp.sum(picked, axis=2), xp.all(is_top, axis=2) * 1.0], axis=1)

        answers = (Answer(tables[0], function),) * (tables[0].shape[1] > 1)
        of_rows = OfRows(function, answers=answers)
        asked = dataclasses.replace(
            model, readout=dataclasses.replace(model.readout, of_rows=of_rows)
        )
        order = asked.longest_first(np.arange(len(model.inputs)))
        for part, y in asked.in_batches(order, lambda p, m=asked: m.run(p.sequences, ()).y):
            found[:, group[:, None], part.sequences] = to_host(y).transpose(1, 2, 0)
    return found


def _picked(logits: Tensor, tokens: np.ndarray) -> Tensor:
    """Take at each position its token's entry. One token serves all positions."""
    tokens = np.broadcast_to(tokens[:, : logits.shape[1]].clip(0), logits.shape[:2])
    return logits.gather(2, beside(tokens[..., None], logits))[..., 0]


def _of_tokens(signed: Sequence[tuple[np.ndarray, int]], logits: Tensor, batch: Batch) -> Tensor:
    logits = logits.log_softmax(-1) if len(signed) == 1 else logits
    return sum(sign * _picked(logits, tokens[batch.rows])[..., None] for tokens, sign in signed)


def _of_answer(tokens: np.ndarray, sign: int, logits: Tensor, batch: Batch) -> Tensor:
    tokens = np.pad(tokens[batch.rows], ((0, 0), (0, logits.shape[1])))
    chances = kept_where(np.asarray(batch.y_real), _picked(logits.log_softmax(-1), tokens))
    return sign * chances.sum(1)[:, None, None]


def _trimmed(tokens: np.ndarray) -> np.ndarray:
    return tokens[:, (tokens >= 0).any(0)]


def _shown(loaded: Pretrained, tokens: np.ndarray) -> list[str]:
    if loaded.labels is not None:
        return [name for name, place in loaded.labels.items() if place == tokens[0]]
    return [loaded.tokenizer.decode([token]) for token in tokens[tokens >= 0].tolist()]
