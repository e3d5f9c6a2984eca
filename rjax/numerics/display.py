"""Readable results."""

from collections.abc import Callable

import numpy as np
from jax import Array

from rjax.numerics.control import is_traced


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
