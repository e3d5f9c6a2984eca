"""The names of activations: what one means, which match a pattern, and which are the blocks."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

OUTPUT = "output"
OWN_OUTPUT = ".output"  # how users name a submodule or sown value that is itself called `output`
_INDICES = re.compile(r"(.*?)((?:\[-?\d+\])*)", re.DOTALL)
_NUMBERED = re.compile(r"((?:.*[._])?)\d+")
_MOST_LISTED = 40


class Address(NamedTuple):
    """What a user's name means: a module's path, or None for the model's output, and indices."""

    name: str | None
    path: tuple[int, ...]


def address_of(key: str) -> Address:
    match = _INDICES.fullmatch(key) if isinstance(key, str) else None
    if match is None:
        raise ValueError(f"the name of an activation must be text, not {key!r}")
    name = {OUTPUT: None, OWN_OUTPUT: OUTPUT}.get(match[1], match[1])
    return Address(name, tuple(map(int, re.findall(r"-?\d+", match[2]))))


def shown(name: str) -> str:
    return OWN_OUTPUT if name == OUTPUT else name


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The names that end in a pattern, in their own order. `*` is any text without a dot.

    A pattern keeps its indices, as in "cell[0]". A whole name means only itself.
    """
    found = {}
    for pattern in patterns:
        stem, indices = _INDICES.fullmatch(pattern).groups()  # pyright: ignore[reportOptionalMemberAccess]
        ending = re.compile(r"(?:.*\.)?" + "[^.]*".join(map(re.escape, stem.split("*"))))
        own = [stem] if stem in names else list(filter(ending.fullmatch, names))
        if not own:
            kinds = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", n) for n in names))
            listed = ", ".join(kinds[:_MOST_LISTED]) + ", …" * (len(kinds) > _MOST_LISTED)
            raise ValueError(f"no layer matches {pattern!r}; the model has {listed}")
        found |= {name + indices: names.index(name) for name in own}
    return sorted(found, key=found.__getitem__)


def blocks_among(names: Sequence[str]) -> list[str]:
    """The numbered siblings that hold most of the model."""
    families: dict[str, list[str]] = collections.defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        families[match[1]].append(match[0])
    if not families:
        raise ValueError(f"the model has no numbered blocks; name layers among {', '.join(names)}")

    def size(members: list[str]) -> int:
        return sum(f"{name}.".startswith(tuple(f"{m}." for m in members)) for name in names)

    return max(families.values(), key=size)
