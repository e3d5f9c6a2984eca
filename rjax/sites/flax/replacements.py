"""What a user's replacement puts in place of one call of a submodule, or one step of a scan."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rjax.sites.names import checked_index, checked_part


class Place(NamedTuple):
    """Which of `size` "calls", "steps" of a scan or "members" of a vmap is running."""

    number: int | Array
    size: int
    kind: str


@dataclasses.dataclass(frozen=True)
class Replacement:
    """The entry of `replace` under `name`, which ends in the indices `path`."""

    name: str
    path: tuple[int, ...]
    new: Any

    def is_uniform(self, value: Any) -> bool:
        """Return whether all calls and steps are treated alike, so that no `Place` is needed."""
        if self.path or self.is_for_each(value):
            return False
        return callable(self.new) or all(
            _rank(new) <= _rank(old) for old, new in self._pairs(value, self.new)
        )

    def is_for_each(self, value: Any) -> bool:
        """Return whether this is a tuple with an entry for each call or step."""
        return not self.path and not _is_one_value(self.new, value)

    def apply(self, value: Any, places: Sequence[Place]) -> Any:
        """Return the new value at `places`, of which the outermost comes first."""
        return self._follow(self.path, value, places)

    def _follow(self, path: tuple[int, ...], value: Any, places: Sequence[Place]) -> Any:
        if not path:
            return self._replace(self.new, value, places)
        if not places:
            index = checked_part(self.name, path[0], value)
            parts = list(value)
            parts[index] = self._follow(path[1:], parts[index], ())
            return value._make(parts) if hasattr(value, "_make") else type(value)(parts)

        def change(value: Any) -> Any:
            return self._follow(path[1:], value, places[1:])

        here = places[0].number == checked_index(self.name, path[0], *places[0][1:])
        if isinstance(here, bool):
            return change(value) if here else value
        return lax.cond(here, change, lambda value: value, value)

    def _replace(self, new: Any, value: Any, places: Sequence[Place]) -> Any:
        if new is None:
            return value
        if callable(new):
            if (result := new(value)) is None and value is not None:
                raise ValueError(f"the function that replaces {self.name} returned None")
            return self._fill(result, value, ())
        if _is_one_value(new, value):
            return self._fill(new, value, [place for place in places if place.kind != "calls"])

        (index, count, kind), *inner = places or [Place(0, 1, "calls")]
        if len(new) != count:
            raise ValueError(f"{self.name} has {count} {kind}, but {len(new)} replacements")
        if isinstance(index, int):
            return self._replace(new[index], value, inner)
        if all(hasattr(entry, "shape") for entry in new) and hasattr(value, "shape"):
            # One gather, since a branch for each step of a long scan is slow to compile.
            shape = (*(place.size for place in inner), *value.shape)
            stack = jnp.stack([self._broadcast(entry, value, shape) for entry in new])
            return self._fill(stack, value, places)
        branches = [lambda value, entry=entry: self._replace(entry, value, inner) for entry in new]
        return lax.switch(index, branches, value)

    def _fill(self, new: Any, value: Any, axes: Sequence[Place]) -> Any:
        """Take this step's slice of arrays that broadcast to the stack which `capture` gives."""

        def fit(old: Any, new: Any) -> Any:
            if new is None:
                return old
            own = axes[max(0, len(axes) - max(0, _rank(new) - _rank(old))) :]
            shape = (*(place.size for place in own), *jnp.shape(old))
            return self._broadcast(new, old, shape)[tuple(place.number for place in own)]

        return jax.tree.structure(value).unflatten(fit(*pair) for pair in self._pairs(value, new))

    def _broadcast(self, new: Any, old: Any, shape: tuple[int, ...]) -> Array:
        new = jnp.asarray(new, jnp.result_type(old))
        try:
            return jnp.broadcast_to(new, shape)
        except ValueError as error:
            raise ValueError(
                f"{self.name} has shape {shape}, but its replacement has {new.shape}"
            ) from error

    def _pairs(self, value: Any, new: Any) -> list[tuple[Any, Any]]:
        leaves, structure = jax.tree.flatten(value)
        try:
            return list(zip(leaves, structure.flatten_up_to(new), strict=True))
        except ValueError as error:
            raise ValueError(
                f"{self.name} has the structure {structure}, but its replacement has "
                f"{jax.tree.structure(new)}"
            ) from error


def _is_one_value(new: Any, value: Any) -> bool:
    """Tell a tuple for each call or step from the tuple that one call returns, by its nesting."""

    def fits(new: Any, value: Any) -> bool:
        if not isinstance(value, tuple):
            return not isinstance(new, tuple) and not callable(new)
        return new is None or (
            isinstance(new, tuple) and len(new) == len(value) and all(map(fits, new, value))
        )

    return not isinstance(new, tuple) or fits(new, value)


def _rank(value: Any) -> int:
    return 1 + _rank(value[0]) if isinstance(value, list) and value else getattr(value, "ndim", 0)
