"""Where a variable lies in a layer, and the edits that erase it or give it a value."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rjax.numerics.devices import Tensor, as_floats, beside, is_float, library_of, product
from rjax.numerics.pytree import show
from rjax.sites.adapter import Edit


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Direction:
    """A variable's place in a layer. Its columns are its numbers, or one for each category.

    The edits take arrays of NumPy, JAX or PyTorch, with their features last, and keep their type.

    Attributes:
        read: (width, columns). The variable is read as `mean` + (h − `centre`) `read`.
        write: (columns, width). How H moves with it, while the other variables stay.
        categories: Those of each of its entries, unless it is a quantity.
        erasure: The same two maps for `erase`, which takes all that goes with the variable.
        reach: Rows that are longer, as a language model's first token is, are not edited.
    """

    read: np.ndarray
    write: np.ndarray
    centre: np.ndarray
    mean: np.ndarray
    categories: Sequence[Sequence[Any]] | None
    erasure: tuple[np.ndarray, np.ndarray]
    reach: float

    def __post_init__(self) -> None:
        for name in ("read", "write", "centre", "mean"):  # `load` gives arrays of JAX
            object.__setattr__(self, name, np.asarray(getattr(self, name)))

    def __repr__(self) -> str:
        return show(
            "Direction", width=len(self.read), columns=len(self.mean), categories=self.categories
        )

    def erase(self, h: Tensor) -> Tensor:
        """Remove the variable by LEACE: the least change after which no linear probe reads it.

        That is exact on the fitted rows. The covariance of H has the ridge of the variable's probe.

        Args:
            h: The layer's state.

        Returns:
            The state, with no covariance with the variable.

        Example:
            >>> import numpy as np, rjax
            >>> a, b = np.random.default_rng(0).normal(size=(2, 500))
            >>> h = np.stack([a + b, b], 1)
            >>> d = rjax.causal.effects({"a": a}, h, lambda h: h[:, 0]).directions["a"]
            >>> print(np.cov(a, d.erase(h)[:, 0])[0, 1].round(4) + 0)
            0.0
        """
        return self._moved(*self.erasure, 0 * self.mean, h)

    def set(self, value: Any) -> Edit:
        """Make the edit after which the variable is read as this value, in every row.

        Args:
            value: One of its categories or a number; for a vector, one for each entry.

        Returns:
            A function from the layer's state to a new one, as `models.edited` takes it.

        Example:
            >>> import numpy as np, rjax
            >>> a, b = np.random.default_rng(0).normal(size=(2, 500))
            >>> h = np.stack([a, b], 1)
            >>> d = rjax.causal.effects({"a": a, "b": b}, h, lambda h: h[:, 0]).directions["a"]
            >>> print(d.set(3.0)(np.array([0.0, 1.0])).round(2))
            [3. 1.]
        """
        return functools.partial(
            self._moved, self.read, self.write, self._columns(value) - self.mean
        )

    def _columns(self, value: Any) -> np.ndarray:
        entries = np.ravel(value)
        if len(entries) != (count := len(self.categories or self.mean)):
            raise ValueError(f"value must have the variable's {count} entries, not {len(entries)}")
        if self.categories is None:
            if entries.dtype.kind not in "iufb" or not np.isfinite(entries).all():
                raise ValueError(
                    f"the variable is a quantity, so value must be a number, not {value!r}"
                )
            return entries.astype(float)
        pairs = list(zip(entries.tolist(), self.categories, strict=True))
        for entry, known in (pair for pair in pairs if pair[0] not in pair[1]):
            raise ValueError(f"{entry!r} is none of the variable's categories, {known!r:.200}")
        return np.array([entry == each for entry, known in pairs for each in known], float)

    def _moved(self, read: np.ndarray, write: np.ndarray, wanted: np.ndarray, h: Tensor) -> Tensor:
        h = h if hasattr(h, "dtype") else np.asarray(h)
        if tuple(h.shape[-1:]) != (len(read),) and len(read) > 1:
            raise ValueError(
                f"the direction has {len(read)} features, but h has shape {tuple(h.shape)}"
            )
        rows, xp = as_floats(h).reshape(-1, len(read)), library_of(h)
        change = product(
            beside(wanted, rows) - product(rows - beside(self.centre, rows), read), write
        )
        if math.isfinite(self.reach):
            change = xp.where(xp.sum(rows * rows, axis=1, keepdims=True) > self.reach**2, 0, change)
        moved = (rows + change).reshape(h.shape)
        return beside(moved, h) if is_float(h) else moved
