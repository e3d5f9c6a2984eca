"""The arrays of a folder: a file for each name, or numbered shards that are joined by rows."""

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rjax.io.layouts import UNNAMED, Contents, Joined, Stored, UnusableError

_NUMBER = re.compile(r"\d+")
_NUMBERED = re.compile(r"(.*?)[-_. ]*\d+(-of-\d+)?")  # h_2, h-00002-of-00010, or 2

# For a number of shards and of rows: the first such array, and its rows in each shard.
_Cuts = dict[tuple[int, int], tuple[str, list[int]]]


def folder_contents(folder: Path, members: Mapping[Path, Contents]) -> Contents:
    """Name the arrays of a folder, given those of its files or subfolders."""
    names, by_file = {name for contents in members.values() for name in contents} - {UNNAMED}, {}
    if all(UNNAMED in contents for contents in members.values()):
        by_file = _by_file(folder, {file: contents[UNNAMED] for file, contents in members.items()})
        # Of part_0/layer_0.npy and layer_0/part_0.npy, only the name asked for tells which it is.
        if not names or len(set(map(_pattern, members))) > 1:
            return by_file
    shards, cuts = {file: members[file] for file in _in_order(folder, list(members))}, {}
    return {name: functools.partial(_across, name, shards, cuts) for name in names} | by_file


def _by_file(folder: Path, arrays: Mapping[Path, Callable[[], Stored]]) -> Contents:
    """Name each array after its file. Numbered ones, as `h_0` and `h_1`, also join to make `h`."""
    contents, series, cuts = {}, collections.defaultdict(list), {}
    for file, array in arrays.items():
        if (name := _name(file)) in contents:
            raise UnusableError(f"{folder} has two files for the array {name!r}")
        contents[name] = array
        if numbered := _NUMBERED.fullmatch(name):
            series[numbered[1]].append(file)

    def join(name: str, files: list[Path]) -> Stored:
        return _aligned(name, [arrays[file]() for file in _in_order(folder, files)], cuts)

    for name, files in series.items():
        if len(files) == len(arrays):  # the whole folder is one array, which its parent may name
            contents[UNNAMED] = functools.partial(join, folder.name, files)
        if name and name not in contents and len(files) > 1:
            contents[name] = functools.partial(join, name, files)
    return contents


def _in_order(folder: Path, files: Sequence[Path]) -> list[Path]:
    """Sort shards by their numbers. A stray file among them would add rows unnoticed."""
    numbered: dict[tuple[int, ...], Path] = {}
    for file in files:
        if _pattern(file) != _pattern(files[0]):
            raise UnusableError(
                f"{folder} holds {files[0].name} and {file.name}, but the names of shards may "
                "differ only in their numbers; name one file, or move the others away"
            )
        numbers = tuple(map(int, _NUMBER.findall(_name(file))))
        if numbered.setdefault(numbers, file) != file:
            raise UnusableError(
                f"{folder} holds {numbered[numbers].name} and {file.name}, which have the same "
                "number; move one away"
            )
    for file in files:
        # Some count from 0 and name the last number, so one more is no fault.
        if (total := re.search(r"\d[-_]of[-_](\d+)", file.name)) and len(files) < int(total[1]):
            raise UnusableError(f"{folder} has only {len(files)} of {int(total[1])} shards")
    return [numbered[numbers] for numbers in sorted(numbered)]


def _across(name: str, shards: Mapping[Path, Contents], cuts: _Cuts) -> Stored:
    for file, contents in shards.items():
        if name not in contents:
            other = next(other for other in shards if name in shards[other])
            raise UnusableError(
                f"{file} has no array {name!r}, which {other.name} has; all shards must hold it"
            )
    return _aligned(name, [contents[name]() for contents in shards.values()], cuts)


def _aligned(name: str, parts: Sequence[Stored], cuts: _Cuts) -> Stored:
    """Join the parts, unless another array of as many rows and shards is cut at other places."""
    joined = Joined(parts)
    other, lengths = cuts.setdefault((len(parts), joined.shape[0]), (name, joined.lengths))
    for part, length in zip(parts, lengths, strict=True):
        if part.shape[0] != length:
            raise UnusableError(
                f"the rows do not match: {part.what} has {part.shape[0]:,}, but {other} has "
                f"{length:,} in that shard"
            )
    return joined


def _pattern(file: Path) -> tuple[str, ...]:
    return tuple(_NUMBER.split(_name(file)))


def _name(file: Path) -> str:
    return file.name if file.is_dir() else file.stem
