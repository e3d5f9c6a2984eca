"""From the cells of a table to exactly the tokens that the model gets."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.io.labels import as_list, described, labels_in
from rjax.io.pretrained import Pretrained
from rjax.io.table_formats import LIST
from rjax.io.texts import Table, ends_of


class Prompt(NamedTuple):
    """One row's tokens.

    Attributes:
        text: What was tokenised: with a chat's template, or a pair's two texts on a line each.
        content: Where the user's own text starts and stops in that.
        offsets: Where each token does, if the tokenizer tells.
        is_added: Which tokens the tokenizer added.
    """

    text: str
    content: tuple[int, int]
    ids: list[int]
    types: list[int] | None
    offsets: np.ndarray | None
    is_added: np.ndarray
    is_cut: bool


class Prompter:
    """Tokenises rows of one column or a pair, to at most `length` tokens: the first, or the last.

    Attributes:
        is_chat: Whether it applies the model's template. Lists of messages imply that.
    """

    def __init__(
        self,
        loaded: Pretrained,
        table: Table,
        columns: Sequence[str],
        length: int,
        *,
        chat: bool,
        has_answer: bool,
    ) -> None:
        self._tokenizer, self._table, self.length = loaded.tokenizer, table, length
        self.is_chat = chat or any(map(_messages_in, table.cells(columns[0])))
        if self.is_chat and len(columns) > 1:
            raise ValueError("a chat takes one --text; put both texts in its list of messages")
        if self.is_chat and not self._tokenizer.chat_template:
            raise ValueError("the model has no chat template; give plain texts, and no --chat")
        # A prompt that is to be continued needs its end.
        self.kept_end = "last" if self.is_chat or (has_answer and loaded.is_causal) else "first"
        self._tokenizer.truncation_side = "left" if self.kept_end == "last" else "right"

    def __call__(self, columns: Sequence[str], rows: Sequence[int]) -> list[Prompt]:
        cells = [self._table.cells(column) for column in columns]
        texts = [[self._text(column[row], row) for row in rows] for column in cells]
        options = {"add_special_tokens": not self.is_chat, "truncation": True}
        options |= {"return_special_tokens_mask": True}
        sides = [[text for text, _ in column] for column in texts]
        longer = self._tokenizer(*sides, max_length=self.length + 1, **options)["input_ids"]
        options |= {"return_offsets_mapping": getattr(self._tokenizer, "is_fast", False)}
        found, prompts = self._tokenizer(*sides, max_length=self.length, **options), []
        for number, row in enumerate(rows):
            ids, is_added = (
                found["input_ids"][number],
                np.array(found["special_tokens_mask"][number], bool),
            )
            if not ids:
                raise ValueError(
                    f"the text in line {self._table.lines[row]} of {self._table.path} has no tokens"
                )
            text, offsets = "\n".join(side[number] for side in sides), found.get("offset_mapping")
            if offsets is not None:
                is_second = np.equal(np.array(found.sequence_ids(number), object), 1).astype(int)
                offsets = (
                    np.array(offsets[number]) + (len(sides[0][number]) + 1) * is_second[:, None]
                )
            kept = np.flatnonzero(~_doubled(np.array(ids), is_added))
            types = found.get("token_type_ids") if len(columns) > 1 else None
            prompts.append(
                Prompt(
                    text,
                    texts[0][number][1] if len(columns) == 1 else (0, len(text)),
                    [ids[place] for place in kept],
                    types and [types[number][place] for place in kept],
                    None if offsets is None else offsets[kept],
                    is_added[kept],
                    len(longer[number]) > self.length,
                )
            )
        return prompts

    def _text(self, cell: str, row: int) -> tuple[str, tuple[int, int]]:
        if not (messages := _messages_in(cell)) and cell.startswith(LIST):
            if not all(isinstance(word, str) for word in as_list(cell) or [None]):
                line = self._table.lines[row]
                raise ValueError(f"the text in line {line} is a list, but not of words or messages")
            cell = " ".join(as_list(cell) or ())
        if not self.is_chat:
            return (text := ends_of(cell, self.length)), (0, len(text))
        messages = messages or [{"role": "user", "content": cell}]
        is_begun = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun}
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template raises what it likes
            line = self._table.lines[row]
            raise ValueError(f"the chat template refuses line {line}: {error}") from error
        text, content = ends_of(text, self.length), str(messages[-1]["content"]).strip()
        start = max(text.rfind(content), 0)
        return text, (start, start + len(content))


def as_inputs(prompts: Sequence[Prompt], loaded: Pretrained, width: int) -> dict[str, np.ndarray]:
    real = np.arange(width) < np.array([len(prompt.ids) for prompt in prompts])[:, None]

    def padded(rows: list[Any], filler: int) -> np.ndarray:
        table = np.full(real.shape, filler, np.int32)
        table[real] = np.concatenate(rows)
        return table

    found = {
        "input_ids": padded([prompt.ids for prompt in prompts], loaded.text_config.pad_token_id)
    }
    found["attention_mask"] = real.astype(np.int8)
    if prompts[0].types is not None:
        found["token_type_ids"] = padded([prompt.types for prompt in prompts], 0)
    if start := loaded.decoder_start:
        found["decoder_input_ids"] = np.tile(start, (len(prompts), 1))
    return found


def variable_in(
    table: Table,
    name: str,
    rows: Sequence[int],
    prompter: Prompter,
    prompts: Sequence[Prompt],
    width: int,
) -> tuple[np.ndarray, str]:
    """Return a column as a variable, and how it was read. Lists go by token, or else by word."""
    labels, lengths = labels_in(table, name, rows)
    if lengths is None:
        return labels, described(labels)
    ways = {"token": _by_token, "word": _by_word}
    found = {
        unit: [
            way(prompt, count, prompter.kept_end)
            for prompt, count in zip(prompts, lengths, strict=True)
        ]
        for unit, way in ways.items()
    }
    unit = min(found, key=lambda unit: sum(entries is None for entries in found[unit]))
    places, starts = np.full((len(rows), width), -1), np.cumsum([0, *lengths])
    for number, entries in enumerate(found[unit]):
        if entries is None and lengths[number]:
            prompt = prompts[number]
            raise ValueError(
                f"in line {table.lines[rows[number]]}, {name} has {lengths[number]} entries, "
                f"but the text has {len(_words(prompt))} words and {len(prompt.ids)} tokens"
            )
        if entries is not None:
            places[number, : len(entries)] = np.where(entries < 0, -1, starts[number] + entries)
    values = np.ma.masked_where(places < 0, labels[places.clip(0)])
    return values, f"for each {unit}, {described(labels)}"


class Pieces:
    """The text of each token of a sequence, with its space, decoded only when a page asks."""

    def __init__(self, prompts: Sequence[Prompt], decode: Callable[[list[int]], str]) -> None:
        self._prompts, self._decode = prompts, functools.cache(lambda *ids: decode([*ids]))

    def __getitem__(self, sequence: int) -> list[str]:
        ids = self._prompts[sequence].ids
        before = [ids[max(0, place - 1) : place] for place in range(len(ids))]
        return [
            self._decode(*last, token).removeprefix(self._decode(*last))
            for last, token in zip(before, ids, strict=True)
        ]


def _messages_in(cell: str) -> list[dict] | None:
    found = as_list(cell) if "role" in cell else None
    are_messages = found and all(
        isinstance(m, dict) and {"role", "content"} <= m.keys() for m in found
    )
    return found if are_messages else None


def _doubled(ids: np.ndarray, is_added: np.ndarray) -> np.ndarray:
    """Flag a token that was added at either end, where the text has written it already."""
    flags = np.zeros(len(ids), bool)
    for end, inner in ((0, 1), (-1, -2)) if len(ids) > 1 else ():
        flags[end] = is_added[end] and not is_added[inner] and ids[end] == ids[inner]
    return flags


def _by_token(prompt: Prompt, count: int, kept_end: str) -> np.ndarray | None:
    """Return each token's entry in a list of this length, or −1; None if the list does not fit."""
    if count == len(prompt.ids) and not prompt.is_cut:
        return np.arange(count)
    written = int(np.sum(~prompt.is_added))
    if count != written and not (prompt.is_cut and count > max(written, len(_words(prompt)))):
        return None
    skipped = (count - written) * (kept_end == "last")
    return np.where(prompt.is_added, -1, np.cumsum(~prompt.is_added) - 1 + skipped)


def _by_word(prompt: Prompt, count: int, kept_end: str) -> np.ndarray | None:
    spans = _words(prompt)
    if prompt.offsets is None or not count or count != len(spans):
        return None
    starts, ends = prompt.offsets.T
    words = np.searchsorted(spans[:, 1], starts, "right").clip(max=count - 1)
    overlaps = (starts < spans[words, 1]) & (ends > spans[words, 0])
    return np.where(overlaps & ~prompt.is_added, words, -1)


def _words(prompt: Prompt) -> np.ndarray:
    return np.array(
        [word.span() for word in re.compile(r"\S+").finditer(prompt.text, *prompt.content)]
    )
