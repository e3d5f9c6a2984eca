"""Immutable dataclasses that JAX can see into, and their readable `repr`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np
from jax import Array

from rjax.numerics.backend import is_traced

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of the structure, not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it as a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def checked_pytree(cls: type[T]) -> type[T]:
    """As `pytree`, for a class whose own `__init__` checks its arguments and calls `assign`.

    JAX rebuilds it without `__init__`, since gradients and batches would fail those checks.
    """
    cls = dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)(cls)
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(node: T) -> tuple[list, tuple]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
        return children, tuple(getattr(node, name) for name in fixed)

    def unflatten(structure: tuple, children: Any) -> T:
        values = zip([*fixed, *leaves], [*structure, *children], strict=True)
        return assign(object.__new__(cls), **dict(values))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def assign(node: T, **fields: Any) -> T:
    """Set the fields of a frozen object that is being built."""
    vars(node).update(fields)
    return node


def show(title: str, **fields: object) -> str:
    """A `repr` with one short line for each field."""

    def text(value: object, indent: int) -> str:
        if not isinstance(value, Array | np.ndarray | np.generic) or is_traced(value):
            return repr(value)
        options = {"precision": 4, "suppress_small": True, "threshold": 100, "edgeitems": 4}
        return np.array2string(np.asarray(value), 100, prefix=" " * indent, **options)  # pyright: ignore[reportArgumentType]

    lines = [f"  {name}={text(value, len(name) + 3)}," for name, value in fields.items()]
    return "\n".join([f"{title}(", *lines, ")"])


def showing(*names: str) -> Callable[..., str]:
    """A `__repr__` that shows these attributes."""
    return lambda self: show(type(self).__name__, **{name: getattr(self, name) for name in names})
