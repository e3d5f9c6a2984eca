"""The names of activations: what one means, which match a pattern, and which are the blocks."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

OUTPUT = "output"
OWN_OUTPUT = ".output"  # how users name a submodule or sown value that is itself called `output`
HEADS = ".heads."
_INDICES = re.compile(r"(?:\[-?\d+\])*\Z")
_NUMBERED = re.compile(r"(.*?)\d+")
_MOST_LISTED = 40


class Address(NamedTuple):
    """What a user's name means: a module's path, or None for the model's output, and indices."""

    name: str | None
    path: tuple[int, ...]


def address_of(key: str) -> Address:
    stem, indices = _split(key)
    name = {OUTPUT: None, OWN_OUTPUT: OUTPUT}.get(stem, stem)
    return Address(name, tuple(map(int, re.findall(r"-?\d+", indices))))


def shown(name: str) -> str:
    return OWN_OUTPUT if name == OUTPUT else name


def matches_of(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the names that end in a pattern, where `*` is any text without a dot.

    Each gets the pattern's indices, as in "cell[0]". A whole name means only itself.
    """
    stem, indices = _split(pattern)
    if stem in names:
        return [pattern]
    ending = re.compile(r"(?:.*\.)?" + "[^.]*".join(map(re.escape, stem.split("*"))))
    return [name + indices for name in names if ending.fullmatch(name)]


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the names that match any of the patterns, in their own order."""
    found: list[str] = []
    for pattern in patterns:
        if not (matches := matches_of(pattern, names)):
            kinds = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", n) for n in names))
            listed = ", ".join(kinds[:_MOST_LISTED]) + ", …" * (len(kinds) > _MOST_LISTED)
            raise ValueError(f"no layer matches {pattern!r}; the model has {listed}")
        found += matches
    places = {name: place for place, name in enumerate(names)}
    return sorted(dict.fromkeys(found), key=lambda name: places[_split(name)[0]])


def require_offered(
    patterns: Iterable[str], names: Sequence[str], refused: Mapping[str, str]
) -> None:
    """Say why, if a pattern matches only parts that failed their check."""
    for pattern in patterns:
        if not matches_of(pattern, names):
            for name in matches_of(_split(pattern)[0], list(refused)):
                raise ValueError(refused[name])


def spelled_out(by_pattern: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    """Give each name the entry of its pattern. One that matches nothing stays, to be refused."""
    return {
        name: entry
        for pattern, entry in by_pattern.items()
        for name in matches_of(pattern, [OUTPUT, *names]) or [pattern]
    }


def blocks_among(names: Sequence[str]) -> list[str]:
    """Return the numbered siblings that hold most of the model, if there are any."""
    families: dict[str, list[str]] = collections.defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        families[match[1]].append(match[0])

    def size(members: list[str]) -> int:
        starts = tuple(f"{member}." for member in members)
        return sum(f"{name}.".startswith(starts) for name in names)

    # A lone number is part of a name, as in "wav2vec2", unless it starts a count.
    counted = [members for members in families.values() if members[1:] or members[0][-1] == "0"]
    best, inner, *_ = [*sorted(counted, key=size, reverse=True), [], []]
    # The steps of a `Sequential` may be a whole network and its pooling.
    is_pipeline = best is families.get("") and len(inner) > 1 and 2 * size(inner) > size(best)
    return inner if is_pipeline else best


def checked_index(name: str, index: int, count: int, kind: str) -> int:
    """Return an index among `count` calls, steps or parts, counted from the front."""
    if not -count <= index < count:
        raise ValueError(f"{name!r} is out of range: there are {count} {kind}")
    return index % count


def checked_part(name: str, index: int, value: object) -> int:
    """Return an index into the tuple that a submodule returned."""
    if not isinstance(value, tuple | list):
        raise ValueError(
            f"{name!r} has an index too many: an index picks one of several calls, a step of a "
            "scan, a member of a vmap, or a part of a tuple"
        )
    return checked_index(name, index, len(value), "parts")


def _split(key: str) -> tuple[str, str]:
    """Return a name without its indices, and those."""
    match = _INDICES.search(key) if isinstance(key, str) else None
    if match is None:
        raise ValueError(f"the name of an activation must be text, not {key!r}")
    return key[: match.start()], match[0]
