"""What the command's `--at` and `--y-at` mean in each text: a number, the mask or a phrase."""

import re
from collections.abc import Sequence

import numpy as np

from rjax.io.pretrained import Pretrained
from rjax.io.texts import Table
from rjax.sites.positions import At, SeveralAt
from rjax.workflows.tracing.prompts import Prompt

WORDS = "all", "first", "last", "each"
_NUMBER = re.compile(r"[-+]?\d+")
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\ud7ff]"  # of a script that puts spaces between its words


def may_name_a_column(what: str) -> bool:
    return what not in WORDS and not _NUMBER.fullmatch(what)


class TextPositions:
    """Finds positions in some `rows` of a table, whose `prompts` are padded to `width`.

    Attributes:
        notes: What was guessed.
    """

    def __init__(
        self,
        table: Table,
        rows: Sequence[int],
        prompts: Sequence[Prompt],
        loaded: Pretrained,
        width: int,
    ) -> None:
        self._table, self._rows, self._prompts, self._width = table, rows, prompts, width
        self._tokenizer, self._lengths = loaded.tokenizer, np.array([len(p.ids) for p in prompts])
        self.notes: list[str] = []

    def several(self, given: Sequence[str]) -> SeveralAt:
        if len(given) == 1:
            return self.one(given[0], "--at")
        found = {}
        for what in given:
            each = map(str, range(self._common_length())) if what == "each" else [what]
            found |= {name: self.one(name, "--at") for name in each}
        return found

    def one(self, what: str, option: str) -> At:
        if what == "each" and option == "--at":
            self._common_length()
        if what in WORDS:
            return what  # pyright: ignore[reportReturnType]
        if _NUMBER.fullmatch(what):
            if not -(fewest := self._lengths.min()) <= int(what) < fewest:
                raise ValueError(
                    f"{option} {what} is beyond the {fewest} tokens of the text in line "
                    f"{self._line(self._lengths.argmin())}; positions count from 0, or back from -1"
                )
            return int(what)
        if self._table.has(what):
            return self._phrases(what, option)
        if (token := self._tokenizer.mask_token) and what in (token, "mask"):
            for text in np.flatnonzero(~self.masks().any(1)):
                raise ValueError(
                    f"{option} {what}: the text in line {self._line(text)} has no {token}"
                )
            return self.masks()
        raise ValueError(
            f"{option} takes {', '.join(WORDS[: 3 + (option == '--at')])}, a number, "
            f"{f'{token}, ' * bool(token)}or a column ({', '.join(self._table.names)}); "
            f"not {what!r}"
        )

    def masks(self) -> np.ndarray:
        """Return where the mask token is."""
        return self._flags([np.equal(p.ids, self._tokenizer.mask_token_id) for p in self._prompts])

    def _phrases(self, column: str, option: str) -> np.ndarray:
        """Return the tokens of each text that overlap its cell of a column."""
        cells, found, repeated = self._table.cells(column), [], []
        for number, (prompt, row) in enumerate(zip(self._prompts, self._rows, strict=True)):
            if prompt.offsets is None:
                raise ValueError(
                    f"{option} {column} needs a fast tokenizer, to find words; give a number"
                )
            phrase, (starts, ends) = cells[row].strip() or cells[row], prompt.offsets.T
            spans = _occurrences(phrase, prompt.text, re.NOFLAG)
            spans = spans or _occurrences(phrase, prompt.text, re.IGNORECASE)
            # A chat's template may have the word too.
            spans = [s for s in spans if prompt.content[0] <= s[0] < prompt.content[1]] or spans
            start, end = spans[0] if spans else (0, 0)
            if not spans or end > ends.max() or (prompt.is_cut and end <= starts[ends > 0].min()):
                fault = "is past where --length cuts the text" if spans else "is not in the text"
                raise ValueError(
                    f"in line {self._line(number)}, {column} is {phrase!r}, which {fault}"
                )
            found.append((starts < end) & (ends > start))
            repeated += [number] * (len(spans) > 1)
        if 2 * len(repeated) > len(found):
            raise ValueError(
                f"most texts hold their {column} more than once, as in line "
                f"{self._line(repeated[0])}, so {option} cannot tell which is meant; give a longer "
                "phrase, or a number"
            )
        if repeated:
            self.notes.append(
                f"Texts that hold their {column} more than once, of which the first was taken: "
                f"{len(repeated):,}."
            )
        return self._flags(found)

    def _common_length(self) -> int:
        for text in np.flatnonzero(self._lengths != self._lengths[0]):
            raise ValueError(
                f"--at each needs texts that line up, but lines {self._line(0)} and "
                f"{self._line(text)} have {self._lengths[0]} and {self._lengths[text]} tokens; "
                "give numbers, or columns that name words"
            )
        return int(self._lengths[0])

    def _flags(self, by_text: Sequence[np.ndarray]) -> np.ndarray:
        flags = np.arange(self._width) < self._lengths[:, None]
        flags[flags.copy()] = np.concatenate(by_text)
        return flags

    def _line(self, text: int | np.integer) -> int:
        return self._table.lines[self._rows[int(text)]]


def _occurrences(phrase: str, text: str, flags: re.RegexFlag) -> list[tuple[int, int]]:
    """Return where a phrase stands in a text, other than as a part of a longer word."""
    before, after = (bool(re.match(_LETTER, edge)) for edge in (phrase[0], phrase[-1]))
    pattern = f"(?<!{_LETTER})" * before + re.escape(phrase) + f"(?!{_LETTER})" * after
    return [match.span() for match in re.finditer(pattern, text, flags)]
